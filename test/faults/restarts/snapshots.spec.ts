// What a snapshot brings back must neither block a key nor push out a live holder.
import { LockService } from 'nestjs-locked';
import { attempt, hold, Kind, PATIENT, scenario, until, World } from '../harness';

const FIXED = { ttl: '1h', renew: false };
const PERMIT = { limit: 2, ttl: '1m' };

const start = (world: World) => world.start({ replicas: 0, size: 3 });
const save = (world: World, topology) => world.command(topology, 'SAVE');
async function restart(homes: any[]) {
  await Promise.all(homes.map((home) => home.restart({ snapshot: true })));
}

type Ending = (taker: LockService, other: LockService, lock: any) => Promise<unknown>;
const endings: Record<string, [Ending, Kind[]]> = {
  'its taker released': [(_, __, lock) => lock.release(), ['single', 'cluster', 'quorum']],
  'another process released': [(_, other, { key, id }) => other.release(key, id), ['single', 'quorum']],
  'was adopted and released': [
    async (_, other, { key, id }) => (await other.adopt(key, id)).release(),
    ['single', 'quorum'],
  ],
};

for (const [how, [end, kinds]] of Object.entries(endings)) {
  scenario(`a fixed lease that ${how} goes again after an older snapshot`, kinds, async (world) => {
    const topology = await start(world);
    const { a, b } = await world.pair(topology);
    const [lock, kept] = [await a.acquire(world.key, FIXED), await a.acquire(`${world.key}:kept`, FIXED)];
    await save(world, topology);
    expect(await end(a, b, lock)).toBe(true);

    await restart(await world.homes(topology));

    expect(await attempt(b, world.key, { wait: PATIENT })).toBe('ran');
    expect(await attempt(b, kept.key)).toBe('LOCK_BUSY');
  });
}

scenario(
  'the holder and the waiter of an instance that has shut down block no key after an older snapshot',
  ['single', 'valkey', 'cluster'],
  async (world) => {
    const server = await start(world);
    const a = await world.service(server, { ttl: '30s' });
    const holder = await hold(a, world.key);
    const alone = await hold(a, `${world.key}:alone`, { label: 'the | holder' });
    const waiter = attempt(a, world.key, { wait: PATIENT });
    await world.queued(a);
    await save(world, server);
    await Promise.all([holder.finish(), alone.finish(), waiter]);
    await a.close();
    const b = await world.service(server);

    await restart(await world.homes(server));
    await world.granting(b);

    expect([await attempt(b, world.key), await attempt(b, alone.lock.key)]).toEqual(['ran', 'ran']);
  },
);

scenario(
  'a holder that a snapshot brings back blocks no key if its instance shuts down afterwards',
  ['single', 'cluster'],
  async (world) => {
    const topology = await start(world);
    const { a, b } = await world.pair(topology, { ttl: '10m' });
    const holder = await hold(a, world.key);
    await save(world, topology);
    await holder.finish();
    await restart(await world.homes(topology));
    await world.granting(a);

    await a.close();

    expect(await attempt(b, world.key, { wait: 5000 })).toBe('ran');
  },
);

scenario(
  'the long lease of an instance that is only absent still keeps others out after a snapshot',
  ['single'],
  async (world) => {
    const server = await start(world);
    const { a, b, routeA } = await world.pair(server);
    await hold(a, world.key, { ttl: '10m' });
    await save(world, server);

    routeA.refuse();
    await restart([server]);
    await world.granting(b);

    expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  },
);

scenario(
  'a holder with another prefix still keeps others out after a snapshot',
  ['single'],
  async (world) => {
    const server = await start(world);
    const [a, b] = await Promise.all(
      ['lock:', ''].map((prefix) => world.service(server, { prefix, ttl: '30s' })),
    );
    const holder = await hold(a, world.key);
    await world.granting(b);
    await save(world, server);

    await restart([server]);
    await Promise.all([world.granting(a), world.granting(b)]);

    expect(await attempt(b, world.redisKey)).toBe('LOCK_BUSY');
    expect(await holder.finish()).toBe('done');
  },
);

scenario(
  'work that outlasts its shutdown keeps others out, also soon after a snapshot',
  ['single'],
  async (world) => {
    const server = await start(world);
    const { a, b } = await world.pair(server, { ttl: '30s' });
    await save(world, server);
    await restart([server]);
    await hold(a, world.key);

    await a.close();
    await world.granting(b);

    expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  },
);

scenario(
  'a fixed lease that a snapshot brings back beside its adopter does not outlast it',
  ['single'],
  async (world) => {
    const server = await start(world);
    const { a, b } = await world.pair(server, { ttl: '20s' });
    const { id } = await a.acquire(world.key, FIXED);
    await save(world, server);
    const adopted = await b.adopt(world.key, id);

    await restart([server]);
    await world.granting(b);

    expect(await adopted.release()).toBe(true);
    expect(await attempt(a, world.key, { wait: PATIENT })).toBe('ran');
  },
);

scenario(
  'a fixed lease whose taker has gone keeps its permit after a snapshot',
  ['single'],
  async (world) => {
    const server = await start(world);
    const { a, b } = await world.pair(server);
    const { id } = await a.acquire(world.key, { ...FIXED, limit: 2 });
    await a.close();
    const ended = await hold(b, world.key, PERMIT);
    await save(world, server);
    await ended.finish();
    const holder = await hold(b, world.key, PERMIT);

    await restart([server]);
    await world.granting(b);
    await holder.lock.extend();

    expect((await b.adopt(world.key, id)).id).toBe(id);
  },
);

scenario(
  'a permit holder keeps its place when another releases before it is back',
  ['single', 'valkey'],
  async (world) => {
    const server = await start(world);
    const { a, b, routeA } = await world.pair(server, { ttl: PERMIT.ttl });
    const first = await hold(a, world.key, PERMIT);
    const ended = await hold(b, world.key, PERMIT);
    await save(world, server);
    await ended.finish();
    const last = await hold(b, world.key, PERMIT);

    routeA.refuse();
    await restart([server]);
    await until(() => server.client.hexists(world.redisKey, `c:${last.lock.id}`), 'B to put its lease back');
    expect(await last.finish()).toBe('done');
    routeA.heal();
    await world.granting(a);
    await first.lock.extend();

    expect(await first.finish()).toBe('done');
  },
);

scenario(
  'a holder that was once put back, and has ended since, pushes nobody out',
  ['single'],
  async (world) => {
    const server = await start(world);
    const { a, b } = await world.pair(server, { ttl: PERMIT.ttl });
    const first = await hold(a, world.key, PERMIT);
    const ended = await hold(b, world.key, PERMIT);
    await server.restart();
    await world.granting(b);
    await ended.lock.extend();
    await save(world, server);
    await ended.finish();
    const last = await hold(b, world.key, PERMIT);

    await restart([server]);
    await world.granting(a);
    await first.lock.extend();

    expect([await first.finish(), await last.finish()]).toEqual(['done', 'done']);
  },
);

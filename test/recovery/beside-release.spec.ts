// Instances of release 0.1.0 are on no roster, so beside them a quiet period lasts as long as a lease.
import { randomBytes } from 'node:crypto';
import { Connection } from '../../libs/lock/src/stores/redis/connection/connection';
import { LegacyWatch } from '../../libs/lock/src/stores/redis/recovery/legacy-watch';
import { hold, now, PATIENT, scenario, sleep, SLACK, timed, until, World } from '../faults/harness';
import { releasedBuild } from '../release/release';
import { startInstance } from '../support/instance';
import { startRoute } from '../support/servers';
import { newsSpread, restart, TOPOLOGIES, withoutFailover } from './losses';

// Not in a hook, which concurrent tests do not wait for.
const build = releasedBuild();
const ttl = 6000;

function open(context, build, lockOptions) {
  const { options } = context.load('./servers').toModuleOptions(lockOptions);
  context.locks = new (context.load(build).LockService)(options);
  return context.locks.start();
}

async function take({ locks, emit }, key, wait) {
  const { signal } = await locks.acquire(key, { wait });
  signal.addEventListener('abort', () => emit('told'));
}

async function mixedFleet(world: World) {
  const topology = await withoutFailover(world);
  const route: any = world.own(await startRoute(topology));
  const released = world.own(await startInstance());
  const [present] = await Promise.all([
    world.service(topology, { ttl }),
    released.run(open, build, { ttl, ...route.lockOptions }),
  ]);
  await released.run(take, world.key, PATIENT);
  // Time for each to greet the server after the other has.
  await sleep(2000 + SLACK);
  return { topology, route, released, present };
}

scenario('beside a released instance the pause is the full one', ['single', 'cluster'], async (world) => {
  const { topology, released, present } = await mixedFleet(world);

  const { ms } = await timed(() => restart(world, topology).then(() => world.granting(present)));

  expect(ms).toBeGreaterThanOrEqual(ttl);
  expect(released.events).toEqual([]);
  expect(await present.tryAcquire(world.key)).toBeNull();
});

for (const loss of ['restart', 'flush']) {
  scenario(`a released holder that is cut off during a ${loss} is told first`, ['single'], async (world) => {
    const { topology, route, released, present } = await mixedFleet(world);

    route.refuse();
    await (loss === 'flush' ? world.command(topology, 'FLUSHALL') : restart(world, topology));

    const enteredAt = await present.withLock(world.key, now, { wait: PATIENT });
    expect((await released.event('told')).at).toBeLessThan(enteredAt);
  });
}

/** `meanwhile` comes after the present build has started, and before the release does. */
function waitedForFromTheFirst(
  when: string,
  kinds,
  meanwhile?: (world: World, topology) => Promise<unknown>,
) {
  scenario(
    `a released instance that joins ${when} is waited for from its very first lock`,
    kinds,
    async (world) => {
      const topology = await withoutFailover(world);
      const route: any = world.own(await startRoute(topology));
      const released = world.own(await startInstance());
      await released.run((context, build) => void context.load(build), build);
      const present = await world.service(topology, { ttl });
      await world.granting(present);
      await meanwhile?.(world, topology);
      await world.granting(present);

      await released.run(open, build, { ttl, ...route.lockOptions });
      await released.run(take, world.key, PATIENT);
      route.refuse();
      await Promise.all((await world.homes(topology)).map((home) => home.restart()));

      const enteredAt = await present.withLock(world.key, now, { wait: PATIENT });
      expect((await released.event('told')).at).toBeLessThan(enteredAt);
    },
  );
}

waitedForFromTheFirst('newer ones', TOPOLOGIES);

scenario('a released instance that joins just before a flush is waited for', ['single'], async (world) => {
  const server = await world.start();
  const route: any = world.own(await startRoute(server));
  const released = world.own(await startInstance());
  await released.run((context, build) => void context.load(build), build);
  const present = await world.instance(server, { ttl });
  const enter = ({ locks, load }, key, wait) => locks.withLock(key, load('./wait').now, { wait });
  await present.run(enter, world.key, PATIENT);

  // So that it reads of the joining only after the flush, when no greeting can confirm it.
  present.pause();
  await released.run(open, build, { ttl, ...route.lockOptions });
  await released.run(take, world.key, PATIENT);
  route.refuse();
  await world.command(server, 'FLUSHALL');
  present.resume();

  const enteredAt = await present.run(enter, world.key, PATIENT);
  expect((await released.event('told')).at).toBeLessThan(enteredAt);
});

waitedForFromTheFirst('after Redis was slow to load its data', ['single'], async (_, server) => {
  for (let key = 0; key < 400; key++) await server.client.set(`other:${key}`, randomBytes(2000));
  await server.client.save();
  const args = ['--key-load-delay', 4000, '--loading-process-events-interval-bytes', 1024];
  await server.restart({ snapshot: true, args });
});

waitedForFromTheFirst("while a record's slot is half moved", ['cluster'], async (world, cluster) => {
  const [{ client }] = await world.homes(cluster);
  const target = cluster.servers.find((server) => server.client !== client);
  const [name] = await client.keys('lock:~locked:server:*');
  const slot = await client.cluster('KEYSLOT', name);
  await target.client.cluster('SETSLOT', slot, 'IMPORTING', await client.cluster('MYID'));
  await client.cluster('SETSLOT', slot, 'MIGRATING', await target.client.cluster('MYID'));
  const keys = await client.cluster('GETKEYSINSLOT', slot, 100);
  await client.call('MIGRATE', '127.0.0.1', target.port, '', 0, 5000, 'KEYS', ...keys);
  await until(async () => (await client.keys('lock:~locked:record:*')).length === 1, 'a new record');
  await newsSpread();
});

scenario(
  'deleting every key by name is not taken for the release, and costs no lock',
  ['single'],
  async (world) => {
    const server = await world.start();
    const present = await world.service(server, { ttl });
    const holder = await hold(present, world.key);

    await server.client.del(await server.client.keys('lock:*'));
    await world.granting(present);

    expect(await present.tryAcquire(world.key)).toBeNull();
    expect(await holder.finish()).toBe('done');
  },
);

scenario('only the release is taken for the release', ['single'], async (world) => {
  const server = await world.start();
  const joined = jest.fn();
  const watch = new LegacyWatch('lock:~locked:server:', (how) => how === 'unknown' && joined());
  const connection = new Connection(
    { port: server.port },
    {
      up: (client) => client.on('message', (channel, text) => watch.hear(channel, text)),
    },
  );
  world.own({ stop: () => connection.close() });
  await until(() => connection.client, 'a connection');
  await watch.start(connection);

  // Each of these writes the release's record.
  const present = await world.service(server, { ttl });
  await present.withLock(world.key, () => {}, { ttl: 2 * ttl, wait: PATIENT });
  await world.command(server, 'FLUSHALL');
  await world.granting(present);
  await connection.call('ping');
  expect(joined).not.toHaveBeenCalled();

  await world.own(await startInstance()).run(open, build, { ttl, ...server.lockOptions });
  await connection.call('ping');
  expect(joined).toHaveBeenCalled();
});

scenario(
  'a holder whose lock a released instance took after a flush does not succeed',
  ['single'],
  async (world) => {
    const { topology, released, present } = await mixedFleet(world);
    const key = `${world.key}:ours`;
    const holder = await hold(present, key);

    await world.command(topology, 'FLUSHALL');
    await released.run(({ locks }, key) => locks.withLock(key, () => {}, { wait: 20_000 }), key);

    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

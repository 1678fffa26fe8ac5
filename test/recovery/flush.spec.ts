// A flush cannot be told from keys that were deleted one by one, so it ends every lease that it removes.
import { ALONE, attempt, follow, hold, PATIENT, scenario, timed } from '../faults/harness';
import { expectWithin, TOPOLOGIES, withoutFailover } from './losses';

scenario('after FLUSHALL a holder is told before the next enters', TOPOLOGIES, async (world) => {
  const topology = await withoutFailover(world);
  const { a, b, routeA } = await world.pair(topology, { ttl: 10_000 });
  const holder = await hold(a, world.key);

  // B gets to the emptied server first.
  routeA.hold();
  await world.command(topology, 'FLUSHALL');
  expect(await attempt(b, world.key)).not.toBe('ran');
  const next = follow(b, holder);
  routeA.heal();

  expect(await next).toBe(ALONE);
  expect(await holder.finish()).toBe('LOCK_LOST');
});

scenario(
  "no call succeeds after a cache's clear() has let another run beside it",
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);
    // No renewal comes due, which would tell a holder by itself.
    const { a, b } = await world.pair(topology, { ttl: '10m' });
    const keys = Array.from({ length: 20 }, (_, number) => `${world.key}:${number}`);
    const holders = await Promise.all(keys.map((key) => hold(a, key)));
    const homes = await world.homes(topology);
    const unlink = async (pattern: string) => {
      for (const { client } of homes)
        for await (const names of client.scanStream({ match: pattern }))
          for (const name of names) await client.unlink(name);
    };

    // The scan meets the locks first, and the record last.
    await unlink(`${world.redisKey}:*`);
    for (const key of keys) expect(await attempt(b, key, { wait: PATIENT })).toBe('ran');
    await unlink('*');
    await Promise.all([world.granting(a), world.granting(b)]);

    expect(await Promise.all(holders.map((holder) => holder.finish()))).toEqual(keys.map(() => 'LOCK_LOST'));
  },
);

scenario(
  'a call fails if its release is the first to meet what a clear() has left',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, b, routeA } = await world.pair(server, { ttl: '10m' });
    const holder = await hold(a, world.key);
    await server.client.unlink(world.redisKey);
    expect(await attempt(b, world.key)).toBe('ran');

    const names = await server.client.keys('*');
    // Briefly: a release that is sent again on a new connection cannot tell a deleted key from its own first try.
    routeA.hold();
    await server.client.unlink(names);
    const ending = holder.finish();
    await routeA.when('requests', world.key);
    routeA.heal();

    expect(await ending).toBe('LOCK_LOST');
  },
);

scenario('a holder whose key a clear() has spared keeps its lock', ['single', 'cluster'], async (world) => {
  const topology = await withoutFailover(world);
  const { a, b } = await world.pair(topology, { ttl: 10_000 });
  const holder = await hold(a, world.key);

  const [{ client }] = await world.homes(topology);
  for (const name of await client.keys('lock:~locked:*')) await client.unlink(name);
  await Promise.all([world.granting(a), world.granting(b)]);

  expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  expect(await holder.finish()).toBe('done');
});

scenario(
  'a holder that is cut off during FLUSHALL is told before the next enters',
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);
    const { a, b, routeA } = await world.pair(topology, { ttl: 4000 });
    const holder = await hold(a, world.key);

    routeA.refuse();
    await world.command(topology, 'FLUSHALL');

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

for (const command of [['FLUSHDB'], ['FLUSHALL', 'ASYNC'], ['SWAPDB', 0, 1]]) {
  scenario(
    `after ${command.join(' ')} a holder of a long lease is told before the next enters`,
    ['single'],
    async (world) => {
      const server = await world.start();
      const { a, b } = await world.pair(server);
      const holder = await hold(a, world.key, { ttl: '10m' });

      await world.command(server, ...command);

      expect(await follow(b, holder)).toBe(ALONE);
      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

scenario('one application locks within 250 ms of each flush between tests', TOPOLOGIES, async (world) => {
  const topology = await withoutFailover(world);
  const locks = await world.service(topology, { ttl: 10_000 });
  await world.granting(locks);

  const times = [];
  for (let round = 0; round < 5; round++) {
    await world.command(topology, 'FLUSHALL');
    const { ms } = await timed(() => locks.withLock(world.key, () => {}));
    times.push(ms);
  }

  expectWithin(250, times);
});

scenario(
  'a lease longer than any before it is waited for, though the flush comes at once',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, b, routeA } = await world.pair(server);
    const holder = await hold(a, world.key, { ttl: 5000 });

    routeA.refuse();
    await server.client.flushall();

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

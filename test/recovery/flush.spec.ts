// A flush cannot be told from keys that were deleted one by one, so it ends every lease that it removes.
import { ALONE, attempt, follow, hold, scenario, timed } from '../faults/harness';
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

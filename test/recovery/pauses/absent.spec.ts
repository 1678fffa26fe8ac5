// An instance that cannot come back to put its leases back is waited for.
import { ALONE, follow, hold, scenario } from '../../faults/harness';
import { startRoute } from '../../support/servers';
import { failOver, keptOut, lag, member, restart, silence } from '../losses';
import { TOPOLOGIES, withFailover, withoutFailover } from '../losses';

/** Long enough that a short pause would end while the holder is still inside. */
const ttl = 7000;

// test/faults/restarts/restart.spec.ts has this on the other topologies.
scenario(
  'a holder that is cut off during a restart is told before the next enters',
  ['sentinel'],
  async (world) => {
    const topology = await withoutFailover(world);
    const { a, b, routeA } = await world.pair(topology, { ttl });
    const holder = await hold(a, world.key);

    routeA.refuse();
    await restart(world, topology);

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

scenario(
  'a holder that is cut off during a failover is told before the next enters',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await withFailover(world);
    const { a, b, routeA } = await world.pair(topology, { ttl });
    await lag(world, topology);
    const holder = await hold(a, world.key);

    routeA.refuse();
    await failOver(world, topology);

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

for (const [loss, kind] of [
  ['restart', 'quorum'],
  ['restart', 'single'],
  ['flush', 'single'],
] as const) {
  scenario(`a ${loss} during a quiet period does not forget who is awaited`, [kind], async (world) => {
    const topology = await withoutFailover(world);
    const { a, b, routeA } = await world.pair(topology, { ttl });
    const holder = await hold(a, world.key);
    routeA.refuse();
    await restart(world, topology);
    await keptOut(world, b);

    await (loss === 'flush' ? world.command(topology, 'FLUSHALL') : restart(world, topology));

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  });
}

scenario(
  'a holder that joined while the only survivor heard nothing is waited for',
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);
    // The survivor may take a few seconds to give up a connection that hangs.
    const settings = { ttl: ttl + 2000 };
    const survivor = await member(world, topology, settings);
    const silent = await silence(world, topology, survivor.route);
    const joiner = await member(world, topology, settings);
    const holder = await hold(joiner.locks, world.key);

    joiner.route.refuse();
    await restart(world, topology);
    silent.restore();

    expect(await follow(survivor.locks, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

scenario('a holder that only a snapshot knows of is waited for', ['single'], async (world) => {
  const server = await world.start();
  const { locks, route } = await member(world, server, { ttl: 8000 });
  await server.client.save();
  const holder = await hold(locks, world.key);

  route.refuse();
  await server.restart({ snapshot: true });

  expect(await follow(await world.service(server), holder)).toBe(ALONE);
});

scenario(
  'a holder that the snapshot knows of is waited for, though it joined after the survivor was cut off',
  ['single'],
  async (world) => {
    const server = await world.start();
    const survivor = await member(world, server, { ttl });
    survivor.route.refuse();
    const joiner = await member(world, server, { ttl });
    await server.client.save();
    const holder = await hold(joiner.locks, world.key);

    joiner.route.refuse();
    await server.restart({ snapshot: true });
    survivor.route.heal();

    expect(await follow(survivor.locks, holder)).toBe(ALONE);
  },
);

scenario('a holder is waited for from its very first lock', TOPOLOGIES, async (world) => {
  const topology = await withoutFailover(world);
  const survivor = await member(world, topology, { ttl });
  const route: any = world.own(await startRoute(topology));
  const holder = await hold(await world.service(route, { ttl }), world.key);

  route.refuse();
  await restart(world, topology);

  expect(await follow(survivor.locks, holder)).toBe(ALONE);
});

import { holdThroughLoss } from '../data-loss';
import { ALONE, attempt, follow, hold, scenario, SLACK, sleep, timed, until } from '../harness';

const restartAll = (topology, options?) => Promise.all(topology.servers.map((each) => each.restart(options)));

const leases: [string, object, object][] = [
  ['the default lease', { ttl: 10_000 }, {}],
  ["a lease above the module's", {}, { ttl: 10_000 }],
];
for (const [lease, defaults, options] of leases) {
  scenario(
    `a holder of ${lease} that stays cut off after a restart is told first`,
    ['single', 'cluster', 'quorum'],
    async (world) => {
      const topology = await world.start({ replicas: 0 });
      const { a, b, routeA } = await world.pair(topology, defaults);
      const holder = await hold(a, world.key, options);
      // Time for the other instances to hear of so long a lease.
      await sleep(2000 + SLACK);

      routeA.refuse();
      for (const home of await world.homes(topology)) await home.restart();

      expect(await follow(b, holder)).toBe(ALONE);
      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

scenario('a holder with the default lease outlasts an empty restart', ['single', 'valkey'], async (world) => {
  const server = await world.start();
  expect(await holdThroughLoss(world, server, { ttl: 10_000, lose: () => server.restart() })).toBe('done');
});

scenario('a holder outlasts a restart from an older snapshot', ['single', 'valkey'], async (world) => {
  const server = await world.start();
  const loss = { prepare: () => server.client.save(), lose: () => server.restart({ snapshot: true }) };
  expect(await holdThroughLoss(world, server, loss)).toBe('done');
});

scenario('an instance that starts after an empty restart stays out', ['single'], async (world) => {
  const server = await world.start();
  const loss = { ttl: 10_000, newcomer: true, lose: () => server.restart() };
  expect(await holdThroughLoss(world, server, loss)).toBe('done');
});

scenario('an instance that starts after a restart from a snapshot stays out', ['single'], async (world) => {
  const server = await world.start();
  const loss = { prepare: () => server.client.save(), lose: () => server.restart({ snapshot: true }) };
  expect(await holdThroughLoss(world, server, { ...loss, newcomer: true })).toBe('done');
});

scenario('a holder outlasts an empty restart of its shard', ['cluster'], async (world) => {
  const cluster = await world.start({ replicas: 0 });
  const [home] = await world.homes(cluster);
  expect(await holdThroughLoss(world, cluster, { ttl: 10_000, lose: () => home.restart() })).toBe('done');
});

scenario('a holder outlasts an empty restart that the Sentinels miss', ['sentinel'], async (world) => {
  const group = await world.start({ downAfter: 60_000 });
  const [home] = await world.homes(group);
  expect(await holdThroughLoss(world, group, { lose: () => home.restart() })).toBe('done');
});

scenario('a holder outlasts an empty restart of every member', ['quorum'], async (world) => {
  const quorum = await world.start();
  expect(await holdThroughLoss(world, quorum, { lose: () => restartAll(quorum) })).toBe('done');
});

scenario('a snapshot does not bring an ended holder back for good', ['single'], async (world) => {
  const server = await world.start();
  const { a, b } = await world.pair(server);
  const old = await hold(a, world.key);
  await server.client.save();
  await old.finish();
  const holder = await hold(b, world.key);
  await holder.finish();

  await server.restart({ snapshot: true });

  expect(await follow(a, holder)).toBe(ALONE);
});

scenario('a waiter whose place a restart erased still gets its turn', ['single'], async (world) => {
  const server = await world.start();
  const { a, b } = await world.pair(server);
  const holder = await hold(a, world.key);
  const next = follow(b, holder);
  await world.queued(a);

  await server.restart();
  await world.granting(a);

  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

scenario('a quiet period answers unavailable, not busy', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server, { ttl: 10_000 });

  await server.restart();
  await until(() => locks.inspect(world.key));

  expect(await attempt(locks, world.key)).toBe('LOCK_UNAVAILABLE');
});

scenario(
  'the first start on a new Redis takes about 2 s at most',
  ['single', 'cluster', 'quorum'],
  async (world) => {
    const topology = await world.start();

    const { value: locks, ms } = await timed(() => world.service(topology, { ttl: 10_000 }));

    expect(ms).toBeLessThan(3000 + SLACK);
    expect(await attempt(locks, world.key)).toBe('ran');
  },
);

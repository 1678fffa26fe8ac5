// Recovery on the oldest and the newest Redis. Redis 6.0 saves and replicates scripts, so they show it nothing.
import { ALONE, follow, hold, scenario, SLACK, timed, World } from '../faults/harness';
import { failOver, keptOut, lag, SHORT_PAUSE } from '../recovery/losses';
import { isAvailable } from '../support/servers/providers';

async function expectRecovery(world: World, topology, prepare: () => unknown, lose: () => unknown) {
  const { a, b, routeA } = await world.pair(topology, { ttl: 15_000 });
  await prepare();
  const holder = await hold(a, world.key);

  routeA.refuse();
  await lose();
  await keptOut(world, b);
  const next = follow(b, holder);
  routeA.heal();

  expect((await timed(() => world.granting(b))).ms).toBeLessThan(SHORT_PAUSE + SLACK);
  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
}

for (const snapshot of [false, true]) {
  const loss = snapshot ? 'a restart from a snapshot' : 'an empty restart';
  scenario(`a holder outlasts ${loss}, and the pause is short`, ['redis 6.0', 'redis 8'], async (world) => {
    const server = await world.start();
    await expectRecovery(
      world,
      server,
      () => server.client.save(),
      () => server.restart({ snapshot }),
    );
  });
}

const groups = [
  // The test Cluster is made with settings that Redis 6.0 lacks.
  { version: 'redis 6.0', binary: process.env.REDIS_6_SERVER, kinds: ['sentinel'] as const },
  { version: 'redis 8', binary: process.env.REDIS_8_SERVER, kinds: ['sentinel', 'cluster'] as const },
];
for (const { version, binary, kinds } of groups.filter((group) => isAvailable(group.version))) {
  scenario(
    `a holder outlasts a failover on ${version}, and the pause is short`,
    [...kinds],
    async (world) => {
      const topology = await world.start({
        binary,
        partitionable: true,
        downAfter: 60_000,
        nodeTimeout: 60_000,
      });
      await expectRecovery(
        world,
        topology,
        () => lag(world, topology),
        () => failOver(world, topology),
      );
    },
  );
}

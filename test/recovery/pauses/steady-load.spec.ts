// Routine maintenance, as an application on default settings sees it.
import { hold, outcome, scenario, sleep, until, World } from '../../faults/harness';
import { application } from '../losses';

async function expectUnnoticed(world: World, maintain: (topology) => Promise<unknown>) {
  const topology = await world.start({ downAfter: 60_000, nodeTimeout: 60_000 });
  const apps = await Promise.all([application(world, topology), application(world, topology)]);
  const holder = await hold(apps[0].locks, world.key);
  // The first two are on the shard that is maintained.
  const keys = [`${world.key}:1`, `${world.key}:2`, 'a', 'b', 'c'];
  const seen = { errors: [], overlaps: 0 };
  const inside = new Set<string>();
  let running = true;
  world.defer(() => (running = false));

  const callers = apps.flatMap(({ locks }) =>
    keys.map((key) => {
      const work = async () => {
        if (inside.has(key)) seen.overlaps++;
        inside.add(key);
        await sleep(20);
        inside.delete(key);
      };
      const caller = { calls: 0, ended: undefined };
      caller.ended = (async () => {
        for (; running; caller.calls++) {
          const error = await outcome(locks.withLock(key, work));
          if (error) seen.errors.push(error);
          await sleep(20);
        }
      })();
      return caller;
    }),
  );
  const progress = () => {
    const before = callers.map(({ calls }) => calls);
    return until(() => callers.every(({ calls }, index) => calls >= before[index] + 3), 'more calls');
  };

  await progress();
  await maintain(topology);
  // An instance may go on with a deposed primary for a moment, so wait for grants on the new one.
  for (const { locks } of apps) {
    const key = `${world.key}:probe`;
    const granted = async () => (await world.command(topology, 'EXISTS', `lock:${key}`)).includes(1);
    await until(() => locks.withLock(key, granted), 'a grant on the present primary');
  }
  await progress();
  running = false;
  await Promise.all(callers.map(({ ended }) => ended));

  expect(seen).toEqual({ errors: [], overlaps: 0 });
  expect(await holder.finish()).toBe('done');
  expect(apps.flatMap(({ statuses }) => [...statuses])).toEqual(['up', 'up']);
}

scenario('a planned failover causes no 503 and no lost lock', ['sentinel'], (world) =>
  expectUnnoticed(world, (group) => group.failover()),
);

scenario('a planned failover causes no 503 and no lost lock', ['cluster'], (world) =>
  expectUnnoticed(world, async (cluster) => {
    const replica = await cluster.replicaOf(await cluster.primaryOf(world.redisKey));
    await replica.client.cluster('FAILOVER');
    await until(
      async () => (await cluster.primaryOf(world.redisKey)) === replica,
      'the replica to take over',
    );
  }),
);

scenario('a restart that takes a second causes no 503 and no lost lock', ['single'], (world) =>
  expectUnnoticed(world, async (server) => {
    await server.kill();
    await sleep(1000);
    await server.start();
  }),
);

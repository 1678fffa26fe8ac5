// A quiet period waits only for instances that may hold something. The leases here are far longer than a short pause.
import { PATIENT, scenario, until } from '../../faults/harness';
import { expectShortPause, newsSpread, restart, TOPOLOGIES, withoutFailover } from '../losses';

const RECORD = 'lock:~locked:record:{lock:~locked:server:0}';

scenario('an instance that closed cleanly is not waited for', TOPOLOGIES, async (world) => {
  const topology = await withoutFailover(world);
  const [staying, leaving] = await Promise.all([1, 2].map(() => world.service(topology, { ttl: 20_000 })));
  for (const locks of [leaving, staying]) await world.granting(locks);
  await leaving.close();
  await newsSpread();

  await restart(world, topology);

  await expectShortPause(() => world.granting(staying));
});

scenario(
  'instances that left after a snapshot are not waited for when it comes back',
  ['single', 'cluster', 'quorum'],
  async (world) => {
    const topology = await withoutFailover(world);
    const deploy = async () => {
      const fleet = await Promise.all([1, 2].map(() => world.service(topology, { ttl: 20_000 })));
      await Promise.all(fleet.map((locks) => world.granting(locks)));
      await newsSpread();
      return fleet;
    };
    const earlier = await deploy();
    await world.command(topology, 'SAVE');
    await Promise.all(earlier.map((locks) => locks.close()));
    const [locks] = await deploy();

    // The snapshot is two epochs old at the second crash.
    for (let crashes = 0; crashes < 2; crashes++) {
      await restart(world, topology, { snapshot: true });
      await expectShortPause(() => world.granting(locks));
      await newsSpread();
    }
  },
);

scenario(
  'a frozen instance that has only used a rate limit is not waited for',
  ['single', 'sentinel', 'cluster'],
  async (world) => {
    const topology = await withoutFailover(world);
    const [locks, frozen] = await Promise.all([
      world.service(topology, { ttl: 20_000 }),
      world.instance(topology, { ttl: 20_000 }),
    ]);
    await world.granting(locks);
    await frozen.run(({ locks }, key) => locks.rateLimit(key, { limit: 5, per: '1m' }), world.key);
    await newsSpread();
    frozen.pause();

    await restart(world, topology);

    await expectShortPause(() => world.granting(locks));
  },
);

scenario(
  'a frozen instance that has long asked for nothing is not waited for',
  ['single', 'quorum'],
  async (world) => {
    const topology = await withoutFailover(world);
    const [locks, frozen] = await Promise.all([
      world.service(topology, { ttl: 20_000 }),
      world.instance(topology, { ttl: 20_000 }),
    ]);
    await world.granting(locks);
    const isIdle = async ({ client }) =>
      (await client.hvals(RECORD)).some((entry) => entry.endsWith(' idle'));
    for (const home of await world.homes(topology)) await until(() => isIdle(home), 'it to say so', PATIENT);
    await newsSpread();
    frozen.pause();

    await restart(world, topology);

    await expectShortPause(() => world.granting(locks));
  },
);

scenario('an instance asks Redis to track no keys', ['single'], async (world) => {
  const server = await world.start();

  await world.granting(await world.service(server));

  expect((await server.info('clients')).tracking_clients).toBe('0');
});

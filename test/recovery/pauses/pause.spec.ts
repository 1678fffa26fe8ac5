// The leases here are of 10 s or more, so a pause that waits one out is too long.
import { ALONE, follow, hold, PATIENT, scenario, World } from '../../faults/harness';
import { application, failOver, lag, restart } from '../losses';
import { expectShortPause, TOPOLOGIES, withFailover, withoutFailover } from '../losses';

async function holdThrough(world: World, topology, lose: () => Promise<unknown>, prepare = async () => {}) {
  const [a, b] = await Promise.all([application(world, topology), application(world, topology)]);
  await prepare();
  const holder = await hold(a.locks, world.key);

  await lose();
  const next = follow(b.locks, holder);
  await expectShortPause(() => Promise.all([world.granting(a.locks), world.granting(b.locks)]));

  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
  expect([...a.statuses, ...b.statuses]).toEqual(['up', 'up']);
}

scenario(
  'after a restart locking resumes in 2.5 s, with holders and health intact',
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);
    await holdThrough(world, topology, () => restart(world, topology));
  },
);

scenario(
  'after a failover that loses writes locking resumes in 2.5 s, with holders and health intact',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await withFailover(world);
    await holdThrough(
      world,
      topology,
      () => failOver(world, topology),
      () => lag(world, topology),
    );
  },
);

scenario(
  'a holder that a snapshot brings back blocks nobody once its instance has returned',
  ['single', 'cluster', 'quorum'],
  async (world) => {
    const topology = await withoutFailover(world);
    const { a, b } = await world.pair(topology, { ttl: 20_000 });
    const stale = await hold(a, world.key);
    await world.command(topology, 'SAVE');
    await stale.finish();

    await restart(world, topology, { snapshot: true });

    await expectShortPause(() => b.withLock(world.key, () => {}, { wait: PATIENT }));
  },
);

scenario(
  'a holder that a lagging replica brings back blocks nobody once its instance has returned',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await withFailover(world);
    const { a, b } = await world.pair(topology, { ttl: 20_000 });
    const stale = await hold(a, world.key);
    await lag(world, topology);
    await stale.finish();

    await failOver(world, topology);

    await expectShortPause(() => b.withLock(world.key, () => {}, { wait: PATIENT }));
  },
);

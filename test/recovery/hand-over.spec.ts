// One process takes a fixed lease and ends, a worker adopts the lease, and Redis restarts empty.
import {
  ALONE,
  follow,
  hold,
  type Holder,
  outcome,
  PATIENT,
  scenario,
  until,
  World,
} from '../faults/harness';
import { member, restart, TOPOLOGIES, withoutFailover } from './losses';

async function handOver(world: World) {
  const topology = await withoutFailover(world);
  const [taker, worker, other] = await Promise.all([1, 2, 3].map(() => member(world, topology)));
  const { id } = await taker.locks.acquire(world.key, { renew: false, ttl: 6000 });
  await taker.locks.close();
  const adopt = async (ttl: number): Promise<Holder> => {
    const lock = await worker.locks.adopt(world.key, id, { ttl });
    const { signal } = lock;
    let working = true;
    const finish = () => ((working = false), lock.release());
    return { lock, finish, inside: () => working && !signal.aborted };
  };
  return { topology, adopt, route: worker.route, other: other.locks };
}

scenario('a worker that adopted a lease keeps it through a restart', TOPOLOGIES, async (world) => {
  const { topology, adopt, other } = await handOver(world);
  const worker = await adopt(10_000);

  await restart(world, topology);
  const next = follow(other, worker);
  await world.granting(other);

  expect(await worker.finish()).toBe(true);
  expect(await next).toBe(ALONE);
});

scenario('a worker that adopted a lease and is cut off is told first', ['single'], async (world) => {
  const { topology, adopt, route, other } = await handOver(world);
  const worker = await adopt(5000);

  route.refuse();
  await restart(world, topology);

  expect(await follow(other, worker)).toBe(ALONE);
  expect(worker.lock.signal.reason).toMatchObject({ code: 'LOCK_LOST' });
});

scenario('a worker is refused a lease that a restart erased', TOPOLOGIES, async (world) => {
  const { topology, adopt, other } = await handOver(world);

  await restart(world, topology);
  const holder = await hold(other, world.key);

  expect(await outcome(adopt(10_000))).toBe('LOCK_LOST');
  expect(await holder.finish()).toBe('done');
});

scenario(
  'a lease is not adopted again from a snapshot in which it was still waiting',
  ['single'],
  async (world) => {
    const server = await world.start();
    const [taker, worker] = await Promise.all([world.service(server), world.service(server)]);
    const ahead = await worker.acquire(world.key, { ttl: 1000 });
    const taking = taker.acquire(world.key, { renew: false, ttl: 10_000, wait: PATIENT });
    await until(async () => (await worker.inspect(world.key)).waiting === 1, 'the taker to queue');
    await server.client.save();
    await ahead.release();
    const { id, signal } = await taking;
    await (await worker.adopt(world.key, id)).release();
    await until(() => signal.aborted, 'the taker to hear of the adoption');

    await server.restart({ snapshot: true });

    expect(await outcome(worker.adopt(world.key, id, { wait: PATIENT }))).toBe('LOCK_LOST');
  },
);

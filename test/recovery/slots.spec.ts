// A slot that leaves a shard which has lost data arrives without its locks.
import { ALONE, attempt, follow, hold, scenario, World } from '../faults/harness';
import { newsSpread, withoutFailover } from './losses';

async function moveAfterLoss(world: World) {
  const cluster = await withoutFailover(world);
  const { a, b, routeA } = await world.pair(cluster, { ttl: 8000 });
  const [home] = await world.homes(cluster);
  const holder = await hold(a, world.key);
  await newsSpread();
  routeA.refuse();
  await home.client.flushall();
  const target = cluster.servers.find((server) => server !== home);
  return { cluster, b, holder, move: (pause?) => cluster.moveSlot(world.redisKey, target, pause) };
}

scenario(
  'a holder that is cut off is told before anyone enters on the new shard',
  ['cluster'],
  async (world) => {
    const { b, holder, move } = await moveAfterLoss(world);

    await move();

    expect(await follow(b, holder)).toBe(ALONE);
  },
);

scenario('nobody enters on the new shard while the slot is half moved', ['cluster'], async (world) => {
  const { b, holder, move } = await moveAfterLoss(world);
  let entered: Promise<string>;

  await move(() => (entered ??= follow(b, holder)));

  expect(await entered).toBe(ALONE);
});

scenario('an instance that starts after the move stays out too', ['cluster'], async (world) => {
  const { cluster, b, holder, move } = await moveAfterLoss(world);
  await b.close();

  await move();

  expect(await follow(await world.service(cluster), holder)).toBe(ALONE);
});

scenario(
  'a holder whose key is lost on the shard that it has just moved to is not overtaken',
  ['cluster'],
  async (world) => {
    const cluster = await withoutFailover(world);
    const { a, b } = await world.pair(cluster, { ttl: 30_000 });
    const [home] = await world.homes(cluster);
    const target = cluster.servers.find((server) => server !== home);
    const holder = await hold(a, world.key);
    await newsSpread();

    await cluster.moveSlot(world.redisKey, target, async () => {
      if ((await target.client.dbsize()) === 1) return;
      await target.client.flushall();
      expect(await attempt(b, world.key, { wait: 3000 })).toBe('LOCK_BUSY');
    });

    expect(await holder.finish()).toBe('done');
  },
);

scenario('a shard can keep its records whatever braces the prefix has', ['cluster'], async (world) => {
  const cluster = await world.shared();
  const ran = ['{app}:', 'a{b:', 'a}b:', '{}:'].map(async (prefix) => {
    const locks = await world.service(cluster, { prefix: world.key + prefix });
    return locks.withLock('order', () => 'ran');
  });
  expect(await Promise.all(ran)).toEqual(['ran', 'ran', 'ran', 'ran']);
});

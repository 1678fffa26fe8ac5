// A slot that leaves a shard which has lost data arrives without its locks.
import { ALONE, attempt, follow, hold, PATIENT, scenario, until, World } from '../faults/harness';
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
  'a holder whose key is lost on the shard that it has just moved to is told before the next enters',
  ['cluster'],
  async (world) => {
    const cluster = await withoutFailover(world);
    const { a, b } = await world.pair(cluster, { ttl: 30_000 });
    const [home] = await world.homes(cluster);
    const target = cluster.servers.find((server) => server !== home);
    const holder = await hold(a, world.key);
    await newsSpread();

    await cluster.moveSlot(world.redisKey, target, async () => {
      if (await world.stored(cluster).catch(() => false)) return;
      await target.client.flushall();
      expect(await follow(b, holder)).toBe(ALONE);
    });

    expect(await holder.finish()).toBe('LOCK_LOST');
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

// One of the listed exceptions: to the source, this is a key that was deleted.
scenario(
  'a holder whose key died with the receiver of an abandoned move never succeeds',
  ['cluster'],
  async (world) => {
    const cluster = await withoutFailover(world);
    const { a, b } = await world.pair(cluster, { ttl: '10m' });
    const [source] = await world.homes(cluster);
    const receiver = cluster.servers.find((server) => server !== source);
    const holder = await hold(a, world.key);
    const slot = await source.client.cluster('KEYSLOT', world.redisKey);
    await receiver.client.cluster('SETSLOT', slot, 'IMPORTING', source.id);
    await source.client.cluster('SETSLOT', slot, 'MIGRATING', receiver.id);
    await source.client.call('MIGRATE', receiver.host, receiver.port, world.redisKey, 0, 5000);

    await receiver.kill();
    await source.client.cluster('SETSLOT', slot, 'STABLE');
    expect(await attempt(b, world.key, { wait: PATIENT })).toBe('ran');
    await receiver.start();
    await receiver.client.cluster('SETSLOT', slot, 'STABLE');
    await cluster.settled();
    await until(async () => (await receiver.client.keys('lock:~locked:record:*')).length > 0, 'a new epoch');
    await newsSpread();

    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

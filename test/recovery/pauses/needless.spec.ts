// Recovery must cost nobody a lock, a lease or a pause that safety does not need.
import { attempt, hold, outcome, PATIENT, scenario, sleep, timed, TTL, until } from '../../faults/harness';
import { host } from '../../support/network/ports';
import { member, newsSpread, withoutFailover } from '../losses';

scenario(
  'a dead instance is waited for after one flush, and not after the next',
  ['single'],
  async (world) => {
    const server = await world.start();
    const [locks, dead] = await Promise.all([
      world.service(server, { ttl: 4000 }),
      world.instance(server, { ttl: 4000 }),
    ]);
    await dead.run(({ locks }, key) => locks.withLock(key, () => {}), world.key);
    await newsSpread();
    await dead.kill();
    const pause = async () =>
      (await timed(() => server.client.flushall().then(() => world.granting(locks)))).ms;

    expect(await pause()).toBeGreaterThanOrEqual(3999);
    expect(await pause()).toBeLessThan(2000);
  },
);

scenario('instances with and without INFO agree again after SCRIPT FLUSH', ['single'], async (world) => {
  const server = await world.start({ config: { user: 'blind on >secret ~* &* +@all -info' } });
  const sighted = await world.service(server);
  const blind = await world.service({
    lockOptions: { redis: `redis://blind:secret@${host}:${server.port}`, evictionPolicy: 'noeviction' },
  });

  await server.client.script('FLUSH');

  for (const locks of [blind, sighted]) expect(await attempt(locks, world.key, { wait: 10_000 })).toBe('ran');
});

scenario(
  'a longer lease that waits for a silent replica holds up no other claim',
  ['sentinel'],
  async (world) => {
    const group = await world.start({ downAfter: 60_000 });
    const locks = await world.service(group);
    await world.granting(locks);
    const [primary] = await world.homes(group);
    group.servers.find((server) => server !== primary).pause();

    const order = [];
    const longer = locks.withLock(`${world.key}:long`, () => order.push('long'), {
      ttl: 10 * TTL,
      wait: PATIENT,
    });
    await locks.withLock(world.key, () => order.push('usual'));
    await longer;

    expect(order).toEqual(['usual', 'long']);
  },
);

scenario('an adoption that got 503 leaves the lease to the next adopter', ['single'], async (world) => {
  const server = await world.start();
  const taker = await world.service(server);
  const { locks, route } = await member(world, server);
  const { id, token } = await taker.acquire(world.key, { renew: false, ttl: '10m' });
  void route.when('requests', 'adopt ', () => route.hold('replies'));

  expect(await outcome(locks.adopt(world.key, id, { ttl: 10_000, wait: 0 }))).toBe('LOCK_UNAVAILABLE');
  route.heal();

  const expiresIn = async () => (await taker.inspect(world.key)).holders[0].expiresIn;
  await until(async () => (await expiresIn()) > 60_000, 'the lease to be fixed again', 5000);
  await using lock = await locks.adopt(world.key, id);
  expect(lock.token).toBe(token);
});

scenario('what shutdown leaves running under volatile-lru is cleared away', ['single'], async (world) => {
  const server = await world.start({ config: { maxmemory: '64mb', 'maxmemory-policy': 'volatile-lru' } });
  const [leaving] = await Promise.all([world.service(server), world.service(server)]);
  await hold(leaving, world.key);

  await leaving.close();

  expect(await world.stored(server)).toBe(true);
  await until(async () => !(await world.stored(server)), 'the key to go', 12_000);
});

scenario('moving the slot of a record pauses no other shard', ['cluster'], async (world) => {
  const cluster = await withoutFailover(world);
  const locks = await world.service(cluster);
  const [home] = await world.homes(cluster);
  const [record] = await home.client.keys('lock:~locked:record:*');
  const [keeper, target] = cluster.servers.filter((server) => server !== home);
  const [targetRecord] = await target.client.keys('lock:~locked:record:*');
  const epoch = await target.client.hget(targetRecord, 'id');

  await cluster.moveSlot(record, keeper);
  await until(async () => (await home.client.keys('lock:~locked:record:*')).length === 1, 'a new record');
  await world.granting(locks);
  await cluster.moveSlot(world.redisKey, target);
  await world.granting(locks);
  await sleep(1000);

  expect(await target.client.hget(targetRecord, 'id')).toBe(epoch);
});

scenario(
  'a holder that is asked about while it releases is not taken for a stray',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, b, routeA } = await world.pair(server, { ttl: 10_000 });
    await server.client.save();
    await server.restart({ snapshot: true });
    const holder = await hold(a, world.key);
    expect(await attempt(b, world.key)).toBe('LOCK_BUSY');

    let held;
    const stuck = routeA.when('requests', world.key, (link) => (held = link).hold('requests'));
    const ending = holder.finish();
    await stuck;
    const asked = routeA.when('replies', holder.lock.id);
    let withdrawn = false;
    routeA.tap(({ direction, data, link }) => {
      withdrawn ||= link === held && direction === 'requests' && data.includes(holder.lock.id);
    });
    expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
    await asked;
    await sleep(20);
    routeA.heal();

    expect(await ending).toBe('done');
    // A withdrawal can overtake a release that has to be sent again, which would then find the lock gone.
    expect(withdrawn).toBe(false);
  },
);

scenario(
  'a first lock with no wait is granted although the replica is silent',
  ['sentinel'],
  async (world) => {
    const group = await world.start({ downAfter: 60_000 });
    const fleet = await Promise.all([1, 2, 3, 4].map(() => world.service(group)));
    const [primary] = await world.homes(group);
    group.servers.find((server) => server !== primary).pause();

    for (const locks of fleet) expect(await attempt(locks, world.key)).toBe('ran');
  },
);

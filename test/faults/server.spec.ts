import { ALONE, attempt, contend, EVERYWHERE, follow, hold, outcome, QUEUED } from './harness';
import { scenario, sleep, TTL, UNDISTURBED, until } from './harness';

scenario('work that takes five leases keeps the next one out', EVERYWHERE, async (world) => {
  const { a, b } = await world.pair(await world.shared());
  const holder = await hold(a, world.key);
  const next = follow(b, holder);

  await sleep(5 * TTL);

  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

scenario('a holder whose key is deleted is told by its next renewal', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b } = await world.pair(topology);
  const ttl = 6000;
  const holder = await hold(a, world.key, { ttl });
  await world.granting(a);

  await world.command(topology, 'DEL', world.redisKey);

  await until(() => holder.lock.signal.aborted, 'the signal, well before the lease ends', ttl * 0.7);
  expect(await world.stored(topology)).toBe(false);
  expect(await follow(b, holder)).toBe(ALONE);
  expect(await holder.finish()).toBe('LOCK_LOST');
});

scenario('SCRIPT FLUSH goes unnoticed', EVERYWHERE, async (world) => {
  const topology = await world.start();
  const { a, b } = await world.pair(topology);
  const holder = await hold(a, `${world.key}:held`);
  const contention = contend(world, [a, b]);

  for (let round = 0; round < 12; round++) {
    await world.command(topology, 'SCRIPT', 'FLUSH');
    expect(await attempt(b, `${world.key}:free`)).toBe('ran');
    expect(await attempt(b, `${world.key}:held`)).toBe('LOCK_BUSY');
    await sleep(TTL / 10);
  }

  await contention.progress();
  expect(await contention.stop()).toEqual(UNDISTURBED);
  expect(await holder.finish()).toBe('done');
});

scenario('a lock outlives full memory under volatile-lru', ['single', 'valkey'], async (world) => {
  const server = await world.start({ config: { maxmemory: '4mb', 'maxmemory-policy': 'volatile-lru' } });
  const { a, b } = await world.pair(server);
  const holder = await hold(a, world.key);
  const filler = 'x'.repeat(20_000);

  await server.client.set('evictable', filler, 'EX', 600);
  for (let index = 0; (await outcome(server.client.set(`kept:${index}`, filler))) === 'OK'; index++);
  await server.client.config('SET', 'maxmemory', '2mb');

  expect(await server.client.exists('evictable', world.redisKey)).toBe(1);
  expect(['LOCK_BUSY', 'LOCK_UNAVAILABLE']).toContain(await attempt(b, world.key));
  expect(['ran', 'LOCK_UNAVAILABLE']).toContain(await attempt(b, 'other'));
  await sleep(1.5 * TTL);
  expect(await world.stored(server)).toBe(true);
  expect(await holder.finish()).toBe('done');
  expect(await world.stored(server)).toBe(false);
});

scenario(
  'what a crash leaves under volatile-lru is swept when an app starts',
  ['single', 'cluster'],
  async (world) => {
    const topology = await world.start({ config: { maxmemory: '64mb', 'maxmemory-policy': 'volatile-lru' } });
    const crashed = await world.service(topology);
    await crashed.acquire(world.key, { renew: false, ttl: 500 });
    await crashed.close();
    await sleep(1500);
    expect(await world.stored(topology)).toBe(true);

    await world.service(topology);

    await until(async () => !(await world.stored(topology)), 'the sweep', 5000);
  },
);

const unrelated = {
  string: ['SET', 'value'],
  hash: ['HSET', 'name', 'Ada', 'token', '7'],
  list: ['RPUSH', 'one', 'two'],
};
for (const [type, [command, ...values]] of Object.entries(unrelated)) {
  scenario(`someone's ${type} under the key is left as it is`, ['single', 'quorum'], async (world) => {
    const topology = await world.shared();
    const locks = await world.service(topology);
    await world.command(topology, command, world.redisKey, ...values);
    const dump = async () => [
      await world.command(topology, 'DUMP', world.redisKey),
      await world.command(topology, 'PTTL', world.redisKey),
    ];
    const before = await dump();

    const [refused, beside] = await Promise.all([
      attempt(locks, world.key, { wait: 300 }),
      attempt(locks, `${world.key}:same-batch`),
    ]);
    await outcome(locks.release(world.key, 'name'));
    await outcome(locks.forceRelease(world.key));

    expect(['LOCK_BUSY', 'LOCK_UNAVAILABLE']).toContain(refused);
    expect(beside).toBe('ran');
    expect(await dump()).toEqual(before);
  });
}

scenario('a plain SET NX lock keeps us out until it ends', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const locks = await world.service(topology);
  await world.command(topology, 'SET', world.redisKey, 'old code', 'NX', 'PX', 60_000);
  let released = false;

  expect(await attempt(locks, world.key)).toBe('LOCK_BUSY');
  const waiter = outcome(locks.withLock(world.key, async () => released, { wait: 10_000 }));
  await sleep(500);
  expect(new Set(await world.command(topology, 'GET', world.redisKey))).toEqual(new Set(['old code']));
  released = true;
  await world.command(topology, 'DEL', world.redisKey);

  expect(await waiter).toBe(true);
});

scenario('we keep a plain SET NX lock out until we end', QUEUED, async (world) => {
  const topology = await world.shared();
  const plainLock = () => world.command(topology, 'SET', world.redisKey, 'old code', 'NX', 'PX', 60_000);
  const holder = await hold(await world.service(topology), world.key);

  expect(await plainLock()).toEqual([null]);
  await expect(world.command(topology, 'GET', world.redisKey)).rejects.toThrow('WRONGTYPE');
  expect(await holder.finish()).toBe('done');
  expect(await plainLock()).toEqual(['OK']);
});

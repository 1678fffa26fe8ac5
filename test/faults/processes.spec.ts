import { attempt, EVERYWHERE, hold, now, PATIENT, scenario, SLACK, sleep, TTL, until } from './harness';

const HOUR = 3_600_000;
const several = <T>(count: number, make: () => Promise<T>) =>
  Promise.all(Array.from({ length: count }, make));

/** Takes a lock and keeps it, renewed, for as long as the process lives. */
const keep = async ({ locks, emit }, key) => {
  const lock = await locks.acquire(key, { wait: 40_000 });
  lock.signal.addEventListener('abort', () => emit('lost'));
  return lock.token;
};

scenario('ten contenders in several processes run one at a time, in order', ['single'], async (world) => {
  const server = await world.shared();
  const locks = await world.service(server);
  const instances = await several(3, () => world.instance(server));
  const gate = await hold(locks, 'test');
  const takeTurn = ({ locks, now, sleep }, wait) =>
    locks.withLock('test', async () => [now(), await sleep(50).then(now)], { wait });

  const turns = [];
  for (const index of [0, 1, 2, 2, 0, 1, 1, 0, 2, 0]) {
    turns.push(instances[index].run(takeTurn, PATIENT));
    await until(async () => (await locks.inspect('test')).waiting === turns.length);
  }
  await gate.finish();

  const moments = (await Promise.all(turns)).flat();
  expect(moments).toHaveLength(20);
  expect(moments).toEqual([...moments].sort((x, y) => x - y));
});

scenario('four processes of 500 increments reach 2,000 only under the lock', ['single'], async (world) => {
  const server = await world.shared();
  const instances = await several(4, () => world.instance(server));
  const increment = async ({ locks, load }, url, counter, locked) => {
    const redis = new (load('ioredis').Redis)(url);
    const step = async () => redis.set(counter, Number(await redis.get(counter)) + 1);
    await redis.blpop(`${counter}:go`, 0);
    for (let count = 0; count < 500; count++) {
      await (locked ? locks.withLock(counter, step, { wait: 40_000 }) : step());
    }
    redis.disconnect();
  };
  const total = async (counter: string, locked: boolean) => {
    const runs = instances.map((instance) => instance.run(increment, server.url, counter, locked));
    await until(async () => (await server.info()).blocked_clients === '4');
    await server.client.rpush(`${counter}:go`, 1, 2, 3, 4);
    await Promise.all(runs);
    return Number(await server.client.get(counter));
  };

  expect(await total('guarded', true)).toBe(2000);
  expect(await total('unguarded', false)).toBeLessThan(2000);
});

scenario('the lock of a killed holder passes on within one lease', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const [a, b] = await Promise.all([world.instance(topology), world.service(topology)]);
  const token = await a.run(keep, world.key);
  const next = hold(b, world.key).then((holder) => ({ holder, enteredAt: now() }));
  await world.queued(b);

  const killedAt = now();
  await a.kill();

  const { holder, enteredAt } = await next;
  expect(enteredAt).toBeGreaterThan(killedAt);
  expect(enteredAt - killedAt).toBeLessThan(TTL + SLACK);
  expect(holder.lock.token).toBeGreaterThan(token);
});

scenario('sixty dead waiters delay the living by one lease at most', ['single', 'cluster'], async (world) => {
  const topology = await world.shared();
  const locks = await world.service(topology);
  const doomed = await several(3, () => world.instance(topology));
  const holder = await hold(locks, world.key);
  for (let round = 0; round < 20; round++) {
    for (const instance of doomed) {
      await instance.run(({ locks }, key) => void locks.acquire(key, { wait: Infinity }), world.key);
    }
  }
  await world.queued(locks, 60);
  const living = attempt(locks, world.key, { wait: PATIENT });
  await world.queued(locks, 61);

  await Promise.all(doomed.map((instance) => instance.kill()));
  const killedAt = now();
  // The lock comes free while the dead still pass for alive.
  await sleep(0.7 * TTL);
  await holder.finish();

  expect(await living).toBe('ran');
  expect(now() - killedAt).toBeLessThan(TTL + SLACK);
  expect(await world.stored(topology)).toBe(false);
});

scenario('a frozen holder learns of its loss when it wakes', ['single'], async (world) => {
  const server = await world.shared();
  const [a, b] = await Promise.all([world.instance(server), world.service(server)]);
  const work = ({ locks, emit, sleep }, key) => locks.withLock(key, () => (emit('entered'), sleep(1000)));
  const call = a.run(work, world.key).catch((error) => error.code);
  await a.event('entered');

  a.pause();
  const holder = await hold(b, world.key);
  a.resume();

  expect(await call).toBe('LOCK_LOST');
  expect((await b.inspect(world.key)).holders).toMatchObject([{ id: holder.lock.id }]);
  expect(await holder.finish()).toBe('done');
});

scenario('a clock that is an hour off, and jumps, changes nothing', ['single', 'quorum'], async (world) => {
  const topology = await world.shared();
  const [a, b] = await Promise.all([
    world.instance(topology, {}, { clockOffset: HOUR }),
    world.service(topology),
  ]);
  const token = await a.run(keep, world.key);

  for (const offset of [-HOUR, 2 * HOUR, -2 * HOUR]) {
    await a.run(({ clock }, offset) => (clock.offset = offset), offset);
    await sleep(TTL / 2);
    expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  }
  expect(a.events).toEqual([]);

  await a.kill();
  expect((await hold(b, world.key, { wait: TTL + SLACK })).lock.token).toBeGreaterThan(token);
});

scenario(
  'a leader hands over at once when it stops, and within a lease when it dies',
  ['single', 'cluster'],
  async (world) => {
    const topology = await world.shared();
    const ttl = 2 * TTL;
    const instances = await several(3, () => world.instance(topology, { ttl }));
    const campaign = ({ locks, emit }, key) =>
      void locks.lead(key, async ({ signal }) => {
        signal.addEventListener('abort', () => emit('deposed'));
        emit('leading');
      });
    const leaders = () => instances.filter(({ events }) => events.length > 0);
    const nextLeader = (...former) => until(() => leaders().find((each) => !former.includes(each)));
    for (const instance of instances) await instance.run(campaign, world.key);

    const first = await nextLeader();
    await sleep(ttl / 2);
    expect(leaders()).toEqual([first]);

    await first.run(({ locks }) => locks.close());
    const second = await nextLeader(first);
    const gap = (await second.event('leading')).at - (await first.event('deposed')).at;
    expect(gap).toBeGreaterThan(0);
    expect(gap).toBeLessThan(ttl / 2);

    const killedAt = now();
    await second.kill();
    const { at } = await (await nextLeader(first, second)).event('leading');
    expect(at).toBeGreaterThan(killedAt);
    expect(at - killedAt).toBeLessThan(ttl + SLACK);
  },
);

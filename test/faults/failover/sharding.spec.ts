import { ALONE, attempt, contend, follow, hold, outcome, PATIENT } from '../harness';
import { scenario, SLACK, sleep, timed, TTL, UNDISTURBED, until } from '../harness';

const primaries = (cluster) => cluster.servers.slice(0, 3);

/** Keys without hash tags whose locks live on `server`. */
async function keysOn(cluster, server, count: number, stem = 'order') {
  const keys: string[] = [];
  for (let index = 0; keys.length < count; index++) {
    if ((await cluster.primaryOf(`lock:${stem}:${index}`)) === server) keys.push(`${stem}:${index}`);
  }
  return keys;
}

scenario('locks taken in one tick spread over the shards', ['cluster'], async (world) => {
  const cluster = await world.shared();
  const locks = await world.service(cluster);
  const all = Array.from({ length: 30 }, (_, index) => `spread:${index}`);
  // The shards begin to grant at different times, while other tests block this process with starting their servers.
  await Promise.all(all.map((key) => locks.withLock(key, () => {}, { wait: PATIENT })));

  const holders = await Promise.all(all.map((key) => hold(locks, key)));

  const stored = await Promise.all(primaries(cluster).map(({ client }) => client.keys('lock:spread:*')));
  expect(stored.flat()).toHaveLength(30);
  for (const keys of stored) expect(keys).not.toEqual([]);
  for (const holder of holders) expect(await holder.finish()).toBe('done');
});

scenario('contenders take turns while their slot moves from shard to shard', ['cluster'], async (world) => {
  const cluster = await world.start({ nodeTimeout: 60_000 });
  const { a, b } = await world.pair(cluster);
  const contention = contend(world, [a, b, a, b]);

  for (let move = 0; move < 3; move++) {
    const [home] = await world.homes(cluster);
    const target = primaries(cluster)[(primaries(cluster).indexOf(home) + 1) % 3];
    await cluster.moveSlot(world.redisKey, target, contention.progress);
    await contention.progress();
  }

  expect(await contention.stop()).toEqual(UNDISTURBED);
});

scenario('contenders take turns while their slot moves to a new shard', ['cluster'], async (world) => {
  const cluster = await world.start({ replicas: 0, nodeTimeout: 60_000 });
  const [a, b] = await Promise.all([world.service(cluster), world.service(cluster)]);
  const [shard] = await Promise.all([cluster.addShard(), world.granting(a), world.granting(b)]);
  // A shard begins with a quiet period in which no renewal counts, so the lease must outlast that.
  const holder = await hold(a, `${world.key}:held`, { ttl: 10_000 });
  const contention = contend(world, [a, b]);

  await cluster.moveSlot(world.redisKey, shard, contention.progress);
  await until(async () => (await shard.client.keys('lock:~locked:record:*')).length > 0, 'its quiet period');
  await contention.progress();

  expect(await contention.stop()).toEqual(UNDISTURBED);
  expect(await holder.finish()).toBe('done');
});

scenario('holders keep their locks while their slot is half moved', ['cluster'], async (world) => {
  const cluster = await world.start({ nodeTimeout: 60_000 });
  const { a, b } = await world.pair(cluster);
  const [home] = await world.homes(cluster);
  const holders = await Promise.all([hold(a, world.key), hold(a, `${world.key}:same-slot`)]);
  const next = follow(b, holders[0]);

  const target = primaries(cluster).find((each) => each !== home);
  await cluster.moveSlot(world.redisKey, target, async () => {
    const tries = [attempt(b, world.key), attempt(b, `${world.key}:new`)];
    expect(await Promise.all(tries)).toEqual(['LOCK_BUSY', 'ran']);
    await sleep(TTL);
  });

  for (const holder of holders) expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

scenario(
  'contenders take turns through the death of their primary',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await world.start();
    const { a, b } = await world.pair(topology);
    const contention = contend(world, [a, b, a, b]);
    await contention.progress();

    await (await world.homes(topology))[0].kill();
    await contention.progress();

    const seen = await contention.stop();
    // Whoever held the lock at that moment may lose it, but no waiter is turned away.
    expect({ ...seen, errors: seen.errors.filter((code) => code !== 'LOCK_LOST') }).toEqual(UNDISTURBED);
  },
);

for (const [state, fault] of [
  ['dead', 'kill'],
  ['silent', 'pause'],
]) {
  scenario(`a ${state} shard does not hold up the others`, ['cluster'], async (world) => {
    const cluster = await world.start({ replicas: 0 });
    const { a } = await world.pair(cluster);
    const [broken, healthy] = primaries(cluster);
    const [doomed, stuck] = await keysOn(cluster, broken, 2);
    const [kept, free] = await keysOn(cluster, healthy, 2);
    const holders = await Promise.all([hold(a, doomed), hold(a, kept)]);

    await broken[fault]();

    let stuckOutcome;
    void attempt(a, stuck, { wait: 2 * TTL }).then((value) => (stuckOutcome = value));
    const times: number[] = [];
    while (!stuckOutcome) {
      void attempt(a, stuck);
      const { value, ms } = await timed(() => attempt(a, free));
      expect(value).toBe('ran');
      times.push(ms);
      await sleep(100);
    }
    expect(stuckOutcome).toBe('LOCK_UNAVAILABLE');
    // Waiting for the broken shard would cost each call a timeout.
    expect(times.sort((x, y) => x - y)[times.length >> 1]).toBeLessThan(SLACK / 4);
    expect(await Promise.all(holders.map((holder) => holder.finish()))).toEqual(['LOCK_LOST', 'done']);
  });
}

scenario('opposite transfers between two nodes all finish', ['cluster', 'quorum'], async (world) => {
  const topology = await world.shared();
  const keyOn = async (server) => (await keysOn(topology, server, 1, 'account'))[0];
  const [one, two] =
    world.kind === 'cluster' ? await Promise.all(primaries(topology).map(keyOn)) : ['account:1', 'account:2'];
  const instances = await Promise.all([world.instance(topology), world.instance(topology)]);

  const transfer = async ({ locks, now, sleep }, keys, wait, start) => {
    const spans = [];
    await sleep(start - now());
    while (spans.length < 40) {
      const work = async () => spans.push([now(), await sleep(2).then(now)]);
      await locks.withLock(keys, work, { wait });
    }
    return spans;
  };
  const start = await instances[0].run(({ now }) => now() + 100);
  const spans = await Promise.all([
    instances[0].run(transfer, [one, two], 10_000, start),
    instances[1].run(transfer, [two, one], 10_000, start),
  ]);

  const moments = spans
    .flat()
    .sort(([x], [y]) => x - y)
    .flat();
  expect(moments).toHaveLength(160);
  expect(moments).toEqual([...moments].sort((x, y) => x - y));
});

scenario('a call that fails on one of its keys holds none', ['cluster'], async (world) => {
  const cluster = await world.shared();
  const { a, b, routeA } = await world.pair(cluster, { ttl: 60_000 });
  const [[first], [last]] = [
    await keysOn(cluster, primaries(cluster)[0], 1, 'a'),
    await keysOn(cluster, primaries(cluster)[1], 1, 'z'),
  ];

  const holder = await hold(b, last);
  expect(await attempt(a, [first, last], { wait: 200 })).toBe('LOCK_BUSY');
  expect(await attempt(b, first)).toBe('ran');
  await holder.finish();

  routeA.to(primaries(cluster)[1]).blackhole();
  expect(await attempt(a, [first, last], { wait: 200 })).toBe('LOCK_UNAVAILABLE');
  expect(await attempt(b, first)).toBe('ran');
});

scenario('losing the node of one key fires the signal of the whole call', ['cluster'], async (world) => {
  const cluster = await world.shared();
  const { a, b, routeA } = await world.pair(cluster);
  const [near, far] = primaries(cluster);
  const keys = [...(await keysOn(cluster, near, 1, 'both')), ...(await keysOn(cluster, far, 1, 'both'))];
  const holder = await hold(a, keys);

  routeA.to(far).blackhole();

  expect(await outcome(b.withLock(keys[1], async () => holder.inside(), { wait: PATIENT }))).toBe(false);
  expect(await holder.finish()).toBe('LOCK_LOST');
  await until(async () => (await attempt(b, keys)) === 'ran');
});

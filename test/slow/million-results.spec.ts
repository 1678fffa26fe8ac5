import { until, World } from '../faults/harness';

const EACH = 500_000;

/**
 * Runs in an instance. One result in a hundred comes from a whole call. The others are given straight to the store,
 * as a call gives them, since the rest of a call takes ten times as long and concerns only its lock.
 */
async function fill({ locks }, name: string, count: number) {
  const { manager } = locks;
  const [keep, result] = [1000, { id: 'run', fingerprint: '-', body: 'AAAA' }];
  let next = 0;
  const caller = async () => {
    while (next < count) {
      const key = `${name}:${next++}`;
      if (next % 100 === 0) await locks.idempotent(key, () => 'paid', { keep, ttl: '30s' });
      else await manager.ask(key, () => manager.results().save(key, result, keep), { wait: 30_000 });
    }
  };
  await Promise.all(Array.from({ length: 256 }, caller));
}

it.concurrent.each(['noeviction', 'volatile-lru'])(
  'a million results leave the keyspace where it began, under %s',
  async (policy) => {
    const world = new World('single');
    try {
      const redis = await world.start({ config: { 'maxmemory-policy': policy } });
      const both = await Promise.all([world.instance(redis), world.instance(redis)]);
      const keys = async () => (await redis.client.keys('*')).sort();
      const before = await keys();
      await Promise.all(both.map((instance, index) => instance.run(fill, `pay${index}`, EACH)));
      expect((await redis.info('commandstats')).cmdstat_set).toMatch(/^calls=1\d{6},/);
      await until(async () => (await redis.client.dbsize()) === before.length, 'every result to go', 300_000);
      expect(await keys()).toEqual(before);
    } finally {
      await world.end();
    }
  },
  900_000,
);

/** Results that ended a moment ago, and are in no index, as a killed instance leaves its last ones. */
const LEAVE_RESULTS = `for number = ARGV[1], ARGV[1] + 9999 do
  redis.call('SET', 'lock:~locked:result:' .. number, ARGV[2] .. ' run - AAAA')
end`;

/** Runs in an instance. Takes locks that do not wait, until `stop` is set, and gives how the calls ended. */
async function keepLocking(context) {
  const endings = new Set();
  while (!context.stop) {
    endings.add(await context.locks.withLock('busy', () => 'ran', { wait: 0 }).catch((error) => error.code));
    await context.sleep(10);
  }
  return [...endings];
}

it('clearing a million results after an instance was killed costs another instance no call', async () => {
  const world = new World('single');
  try {
    const redis = await world.start({ config: { 'maxmemory-policy': 'volatile-lru' } });
    const [healthy, doomed] = await Promise.all([world.instance(redis), world.instance(redis)]);
    for (let from = 0; from < 2 * EACH; from += 10_000)
      await redis.client.eval(LEAVE_RESULTS, 0, from, Date.now());
    await healthy.run(({ locks }) => locks.withLock('first', () => {}, { wait: '30s' }));

    const endings = healthy.run(keepLocking);
    await doomed.kill();
    await until(async () => (await redis.client.dbsize()) < 10, 'every result to go', 600_000);
    await healthy.run((context) => void (context.stop = true));

    expect(await endings).toEqual(['ran']);
  } finally {
    await world.end();
  }
}, 900_000);

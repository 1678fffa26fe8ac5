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

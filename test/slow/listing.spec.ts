import { World } from '../faults/harness';

const COUNT = 1_000_000;

/** Runs in an instance: lists every result, and gives their number and how far its heap grew meanwhile. */
async function listAll({ locks, load }) {
  load('node:v8').setFlagsFromString('--expose-gc');
  const collect = load('node:vm').runInNewContext('gc');
  const heap = () => {
    collect();
    return process.memoryUsage().heapUsed;
  };
  const before = heap();
  let [count, growth] = [0, 0];
  for await (const { size } of locks.listResults()) {
    if (size > 0) count++;
    if (count % 100_000 === 0) growth = Math.max(growth, heap() - before);
  }
  return { count, growth };
}

it('a million results are listed in bounded memory, and in steps that let other clients in', async () => {
  const world = new World('single');
  try {
    const redis = await world.start();
    const { client } = redis;
    const instance = await world.instance(redis);
    await instance.run(({ locks }) => locks.idempotent('pay:0', () => 'paid'));
    const [name] = await client.keys('*result:pay:0');
    const record = await client.get(name);
    for (let from = 0; from < COUNT; from += 10_000)
      await client.mset(
        Array.from({ length: 10_000 }, (_, n) => [name.slice(0, -1) + (from + n), record]).flat(),
      );
    await client.config('RESETSTAT');

    const { count, growth } = await instance.run(listAll);

    expect(count).toBe(COUNT);
    expect(growth).toBeLessThan(20 * 2 ** 20);
    const stats = await redis.info('commandstats');
    expect(stats).not.toHaveProperty('cmdstat_keys');
    expect(Number(/calls=(\d+)/.exec(stats.cmdstat_scan)[1])).toBeGreaterThan(COUNT / 2000);
  } finally {
    await world.end();
  }
}, 600_000);

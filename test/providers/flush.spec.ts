import { ALONE, attempt, contend, follow, hold, scenario, World } from '../faults/harness';
import { RENTED, SHARDED } from './kinds';

scenario(
  'when a cache on the same Redis is flushed, a holder is told before the next enters',
  [...RENTED, 'redis 6.0', 'redis 8'],
  async (world) => {
    const provider = await world.start();
    const { a, b, routeA } = await world.pair(provider, { ttl: 10_000 });
    const holder = await hold(a, world.key);

    routeA.hold();
    await provider.client.flushall();
    expect(await attempt(b, world.key)).not.toBe('ran');
    const next = follow(b, holder);
    routeA.heal();

    expect(await next).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

const RECORD = 'lock:~locked:record:{lock:~locked:server:0}';

/** A flush reaches each shard in its own time, and this key's shard is not the record's. */
function keyApart(provider): string {
  for (let number = 0; ; number++) {
    const key = `apart:${number}`;
    if (provider.primaryOf(`lock:${key}`) !== provider.primaryOf(RECORD)) return key;
  }
}

for (const [way, kinds, client, profile] of [
  ['a URL', SHARDED, 'lockOptions'],
  ['a Cluster', ['elasticache'], 'clusterOptions'],
  ['a Cluster that may not run INFO', ['elasticache'], 'clusterOptions', { refusesInfo: true }],
] as const) {
  const start = async (world: World) => {
    const provider = await world.start(profile);
    const service = () => world.service({ lockOptions: provider[client] }, { ttl: 20_000 });
    const [a, b] = await Promise.all([service(), service()]);
    const key = keyApart(provider);
    const flush = (name: string) => provider.primaryOf(name).client.flushall();
    return { provider, a, b, key, flush, holder: await hold(a, key) };
  };

  scenario(
    `a flush that has reached only the lock's shard lets nobody in beside the holder, through ${way}`,
    [...kinds],
    async (world) => {
      const { b, key, flush, holder } = await start(world);

      await flush(`lock:${key}`);

      expect(await follow(b, holder)).toBe(ALONE);
      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );

  scenario(
    `a flush that reaches the lock's shard last lets nobody in beside the holder, through ${way}`,
    [...kinds],
    async (world) => {
      const { a, b, key, flush, holder } = await start(world);
      await flush(RECORD);
      await Promise.all([world.granting(a), world.granting(b)]);

      await flush(`lock:${key}`);

      expect(await follow(b, holder)).toBe(ALONE);
      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

scenario('instances that come to the same new slots at once see no loss of data', SHARDED, async (world) => {
  const provider = await world.start();
  const { a, b } = await world.pair(provider, { ttl: 20_000 });
  const epoch = await provider.client.hget(RECORD, 'id');

  const calls = Array.from({ length: 100 }, (_, number) =>
    attempt(number % 2 ? a : b, `new:${number >> 1}`, { wait: 20_000 }),
  );

  expect(new Set(await Promise.all(calls))).toEqual(new Set(['ran']));
  expect(await provider.client.hget(RECORD, 'id')).toBe(epoch);
});

scenario('SCRIPT FLUSH costs no holder its lock, and no caller its turn', RENTED, async (world) => {
  const provider = await world.start();
  const { a, b } = await world.pair(provider, { ttl: 10_000 });
  const holder = await hold(a, `${world.key}:held`);
  const contention = contend(world, [a, b]);
  await contention.progress();

  await provider.client.script('FLUSH');

  await contention.progress();
  expect(await contention.stop()).toEqual({ overlaps: 0, staleTokens: 0, errors: [] });
  expect(await holder.finish()).toBe('done');
});

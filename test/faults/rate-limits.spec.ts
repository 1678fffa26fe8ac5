// Rate limits when answers are lost, requests come late, and Redis is full.
import { behindProxy, now, outcome, scenario, sleep, until } from './harness';

const hourly = { limit: 5000, per: '1h' };

scenario(
  'a count whose answer was lost is taken back, however many have followed it',
  ['single'],
  async (world) => {
    const { a, b, proxy } = await behindProxy(world);
    const remaining = async () => (await b.rateLimit(world.key, { ...hourly, cost: 0 })).remaining;
    // In parts, since making 1,500 calls at once can block a busy test process for longer than they wait.
    async function crowd() {
      for (let part = 0; part < 15; part++)
        await Promise.all(Array.from({ length: 100 }, () => b.rateLimit(world.key, hourly)));
    }
    await a.rateLimit(world.key, hourly);
    await crowd();
    void proxy.when('requests', 'count 3600000', () => proxy.hold('replies'));
    const refused = outcome(a.rateLimit(world.key, hourly));
    await until(async () => (await remaining()) === 3498, 'the count to arrive');
    proxy.refuse();
    expect(await refused).toBe('LOCK_UNAVAILABLE');
    await crowd();
    proxy.heal();
    await until(async () => (await remaining()) === 1999, 'the count to be taken back');
  },
);

scenario(
  'a paced call whose count was answered late still keeps the next a whole window away',
  ['single'],
  async (world) => {
    const { a, b, proxy } = await behindProxy(world);
    const options = { limits: { requests: { limit: 1, per: 2000 } }, ttl: '30s' };
    const held = proxy.when('requests', 'count 2050', () => proxy.hold('replies'));
    const first = a.pace(world.key, now, options);
    await held;
    await sleep(250);
    proxy.heal();
    const startedAt = await first;
    expect((await b.pace(world.key, now, options)) - startedAt).toBeGreaterThan(2000);
  },
);

scenario('a window expires in Redis, unless that would let it be evicted', ['single'], async (world) => {
  const server = await world.start();
  const timesToLive = async (locks) => {
    for (const cost of [1, 2, 40]) await locks.rateLimit(`api:${cost}`, { ...hourly, cost });
    return Promise.all<number>((await server.client.keys('*rate:*')).map((name) => server.client.pttl(name)));
  };
  expect(Math.min(...(await timesToLive(await world.service(server))))).toBeGreaterThan(3_500_000);
  await server.client.config('SET', 'maxmemory-policy', 'volatile-lru');
  expect(await timesToLive(await world.service(server))).toEqual([-1, -1, -1]);
});

scenario(
  'a full Redis counts no call, and still refuses those over their limit',
  ['single'],
  async (world) => {
    const server = await world.start();
    const locks = await world.service(server);
    const call = (key: string) => outcome(locks.rateLimit(key, { limit: 1, per: '1h' }));
    await call('used');
    await server.client.config('SET', 'maxmemory', 1);
    expect(await call('used')).toMatchObject({ allowed: false });
    expect(await call('new')).toBe('LOCK_UNAVAILABLE');
    // The first of these removes entries, after which Redis would let the script write anything.
    expect((await Promise.all([call('used'), call('other')]))[1]).toBe('LOCK_UNAVAILABLE');
    expect(await server.client.keys('*rate:*')).toHaveLength(1);
  },
);

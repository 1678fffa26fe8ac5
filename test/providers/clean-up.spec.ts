// Under a volatile-* policy our keys carry no expiry, lest they be evicted, so the library has to remove them.
import { scenario, sleep, until, World } from '../faults/harness';
import { startRoute } from '../support/servers';

const INDEX = 'lock:~locked:index';

const volatile = (maxmemory: string) => ({ config: { maxmemory, 'maxmemory-policy': 'volatile-lru' } });

async function total(topology, count: (server) => Promise<number>) {
  return (await Promise.all<number>(topology.servers.map(count))).reduce((sum, each) => sum + each);
}

const scans = (topology) =>
  total(topology, async (server) =>
    Number(/calls=(\d+)/.exec((await server.info('commandstats')).cmdstat_scan)?.[1] ?? 0),
  );

const named = (topology, text: string) =>
  total(topology, async ({ client }) => (await client.keys(`*${text}*`)).length);

async function crowded(world: World) {
  const server = await world.start(volatile('256mb'));
  await server.client.eval("for index = 1, 500000 do redis.call('SET', 'cache:' .. index, '') end", 0);
  return server;
}

scenario(
  'ended windows, run-once marks and fixed leases go without a SCAN, after their instance has closed',
  ['single', 'cluster', 'sharded enterprise', 'elasticache', 'azure'],
  async (world) => {
    const topology = await world.start({ replicas: 0, ...volatile('64mb') });
    const [leaving] = await Promise.all([world.service(topology), world.service(topology)]);
    await world.granting(leaving);
    await Promise.all(
      [1, 2, 3, 4].flatMap((index) => [
        leaving.rateLimit(`passing:rate:${index}`, { limit: 1, per: '3s' }),
        leaving.runOnce(`passing:job:${index}`, () => {}, { per: '3s' }),
        leaving.acquire(`passing:lease:${index}`, { renew: false, ttl: '3s' }),
      ]),
    );
    await leaving.close();
    expect(await named(topology, 'passing:')).toBeGreaterThan(0);

    await until(async () => (await named(topology, 'passing:')) === 0, 'the keys to go', 15_000);
    expect(await scans(topology)).toBe(0);
  },
);

scenario(
  'a key whose name is on its way to the index when its instance closes goes too',
  ['single'],
  async (world) => {
    const server = await world.start(volatile('64mb'));
    const route: any = world.own(await startRoute(server));
    const [leaving] = await Promise.all([world.service(route), world.service(server)]);
    const firstTry = route.when('requests', '\nnote ', (link) => link.cut());
    await leaving.rateLimit('passing', { limit: 1, per: '1s' });
    await firstTry;
    // Closing waits only briefly, so it begins once the instance has connected again and the second try is on its way.
    await route.when('requests', '\nnote ');
    await leaving.close();

    await until(async () => (await named(server, 'passing')) === 0, 'the key to go', 25_000);
    expect(await scans(server)).toBe(0);
  },
);

scenario('a key whose name never reaches the index is found by a scan', ['single'], async (world) => {
  const server = await world.start(volatile('64mb'));
  const [leaving] = await Promise.all([world.service(server), world.service(server)]);
  // While the index is of the wrong type it takes no name, but the instance could still leave the roster.
  await server.client.set(INDEX, '');
  await leaving.rateLimit('passing', { limit: 1, per: '1s' });
  await leaving.close();
  await server.client.del(INDEX);

  await until(async () => (await named(server, 'passing')) === 0, 'the key to go', 60_000);
});

scenario('starting costs no SCAN', ['single'], async (world) => {
  const server = await world.start(volatile('64mb'));

  for (let round = 0; round < 3; round++) {
    const locks = await world.service(server);
    // Each lives through a heartbeat after its first.
    await locks.withLock(world.key, () => sleep(1500));
    await locks.close();
  }

  expect(await scans(server)).toBe(0);
});

scenario(
  'what a killed process left among 500,000 keys goes, though no process lives long',
  ['single'],
  async (world) => {
    const server = await crowded(world);
    const killed = await world.instance(server);
    const keys = Array.from({ length: 20 }, (_, index) => `left:${index}`);
    await killed.run(async ({ locks }, keys) => void (await locks.acquire(keys)), keys);
    await killed.kill();
    const left = () => server.client.exists(keys.map((key) => `lock:${key}`));
    expect(await left()).toBe(keys.length);

    // At this distance one SCAN of every key takes longer than a process lives.
    const route: any = world.own(await startRoute(server));
    route.delay(5);
    const oneShortLife = async () => {
      const locks = await world.service(route);
      await locks.withLock(world.key, () => sleep(1500));
      await locks.close();
      return (await left()) === 0;
    };
    await until(oneShortLife, 'the leftovers to go', 75_000);

    expect(await server.client.exists('cache:1', 'cache:500000')).toBe(2);
  },
);

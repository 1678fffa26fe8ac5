// One address, behind which the server changes.
import { Redis } from 'ioredis';
import { ALONE, attempt, contend, follow, hold, PATIENT, scenario, until, World } from '../faults/harness';
import { startHaproxy } from '../support/servers/haproxy';
import { host } from '../support/network/ports';
import { startProxy } from '../support/network/proxy';
import { follow as replicate, startRedis, startRoute } from '../support/servers';
import { newsSpread } from './losses';

/** Short enough to end on the new primary long before the Sentinels demote the old one. */
const ttl = 3000;

/** Takes and releases a key until the lock is on `server`. */
function lockingOn(world: World, locks, server) {
  const key = `${world.key}:probe`;
  const isThere = async () => (await server.client.exists(`lock:${key}`)) === 1;
  return until(() => locks.withLock(key, isThere, { wait: PATIENT }), 'a lock on that server', PATIENT);
}

/** Resolves once a new connection to the address has led to `server`. */
async function leadsTo(target, server) {
  const connections = async () => /name=sign/.test(await server.client.client('LIST'));
  await until(async () => {
    const client = new Redis(target.lockOptions.redis, { connectionName: 'sign', retryStrategy: null });
    client.on('error', () => {});
    return client
      .ping()
      .then(connections)
      .finally(() => client.disconnect());
  }, 'the address to lead to the new primary');
}

/** A holder stays on the old primary's connection through a planned failover, and a newcomer asks on the new one. */
async function failOverBehindHaproxy(world: World, asks: string, lease: number) {
  const proxy = world.own(await startHaproxy({ asks, downAfter: 60_000 }));
  const holder = await hold(await world.service(proxy, { ttl: lease }), world.key);
  await newsSpread();

  const promoted = await proxy.failover();
  await leadsTo(proxy, promoted);
  const newcomer = await world.service(proxy, { ttl });
  const next = follow(newcomer, holder);
  await lockingOn(world, newcomer, promoted);
  return { holder, newcomer, next };
}

for (const asks of ['sentinels', 'servers']) {
  scenario(
    `a holder behind an HAProxy that asks the ${asks} keeps others out through a planned failover`,
    ['single'],
    async (world) => {
      const { holder, newcomer, next } = await failOverBehindHaproxy(world, asks, 2 * ttl);

      expect(await attempt(newcomer, world.key, { wait: 1000 })).not.toBe('ran');
      await holder.finish();
      expect(await next).toBe(ALONE);
    },
  );
}

scenario(
  'behind HAProxy, a lease too short to outlast a failover lets no second holder in',
  ['single'],
  async (world) => {
    const { holder, newcomer, next } = await failOverBehindHaproxy(world, 'sentinels', ttl);

    // The holder either moves to the new primary or is told. Its work goes on until a lease there would have ended.
    await attempt(newcomer, world.key, { wait: 2 * ttl });
    await holder.finish();
    expect(await next).toBe(ALONE);
  },
);

scenario('behind HAProxy, a planned failover costs no lock and no turn', ['single'], async (world) => {
  const proxy = world.own(await startHaproxy({ downAfter: 60_000 }));
  const [a, b] = await Promise.all([1, 2].map(() => world.service(proxy, { ttl: 10_000 })));
  const holder = await hold(a, `${world.key}:held`);
  const contention = contend(world, [a, b]);
  await contention.progress();
  const old = await proxy.currentPrimary();

  const promoted = await proxy.failover();
  for (const locks of [a, b]) await lockingOn(world, locks, promoted);
  await contention.progress();

  // The instances moved by themselves, and not because the Sentinels closed their connections.
  expect((await old.info()).role).toBe('master');
  expect(await contention.stop()).toEqual({ overlaps: 0, staleTokens: 0, errors: [] });
  expect(await holder.finish()).toBe('done');
  await until(async () => (await old.client.pubsub('CHANNELS', 'lock:*')).length === 0, 'no subscriber');
  expect((await old.info()).role).toBe('master');
});

/** A primary with a replica, behind an address that can move for new connections only. */
async function replicatedBehindAddress(world: World) {
  const group = await world.start();
  const address = world.own(await startProxy(group.primary));
  return { ...group, address, target: { lockOptions: { redis: address.url } } };
}

scenario(
  'a holder on a former primary that can make no new connection is told before the next enters',
  ['replicated'],
  async (world) => {
    const { replica, address, target } = await replicatedBehindAddress(world);
    const holder = await hold(await world.service(target, { ttl }), world.key);
    await newsSpread();

    address.target = world.own(await startProxy(replica)).port;
    const known = new Set(address.links);
    address.tap(({ link }) => !known.has(link));
    await replica.client.replicaof('NO', 'ONE');

    expect(await follow(await world.service(replica, { ttl }), holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

scenario(
  'an instance that starts between the promotion and the move of the address follows it too',
  ['replicated'],
  async (world) => {
    const { primary, replica, address, target } = await replicatedBehindAddress(world);
    await replica.client.replicaof('NO', 'ONE');
    await until(async () => (await primary.info()).connected_slaves === '0', 'the replica to leave');
    const locks = await world.service(target);
    await lockingOn(world, locks, primary);

    address.target = replica.port;

    await lockingOn(world, locks, replica);
  },
);

scenario(
  'instances on a former primary that has restarted empty follow the address',
  ['replicated'],
  async (world) => {
    const { primary, replica, address, target } = await replicatedBehindAddress(world);
    const survivor = await world.service(target);
    await primary.kill();
    await replica.client.replicaof('NO', 'ONE');
    await primary.start();
    await lockingOn(world, survivor, primary);
    const newcomer = await world.service(target);
    await lockingOn(world, newcomer, primary);

    address.target = replica.port;

    for (const locks of [newcomer, survivor]) await lockingOn(world, locks, replica);
  },
);

scenario(
  'a dead replica costs nothing at a server that takes no more clients',
  ['replicated'],
  async (world) => {
    const { primary, replica } = await world.start();
    const locks = await world.service(primary, { ttl: 4000 });
    const holder = await hold(locks, world.key);
    await newsSpread();

    await primary.client.config('SET', 'maxclients', 1);
    await replica.kill();
    await until(
      async () => +(await primary.info()).rejected_connections >= 25,
      'more than a lease of refusals',
    );

    expect(await attempt(locks, `${world.key}:other`, { wait: 5000 })).toBe('ran');
    expect(await holder.finish()).toBe('done');
  },
);

scenario('a dead replica costs callers at one address nothing', ['replicated'], async (world) => {
  const { replica, address, target } = await replicatedBehindAddress(world);
  const [a, b] = await Promise.all([world.service(target), world.service(target)]);
  const holder = await hold(a, `${world.key}:held`);
  const contention = contend(world, [a, b]);
  await newsSpread();
  const before = address.accepted;

  await replica.kill();
  await until(() => address.accepted >= before + 6, 'both instances to check the address three times');

  await contention.progress();
  expect(await contention.stop()).toEqual({ overlaps: 0, staleTokens: 0, errors: [] });
  expect(await holder.finish()).toBe('done');
});

for (const instances of ['the same instances', 'instances that were deployed meanwhile']) {
  scenario(
    `an address that moves to another Redis and back lets no second holder in, with ${instances}`,
    ['single'],
    async (world) => {
      const [first, second] = await Promise.all([world.start(), world.start()]);
      const earlier = await world.pair(first, { ttl: 10_000 });
      const { routeA, routeB } = earlier;
      let { a, b } = earlier;
      const moveTo = (server, route) => {
        route.to(first).target = server.port;
        route.heal();
        route.cut();
      };
      for (const route of [routeA, routeB]) moveTo(second, route);
      await Promise.all([world.granting(a), world.granting(b)]);
      if (instances.includes('deployed')) {
        await Promise.all([a.close(), b.close()]);
        [a, b] = await Promise.all([routeA, routeB].map((route) => world.service(route, { ttl: 10_000 })));
      }
      const holder = await hold(a, world.key);
      await newsSpread();

      // B is the first to be back.
      routeA.refuse();
      moveTo(first, routeB);
      const next = follow(b, holder);
      await until(() => b.inspect(world.key), 'B to reach the first server');
      moveTo(first, routeA);
      await world.granting(b);

      expect(await holder.finish()).toBe('done');
      expect(await next).toBe(ALONE);
    },
  );
}

scenario(
  'Sentinels that are pointed at another Redis and back let no second holder in',
  ['sentinel'],
  async (world) => {
    const group = await world.start({ downAfter: 60_000 });
    const [first] = await world.homes(group);
    const second: any = world.own(await startRedis());
    const tell = (...command) =>
      Promise.all(group.sentinels.map(({ client }) => client.call('SENTINEL', ...command)));
    const pointAt = async (port: number) => {
      await tell('REMOVE', 'locks');
      await tell('MONITOR', 'locks', host, port, 2);
    };
    const earlier = await world.service(group);
    await world.granting(earlier);
    await earlier.close();
    await pointAt(second.port);
    // These two have never been on the first server.
    const { a, b, routeA } = await world.pair(group, { ttl: 10_000 });
    const holder = await hold(a, world.key);
    await newsSpread();

    routeA.to(first).refuse();
    await pointAt(first.peerPort);

    expect(await follow(b, holder)).toBe(ALONE);
  },
);

scenario(
  'a server that is demoted and promoted again is not believed, even without INFO',
  ['replicated'],
  async (world) => {
    const config = { user: 'blind on >secret ~* &* +@all -info' };
    const { primary, replica } = await world.start({ config });
    const routes: any[] = await Promise.all([1, 2].map(async () => world.own(await startRoute(primary))));
    const [a, b] = await Promise.all(
      routes.map(({ proxies: [{ port }] }) =>
        world.service(
          { lockOptions: { redis: `redis://blind:secret@${host}:${port}` } },
          { ttl: 20_000, evictionPolicy: 'noeviction' },
        ),
      ),
    );
    await Promise.all([world.granting(a), world.granting(b)]);
    await newsSpread();
    await replica.client.replicaof('NO', 'ONE');
    const holder = await hold(a, world.key);

    routes[0].refuse();
    const refused = routes[1].when('replies', 'READONLY');
    await replicate(primary, replica);
    await refused;
    await primary.client.replicaof('NO', 'ONE');
    const next = follow(b, holder);
    await until(() => b.inspect(world.key), 'B to reach the server');
    routes[0].heal();
    await world.granting(b);

    expect(await holder.finish()).toBe('done');
    expect(await next).toBe(ALONE);
  },
);

// The steps of "Moving to a new Redis" in docs/deployment.md.
scenario('moving to a new Redis as the docs say costs no lock and no result', ['single'], async (world) => {
  const [old, fresh] = await Promise.all([1, 2].map(() => world.start({ password: 'secret' })));
  const address = world.own(await startProxy(old));
  const target = { lockOptions: { redis: `redis://:secret@${host}:${address.port}` } };
  const [a, b] = await Promise.all([1, 2].map(() => world.service(target, { ttl: 10_000 })));
  const holder = await hold(a, `${world.key}:held`);
  await a.idempotent(world.key, () => 'first');
  const contention = contend(world, [a, b]);
  await contention.progress();

  for (const { client } of [old, fresh]) await client.config('SET', 'masterauth', 'secret');
  await replicate(fresh, old);
  await newsSpread();
  await a.idempotent(`${world.key}:replicated`, () => 'first');
  await old.client.call('FAILOVER', 'TO', host, fresh.port);
  await until(async () => (await fresh.info()).role === 'master', 'the new server to take over');
  address.target = fresh.port;
  for (const locks of [a, b]) await lockingOn(world, locks, fresh);
  // That includes the connection on which A waits for replicas to have its results.
  await until(
    () => [...address.links].every(({ sockets }) => sockets.replies.remotePort !== old.port),
    'every connection to move',
  );
  await old.kill();

  await contention.progress();
  expect(await contention.stop()).toEqual({ overlaps: 0, staleTokens: 0, errors: [] });
  expect(await holder.finish()).toBe('done');
  for (const key of [world.key, `${world.key}:replicated`])
    expect(await b.idempotent(key, () => 'second')).toBe('first');
});

// A cache's clear() deletes keys one by one, so B can enter beside A. A's call must then fail.
import { LockService } from 'nestjs-locked';
import { attempt, hold, outcome, PATIENT, scenario, until, World } from '../faults/harness';
import { TOPOLOGIES, withoutFailover } from './losses';

/** A quorum grants a lock before its slowest member has it. */
const storedEverywhere = (world: World, topology) =>
  until(async () => !(await world.command(topology, 'EXISTS', world.redisKey)).includes(0), 'every member');

scenario(
  "no call succeeds after a cache's clear() has let another run beside it",
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);
    // No renewal comes due, which would tell a holder by itself.
    const { a, b } = await world.pair(topology, { ttl: '10m' });
    const keys = Array.from({ length: 20 }, (_, number) => `${world.key}:${number}`);
    const holders = await Promise.all(keys.map((key) => hold(a, key)));
    const homes = await world.homes(topology);
    const unlink = async (pattern: string) => {
      for (const { client } of homes)
        for await (const names of client.scanStream({ match: pattern }))
          for (const name of names) await client.unlink(name);
    };

    // The scan meets the locks first, and the record last.
    await unlink(`${world.redisKey}:*`);
    for (const key of keys) expect(await attempt(b, key, { wait: PATIENT })).toBe('ran');
    await unlink('*');
    await Promise.all([world.granting(a), world.granting(b)]);

    expect(await Promise.all(holders.map((holder) => holder.finish()))).toEqual(keys.map(() => 'LOCK_LOST'));
  },
);

/** What a clear() does first if its scan meets the record before the locks. Resolves when all have noticed. */
async function deleteRecords(world: World, topology, services: LockService[]) {
  for (const { client } of await world.homes(topology))
    await client.unlink(await client.keys('lock:~locked:*'));
  await Promise.all(services.map((locks) => world.granting(locks)));
}

const quietFlags = async (client) =>
  Promise.all((await client.keys('lock:~locked:*')).map((name) => client.hget(name, 'quiet')));

const SILENCES = {
  'loses its reply': (route, key) =>
    route.proxies.forEach((proxy) => proxy.when('requests', key, (link) => link.cutAtReply())),
  'cannot reach Redis': (route) => route.refuse(),
};

for (const [fate, disturb] of Object.entries(SILENCES)) {
  scenario(
    `a call fails if a clear() takes the record and then its key, and its release ${fate}`,
    TOPOLOGIES,
    async (world) => {
      const topology = await withoutFailover(world);
      const { a, b, routeA } = await world.pair(topology, { ttl: '10m' });
      const holder = await hold(a, world.key);
      await storedEverywhere(world, topology);
      await deleteRecords(world, topology, [a, b]);
      await world.command(topology, 'UNLINK', world.redisKey);
      expect(await attempt(b, world.key, { wait: PATIENT })).toBe('ran');

      disturb(routeA, world.key);

      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

scenario(
  'an idempotent call fails after a clear() if its last write loses its reply',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, b, routeA } = await world.pair(server, { ttl: '10m' });
    const work = async () => {
      await deleteRecords(world, server, [a, b]);
      await server.client.unlink(`lock:idempotent:${world.key}`);
      expect(await attempt(b, `idempotent:${world.key}`)).toBe('ran');
      void routeA.when('requests', '+release', (link) => link.cutAtReply());
      return 'paid';
    };

    expect(await outcome(a.idempotent(world.key, work))).toBe('LOCK_LOST');
  },
);

scenario(
  'a lock that is taken after a clear() succeeds although its release loses its reply',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, routeA } = await world.pair(server);
    await deleteRecords(world, server, [a]);
    const holder = await hold(a, world.key);

    void routeA.when('requests', world.key, (link) => link.cutAtReply());

    expect(await holder.finish()).toBe('done');
  },
);

for (const step of ['release', 'renewal']) {
  scenario(
    `a call fails at its ${step} if a majority of a quorum has had its key deleted`,
    ['quorum'],
    async (world) => {
      const quorum = await withoutFailover(world);
      const { a, b, routeA } = await world.pair(quorum, { ttl: '10m' });
      const holder = await hold(a, world.key);
      await storedEverywhere(world, quorum);
      for (const { client } of quorum.servers.slice(1)) await client.unlink(world.redisKey);
      expect(await attempt(b, world.key, { wait: PATIENT })).toBe('ran');
      for (const { client } of quorum.servers.slice(1))
        await until(async () => !(await client.exists(world.redisKey)), 'B to leave');

      // The member that still has the key is among the first majority to answer.
      routeA.to(quorum.servers[2]).delay(10);
      if (step === 'renewal') expect(await outcome(holder.lock.extend())).toBe('LOCK_LOST');

      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );

  scenario(
    `after a clear(), a call fails at its ${step} if only a silent member could make its majority`,
    ['quorum'],
    async (world) => {
      const quorum = await withoutFailover(world);
      const { a, b, routeA } = await world.pair(quorum, { ttl: '10m' });
      const holder = await hold(a, world.key);
      await storedEverywhere(world, quorum);
      await deleteRecords(world, quorum, [a, b]);
      // A member that noticed only after the key had gone would tell A by itself.
      for (const { client } of quorum.servers)
        await until(async () => (await quietFlags(client)).includes('0'), 'every member to grant');
      await holder.lock.extend();
      const cleared = quorum.servers.slice(1);
      for (const { client } of cleared) await client.unlink(world.redisKey);
      expect(await attempt(b, world.key, { wait: PATIENT })).toBe('ran');
      for (const { client } of cleared)
        await until(async () => !(await client.exists(world.redisKey)), 'B to leave');

      routeA.to(cleared[0]).hold();
      if (step === 'renewal') expect(await outcome(holder.lock.extend())).toMatch(/LOCK_(UNAVAILABLE|LOST)/);

      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

scenario('a holder whose key a clear() has spared keeps its lock', ['single', 'cluster'], async (world) => {
  const topology = await withoutFailover(world);
  const { a, b } = await world.pair(topology, { ttl: 10_000 });
  const holder = await hold(a, world.key);

  const [{ client }] = await world.homes(topology);
  for (const name of await client.keys('lock:~locked:*')) await client.unlink(name);
  await Promise.all([world.granting(a), world.granting(b)]);

  expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  expect(await holder.finish()).toBe('done');
});

/**
 * Ways in which A's release may fare. They come last because a release waits only 1.2 s, and starting the servers of
 * other tests blocks this process.
 */
const RELEASES = {
  'is answered': async (route, key) => {
    // Held until the release is on its way, so that no heartbeat tells A first.
    route.hold();
    await route.when('requests', key);
    route.heal();
  },
  'hangs, and is sent again on a new connection': (route, key) =>
    route.when('requests', key, (link) => link.hold()),
  'loses its reply, and is sent again': async (route, key) => {
    route.hold('replies');
    await route.when('requests', key);
    route.cut();
    route.heal();
  },
};

for (const [fate, disturb] of Object.entries(RELEASES)) {
  scenario(
    `a call fails if its release is the first to meet a clear(), and ${fate}`,
    ['single'],
    async (world) => {
      const server = await world.start();
      const { a, b, routeA } = await world.pair(server, { ttl: '10m' });
      const holder = await hold(a, world.key);
      await server.client.unlink(world.redisKey);
      expect(await attempt(b, world.key)).toBe('ran');
      const names = await server.client.keys('*');

      void disturb(routeA.to(server), world.key);
      await server.client.unlink(names);

      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

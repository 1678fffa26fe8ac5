import { Redis } from 'ioredis';
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { inspect, promisify } from 'node:util';
import { host, reservePort } from '../support/network/ports';
import { holdThroughLoss } from './data-loss';
import { ALONE, attempt, EVERYWHERE, follow, hold, scenario, sleep, timed, until } from './harness';

/** Queues two callers on one key, and gives the order in which they ran. */
const takeTurns = async ({ locks, sleep }, key) => {
  const steps = [];
  const work = async () => steps.push('in') && (await sleep(100)) === undefined && steps.push('out');
  await Promise.all([locks.withLock(key, work), locks.withLock(key, work)]);
  return steps;
};
const IN_TURN = ['in', 'out', 'in', 'out'];
const lines = (instance) => instance.output.split('\n').filter(Boolean);

/** Without INFO the server does not tell its eviction policy. */
const STATED_POLICY = { evictionPolicy: 'noeviction' };

const users: [string, string, RegExp[]][] = [
  ['only its own keys and channels', '~lock:* &lock:* +@all', []],
  ['no INFO', '~* &* +@all -@dangerous', []],
  ['no channels', '~* resetchannels +@all', [/may not subscribe/]],
];
for (const [rights, rules, warnings] of users) {
  scenario(
    `an ACL user with ${rights} locks, and is told what is weaker`,
    ['single', 'valkey'],
    async (world) => {
      const server = await world.start({ config: { user: `app on >secret ${rules}` } });
      const instance = await world.instance({
        lockOptions: { redis: `redis://app:secret@${host}:${server.port}`, ...STATED_POLICY },
      });

      expect(await instance.run(takeTurns, world.key)).toEqual(IN_TURN);
      await server.client.client('KILL', 'USER', 'app');
      expect(await instance.run(takeTurns, world.key)).toEqual(IN_TURN);

      const aboutRights = lines(instance).filter((line) => /Redis user|NOPERM/.test(line));
      expect(aboutRights).toEqual(warnings.map((warning) => expect.stringMatching(warning)));
    },
  );
}

scenario('instances without INFO that start together on a new Redis can lock', ['single'], async (world) => {
  const server = await world.start({ config: { user: 'default on nopass ~* &* +@all -info' } });

  const fleet = await Promise.all(
    [1, 2, 3].map(() => world.service(server, { ttl: 20_000, ...STATED_POLICY })),
  );

  for (const locks of fleet) expect(await attempt(locks, world.key)).toBe('ran');
});

scenario('a holder without INFO outlasts an empty restart', ['single'], async (world) => {
  const server = await world.start({ config: { user: 'default on nopass ~* &* +@all -info' } });
  const loss = { options: STATED_POLICY, lose: () => server.restart() };
  expect(await holdThroughLoss(world, server, loss)).toBe('done');
});

for (const [mistake, credentials] of [
  ['a wrong password', ':hunter2@'],
  ['a wrong user', 'nobody:hunter2@'],
  ['no password', ''],
]) {
  scenario(`${mistake} fails start-up quickly, and is named`, ['single'], async (world) => {
    const server = await world.start({ password: 'right' });
    const redis = `redis://${credentials}${host}:${server.port}`;

    const { value: error, ms } = await timed(() => world.service({ lockOptions: { redis } }).catch((e) => e));

    expect(error.message).toMatch(/password/i);
    expect(inspect(error, { depth: 9 })).not.toContain('hunter2');
    expect(ms).toBeLessThan(4000);
  });
}

scenario('locks work with a password on every server', ['sentinel', 'cluster', 'quorum'], async (world) => {
  const topology = await world.start({ password: 'p@ss word/1' });
  expect(await takeTurns({ locks: await world.service(topology), sleep }, world.key)).toEqual(IN_TURN);
});

scenario(
  'a wrong password for every server fails start-up',
  ['sentinel', 'cluster', 'quorum'],
  async (world) => {
    const { lockOptions } = await world.start({ password: 'right' });
    const mistyped = JSON.parse(JSON.stringify(lockOptions).replaceAll('right', 'hunter2'));

    const error = await world.service({ lockOptions: mistyped }).catch((thrown) => thrown);

    expect(error.message).toMatch(/password/);
    expect(inspect(error, { depth: 9 })).not.toContain('hunter2');
  },
);

scenario('an allkeys policy that is set later stops new grants, not holders', ['single'], async (world) => {
  const server = await world.start({ config: { maxmemory: '64mb' } });
  const locks = await world.service(server);
  const holder = await hold(locks, world.key);

  await server.client.config('SET', 'maxmemory-policy', 'allkeys-lru');
  await until(async () => (await attempt(locks, 'other')) === 'LOCK_UNAVAILABLE', 'a refusal', 5000);
  await server.client.config('SET', 'maxmemory-policy', 'noeviction');
  await world.granting(locks);

  expect(await holder.finish()).toBe('done');
});

scenario('an allkeys policy fails start-up, unless it is allowed', EVERYWHERE, async (world) => {
  const topology = await world.start({ config: { maxmemory: '64mb', 'maxmemory-policy': 'allkeys-lru' } });

  await expect(world.service(topology)).rejects.toThrow(/maxmemory-policy[^]*allowEviction/);

  expect(await attempt(await world.service(topology, { allowEviction: true }), world.key)).toBe('ran');
});

scenario('an allkeys policy without maxmemory is harmless', ['single'], async (world) => {
  const server = await world.start({ config: { 'maxmemory-policy': 'allkeys-lru' } });
  expect(await attempt(await world.service(server), world.key)).toBe('ran');
});

scenario(
  'an app starts without Redis, says so, and locks when it comes',
  ['single', 'sentinel', 'cluster', 'quorum'],
  async (world) => {
    const { routeA: route } = await world.pair(await world.shared());
    route.refuse();
    const instance = await world.instance(route);
    const status = ({ locks }, key) =>
      locks.withLock(key, async () => 200, { wait: 0 }).catch((error) => error.getStatus());

    await until(() => /unavailable/.test(instance.output), 'a log line', 2000);
    expect(await instance.run(status, world.key)).toBe(503);

    route.heal();
    await until(async () => (await instance.run(status, world.key)) === 200);
    expect(instance.output).not.toContain('Unhandled');
  },
);

scenario('locks work over TLS, and only with a trusted certificate', ['single'], async (world) => {
  const server = await world.start();
  const [key, cert] = ['key.pem', 'cert.pem'].map((name) => join(server.dir, name));
  const request = `req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:${host}`;
  await promisify(execFile)('openssl', [...request.split(' '), '-keyout', key, '-out', cert]);
  const { port, release } = await reservePort();
  world.defer(release);
  const args = [
    '--tls-port',
    port,
    '--tls-cert-file',
    cert,
    '--tls-key-file',
    key,
    '--tls-auth-clients',
    'no',
  ];
  await server.restart({ args });

  const redis = { host, port, tls: { ca: readFileSync(cert, 'utf8') } };
  const trusting = await world.instance({ lockOptions: { redis } });

  expect(await trusting.run(takeTurns, world.key)).toEqual(IN_TURN);
  await expect(world.instance({ lockOptions: { redis: `rediss://${host}:${port}` } })).rejects.toThrow(
    /certificate/,
  );
});

/** A client of the user's own. */
function connect(world, topology, options = {}) {
  if (world.kind === 'cluster') return topology.connect(options);
  const { redis } = topology.lockOptions;
  const client = typeof redis === 'string' ? new Redis(redis, options) : new Redis({ ...redis, ...options });
  world.defer(() => client.disconnect());
  return client;
}

scenario("a client's keyPrefix comes before every key", ['single', 'cluster'], async (world) => {
  const topology = await world.start();
  const service = (keyPrefix) =>
    world.service({ lockOptions: { redis: connect(world, topology, { keyPrefix }) } });
  const [a, b, stranger] = await Promise.all([service('shop:'), service('shop:'), service('shop:other:')]);
  const holder = await hold(a, 'order:7');
  const next = follow(b, holder);
  await until(async () => (await a.inspect('order:7')).waiting === 1);

  const keys = (await Promise.all(topology.servers.map(({ client }) => client.keys('*')))).flat();
  expect(keys).toContain('shop:lock:order:7');
  expect(keys.filter((key) => !/^shop:(other:)?lock:/.test(key))).toEqual([]);
  const listed = [];
  for await (const { key } of a.list()) listed.push(key);
  expect(listed).toEqual(['order:7']);
  expect(await attempt(stranger, 'order:7')).toBe('ran');
  await holder.finish();
  expect(await next).toBe(ALONE);
});

scenario(
  "the user's client is not blocked, reconfigured or closed",
  ['single', 'sentinel', 'cluster'],
  async (world) => {
    const client = connect(world, await world.shared());
    await client.ping();
    const shape = () => [
      JSON.stringify(client.options),
      client.eventNames().map((name) => client.listenerCount(name)),
    ];
    const before = shape();
    const { a: other } = await world.pair(await world.shared());
    const locks = await world.service({ lockOptions: { redis: client } });
    const holder = await hold(other, world.key);
    const next = follow(locks, holder);
    await world.queued(other);

    expect(await client.set(`${world.key}:own`, 'value')).toBe('OK');
    const blocking = client.blpop(`${world.key}:list`, 0);
    await holder.finish();
    expect(await next).toBe(ALONE);
    await locks.close();

    await world.command(await world.shared(), 'RPUSH', `${world.key}:list`, 'item');
    expect(await blocking).toEqual([`${world.key}:list`, 'item']);
    expect(shape()).toEqual(before);
  },
);

scenario('connections do not grow with load, and end with the service', EVERYWHERE, async (world) => {
  const { a, routeA } = await world.pair(await world.shared());
  const links = () => routeA.proxies.flatMap((proxy) => [...proxy.links]);
  const load = (callers: number) =>
    Promise.all(
      Array.from({ length: callers }, (_, index) =>
        a.withLock(`load:${index >> 1}`, () => sleep(5), { wait: 30_000, ttl: 10_000 }),
      ),
    );
  await load(20);
  const before = links().length;

  await load(400);

  expect(links().length).toBeLessThanOrEqual(before);
  await a.close();
  await until(() => links().length === 0, 'every connection to close', 5000);
});

// `node bench/faults.mjs`, after `npm run bench` has installed the peers: what each library does in three faults.
// All get a 10 s lease and otherwise their defaults.
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import { Logger } from '@nestjs/common';
import { Redis } from 'ioredis';
import { prepare } from '../scripts/setup.mjs';
import { startProxy } from '../test/support/network/proxy.js';
import { startRedis } from '../test/support/servers/index.js';
import { labelOf, openLocks, OURS } from './contenders.mjs';

const require = createRequire(import.meta.url);
const LEASE = 10_000;
const WATCH = 25_000;
const never = new Promise(() => {});

/** Each gives `withLock(work)`, where `work` gets a function that says whether its holder has been told of a loss. */
const libraries = {
  async [OURS](redis) {
    const locks = await openLocks(redis);
    return (work) => locks.withLock('key', ({ signal }) => work(() => signal.aborted));
  },
  'redis-semaphore': (redis) => async (work) => {
    const mutex = new (require('redis-semaphore').Mutex)(redis, 'key', { onLockLost() {} });
    await mutex.acquire();
    await work(() => !mutex.isAcquired);
  },
  redlock(redis) {
    const redlock = new (require('@sesamecare-oss/redlock').Redlock)([redis]).on('error', () => {});
    return (work) => redlock.using(['key'], LEASE, (signal) => work(() => signal.aborted));
  },
  async verrou(redis) {
    const { Verrou } = await import('@verrou/core');
    const { redisStore } = await import('@verrou/core/drivers/redis');
    const verrou = new Verrou({
      default: 'redis',
      stores: { redis: { driver: redisStore({ connection: redis }) } },
    });
    return (work) => {
      const lock = verrou.createLock('key', LEASE);
      return lock.run(() => work(() => lock.isExpired()));
    };
  },
};

/** A holds, the fault happens, and B asks until it gets in. */
const intrusion = (fault) => async (world) => {
  const told = await new Promise((entered) => world.a((isTold) => (entered(isTold), never)));
  await fault(world);
  const enter = (entered) =>
    world.b(() => (entered(told()), never)).catch(() => sleep(50).then(() => enter(entered)));
  const entry = new Promise(enter).then((first) => (first ? 'A was told first' : 'two holders'));
  return Promise.race([entry, sleep(WATCH, 'B stayed out')]);
};

const faults = {
  'A is cut off': intrusion(({ proxy }) => proxy.blackhole()),
  'Redis restarts empty': intrusion(({ server }) => server.restart()),
  'Redis is silent': async ({ server, b }) => {
    server.pause();
    const began = performance.now();
    const ended = b(async () => {}).catch(
      () => `an error after ${((performance.now() - began) / 1000).toFixed(1)} s`,
    );
    return Promise.race([ended, sleep(WATCH, `still waiting after ${WATCH / 1000} s`)]);
  },
};

async function observe(library, fault) {
  const server = await startRedis();
  const proxy = await startProxy(server);
  const connect = async ({ url }) => {
    const redis = new Redis(url).on('error', () => {});
    await redis.ping();
    return library(redis);
  };
  return fault({ server, proxy, a: await connect(proxy), b: await connect(server) });
}

await prepare();
Logger.overrideLogger(false);
const rows = Object.entries(libraries).map(async ([name, library]) => {
  const cells = Object.entries(faults).map(async ([title, fault]) => [title, await observe(library, fault)]);
  return [labelOf(name), Object.fromEntries(await Promise.all(cells))];
});
console.table(Object.fromEntries(await Promise.all(rows)));
// Holders and hung calls never end. The servers go with this process.
process.exit();

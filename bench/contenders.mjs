// Each contender with its defaults, used as its README shows. Each takes an ioredis client and gives
// `withLock(key, work)`, which rejects when the contender gives up. Only the one that is asked for is loaded.
import { randomUUID } from 'node:crypto';
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';

const require = createRequire(import.meta.url);

export const OURS = 'ours';
/** The revision given to `--against`. Its processes run our loads, with its build in `BENCH_BUILD`. */
export const EARLIER = 'earlier';
export const ourLibrary = () => require(process.env.BENCH_BUILD ?? '../dist/cjs');

export async function openLocks(redis) {
  const locks = new (ourLibrary().LockService)({ redis });
  await locks.start();
  return locks;
}

export const contenders = {
  async [OURS](redis) {
    const locks = await openLocks(redis);
    return (key, work) => locks.withLock(key, work);
  },

  'redis-semaphore'(redis) {
    const { Mutex } = require('redis-semaphore');
    return async (key, work) => {
      const mutex = new Mutex(redis, key);
      await mutex.acquire();
      try {
        await work();
      } finally {
        await mutex.release();
      }
    };
  },

  redlock(redis) {
    const { Redlock } = require('@sesamecare-oss/redlock');
    const redlock = new Redlock([redis]);
    // It has no default lease, so it gets ours.
    return (key, work) => redlock.using([key], 10_000, work);
  },

  async verrou(redis) {
    const { Verrou } = await import('@verrou/core');
    const { redisStore } = await import('@verrou/core/drivers/redis');
    const stores = { redis: { driver: redisStore({ connection: redis }) } };
    const verrou = new Verrou({ default: 'redis', stores });
    return async (key, work) => {
      const [ran] = await verrou.createLock(key).run(work);
      if (!ran) throw new Error('not acquired');
    };
  },

  /** The least that can be called a lock: no renewal, no queue, and a new try every 10 ms for ever. */
  'set-nx'(redis) {
    const lua = `return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0`;
    redis.defineCommand('unlock', { numberOfKeys: 1, lua });
    return async (key, work) => {
      const owner = randomUUID();
      while (!(await redis.set(key, owner, 'PX', 10_000, 'NX'))) await sleep(10);
      try {
        await work();
      } finally {
        await redis.unlock(key, owner);
      }
    };
  },

  /** The least that a fair lock can do: a list, and a message to whoever is next. It has no lease, so it is no peer. */
  async 'bare-queue'(redis) {
    const lua = `redis.call('LPOP', KEYS[1])
      local id = redis.call('LINDEX', KEYS[1], 0)
      if id then redis.call('PUBLISH', string.match(id, '^%S+'), id) end`;
    redis.defineCommand('leave', { numberOfKeys: 1, lua });
    const [channel, subscriber, waiters] = [randomUUID(), redis.duplicate(), new Map()];
    await subscriber.on('message', (_, id) => waiters.get(id)()).subscribe(channel);
    let claims = 0;
    return async (key, work) => {
      const id = `${channel} ${claims++}`;
      const turn = new Promise((resolve) => waiters.set(id, resolve));
      if ((await redis.rpush(key, id)) > 1) await turn;
      waiters.delete(id);
      try {
        await work();
      } finally {
        await redis.leave(key);
      }
    };
  },
};

const labels = {
  [OURS]: 'nestjs-locked',
  [EARLIER]: 'nestjs-locked, earlier',
  redlock: '@sesamecare-oss/redlock',
  verrou: '@verrou/core',
  'set-nx': 'bare SET NX',
  'bare-queue': 'bare queue, no lease',
  'nest-redlock': '@anchan828/nest-redlock',
  'node-idempotency': '@node-idempotency/nestjs',
  'with-lock': 'our withLock, no decorator',
  interceptor: 'no lock, empty interceptor',
  unlocked: 'no lock',
};
export const labelOf = (name) => labels[name] ?? name;

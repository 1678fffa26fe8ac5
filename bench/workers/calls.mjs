// One process of one contender, in which a lone caller makes one kind of call again and again.
import { createRequire } from 'node:module';
import { openLocks, OURS } from '../contenders.mjs';
import { connect, meter, serve } from './serve.mjs';

const require = createRequire(import.meta.url);

const nothing = async () => {};
const keysOf = (key, length) => Array.from({ length }, (_, index) => `${key}:${index}`);
const PERIODS = [1, 2, 3];

const severalKeys = (count) => ({
  async [OURS](redis) {
    const locks = await openLocks(redis);
    return (key) => locks.withLock(keysOf(key, count), nothing);
  },
  redlock(redis) {
    const { Redlock } = require('@sesamecare-oss/redlock');
    const redlock = new Redlock([redis]);
    return (key) => redlock.using(keysOf(key, count), 10_000, nothing);
  },
});

/** By load and contender. Each gives `call(key)`, and every key is new. */
const calls = {
  'two-keys-delay': severalKeys(2),
  'twenty-keys-delay': severalKeys(20),
  'job-delay': {
    async [OURS](redis) {
      const locks = await openLocks(redis);
      return async (key) => {
        if (!(await locks.runOnce(key, nothing, { per: '1m' })).ran) throw new Error('The job did not run');
      };
    },
  },
  'three-limits-delay': {
    async [OURS](redis) {
      const locks = await openLocks(redis);
      return (key) =>
        Promise.all(PERIODS.map((per) => locks.rateLimit(key, { limit: 100, per: per * 1000 })));
    },
    'rate-limiter-flexible'(storeClient) {
      const { RateLimiterRedis, RateLimiterUnion } = require('rate-limiter-flexible');
      const limiter = (duration) =>
        new RateLimiterRedis({ storeClient, points: 100, duration, keyPrefix: `per${duration}` });
      const union = new RateLimiterUnion(...PERIODS.map(limiter));
      return (key) => union.consume(key);
    },
  },
};

let call;
let serial = 0;

serve({
  async open({ name, address, load }) {
    call = await calls[load][name](await connect(address));
  },

  async repeat({ seconds }) {
    const used = meter();
    const end = performance.now() + seconds * 1000;
    let done = 0;
    for (; performance.now() < end; done++) await call(`${process.pid}:${serial++}`);
    return { done, gaveUp: 0, ...used() };
  },
});

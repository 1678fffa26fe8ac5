// The growth loads for what stays in Redis after its call. Under volatile-lru the library has to delete it.
import { setTimeout as sleep } from 'node:timers/promises';
import { Command, Redis } from 'ioredis';
import { openLocks } from '../contenders.mjs';
import { costOn, pool, redisCpu } from './cost.mjs';
import { connect, serve } from './serve.mjs';

const SAMPLE = 10_000;
const SWEEP_MAX = 300_000;

let redis;
let longest = 0;

// Redis times a script by the wall clock, which runs on while it waits for a core. Its CPU time does not.
// So that is read before and after each script call, on the call's own connection.
const clients = new Set();
const { connect: connectClient } = Redis.prototype;
Redis.prototype.connect = function (callback) {
  clients.add(this);
  return connectClient.call(this, callback);
};

let endMeasurement = () => {};
const { toWritable } = Command.prototype;
Command.prototype.toWritable = function (socket) {
  if (this.name === 'evalsha') {
    endMeasurement();
    const client = [...clients].find(({ stream }) => stream === socket);
    const before = redisCpu(client);
    endMeasurement = () => {
      endMeasurement = () => {};
      Promise.all([before, redisCpu(client)]).then(
        ([from, to]) => (longest = Math.max(longest, to - from)),
        () => {},
      );
    };
    queueMicrotask(() => endMeasurement());
  }
  return toWritable.call(this, socket);
};

const usedMemory = async () => Number(/used_memory:(\d+)/.exec(await redis.info('memory'))[1]);

/** Makes `size` keys that all end at about the same time, and then waits for them to go. */
async function fillAndSweep(locks, size, seconds, store) {
  const [memory, others] = [await usedMemory(), await redis.dbsize()];
  const end = performance.now() + seconds * 1000;
  const left = () => Math.max(Math.floor((end - performance.now()) / 1000), 1) * 1000;
  const fill = await costOn(redis, size, () => pool(size, 256, (i) => store(locks, `user:${i}`, left())));
  // Names reach the index a quarter of a second after their call.
  await sleep(500);
  const stored = (await redis.dbsize()) - others - 1;
  const bytes = ((await usedMemory()) - memory) / stored;
  await sleep(Math.max(end - 1000 - performance.now(), 0));
  const sweep = await costOn(redis, stored, async () => {
    while ((await redis.dbsize()) > others) {
      if (performance.now() > end + SWEEP_MAX) throw new Error('Keys are left long after their end');
      await sleep(50);
    }
  });
  return { stored, bytes, fill, sweep, goneAfter: (performance.now() - end) / 1000 };
}

async function measure(size, store) {
  // A service that stayed open would share the clean-up of the next size.
  const locks = await openLocks(redis);
  // The first sample warms up, and the second tells how long the keys must last for all to be there at once.
  await fillAndSweep(locks, SAMPLE, 2, store);
  const pace = (await fillAndSweep(locks, SAMPLE, 2, store)).fill.time / 1e6;
  longest = 0;
  const { stored, bytes, fill, sweep, goneAfter } = await fillAndSweep(
    locks,
    size,
    size * pace * 1.2 + 2,
    store,
  );
  await locks.close();
  return {
    stored,
    bytes,
    storeRedis: fill.redis,
    goneAfter,
    sweepRedis: sweep.redis,
    sweepNode: sweep.node,
    scriptCpuMax: longest / 1000,
  };
}

serve({
  async open({ address }) {
    redis = await connect(address);
    await redis.config('SET', 'maxmemory-policy', 'volatile-lru');
  },

  warmUp() {},

  results: ({ size }) =>
    measure(size, (locks, key, keep) => locks.idempotent(key, () => ({ id: key, paid: true }), { keep })),

  'rate-keys': ({ size }) => measure(size, (locks, key, per) => locks.rateLimit(key, { limit: 100, per })),
});

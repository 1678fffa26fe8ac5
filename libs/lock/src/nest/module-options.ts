import { Logger } from '@nestjs/common';
import { Locker } from '../core/locker.js';
import { Log, type LogSink } from '../core/log.js';
import { DEFAULT_NAMES, DEFAULTS, type LockDefaults, settle } from '../core/options.js';
import type { LockStore } from '../core/store.js';
import { type Duration, flag, refuse } from '../core/values.js';
import { Quorum } from '../stores/quorum/quorum.js';
import { RedisSession } from '../stores/redis/redis-session.js';
import { type RedisTarget, resolveTarget } from '../stores/redis/target.js';

/** Give exactly one of `redis`, `quorum` and `store`. */
export interface LockModuleOptions extends LockDefaults {
  /** A URL, ioredis options, or your own `Redis` or `Cluster`, whose settings are copied. */
  redis?: RedisTarget;
  /** Three or more independent servers, for the Redlock algorithm. */
  quorum?: readonly RedisTarget[];
  /** `new MemoryLockStore()`, for tests and for a single process. */
  store?: LockStore;
  /** Put before every key in Redis. Default `'lock:'`. */
  prefix?: string;
  /** Accept a Redis whose `allkeys-*` policy may evict a held lock. Default `false`. */
  allowEviction?: boolean;
  /** How long shutdown waits for locked work. Default 10 s. */
  shutdownTimeout?: Duration;
}

const NAMES = ['redis', 'quorum', 'store', 'prefix', 'allowEviction', 'shutdownTimeout', ...DEFAULT_NAMES];

export function createLocker(options: LockModuleOptions, sink: LogSink = new Logger('LockModule')): Locker {
  if (typeof options !== 'object' || options === null) {
    throw new TypeError(
      "nestjs-locked: the options must be an object, such as { redis: 'redis://localhost:6379' }",
    );
  }
  const defaults = settle(DEFAULTS, options, NAMES);
  return new Locker(createStore(options), defaults, new Log(sink));
}

function createStore({
  redis,
  quorum,
  store,
  prefix = 'lock:',
  allowEviction,
}: LockModuleOptions): LockStore {
  const given = [redis, quorum, store].filter((each) => each != null && each !== '').length;
  if (given !== 1) {
    const hint =
      given === 0 ? 'none is set. Is the environment variable for `redis` missing?' : 'several are set';
    throw new TypeError(`nestjs-locked: give exactly one of \`redis\`, \`quorum\` and \`store\`; ${hint}`);
  }
  if (typeof prefix !== 'string') refuse('prefix', prefix, 'a string');
  const settings = { prefix, allowEviction: flag('allowEviction', allowEviction ?? false), name: 'Redis' };

  if (store) {
    if (typeof store.connect !== 'function' || 'isCluster' in store) {
      throw new TypeError(
        'nestjs-locked: `store` must be a `new MemoryLockStore()`; a Redis client goes in `redis`',
      );
    }
    return store;
  }
  if (redis) {
    const target = resolveTarget('redis', redis);
    return { connect: (host) => new RedisSession(host, target, settings) };
  }
  if (!Array.isArray(quorum) || quorum.length < 3) {
    throw new TypeError('nestjs-locked: `quorum` must be an array of three or more independent servers');
  }
  const targets = quorum.map((member: RedisTarget, index) => resolveTarget(`quorum[${index}]`, member));
  return {
    connect: (host) =>
      new Quorum(
        targets.map(
          (target, index) => new RedisSession(host, target, { ...settings, name: `Redis quorum[${index}]` }),
        ),
      ),
  };
}

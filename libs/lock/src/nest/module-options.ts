import { Logger } from '@nestjs/common';
import { LockManager } from '../core/lock-manager.js';
import { Log } from '../core/log.js';
import { type MetaSource, noteWriter } from '../core/note.js';
import { DEFAULT_NAMES, DEFAULTS, type LockDefaults, resolveSettings } from '../core/options.js';
import type { LockStore } from '../core/contract/recipe-store.js';
import { choice, type Duration, flag, refuse, wellFormed } from '../core/values.js';
import { encryptionKeys } from '../recipes/idempotent/encryption.js';
import { setFormat } from '../recipes/idempotent/terms.js';
import { type ResultType, withTypes } from '../recipes/idempotent/values/classes.js';
import { Quorum } from '../stores/quorum/quorum.js';
import type { Credentials } from '../stores/redis/connection/connection.js';
import { EVICTION_POLICIES, type EvictionPolicy } from '../stores/redis/connection/eviction.js';
import { RedisStore } from '../stores/redis/redis-store.js';
import { type RedisTarget, resolveTarget } from '../stores/redis/connection/target.js';
import type { ModuleRateLimit } from './limits/module-limits.js';
import { openTelemetry } from './optional.cjs';
import { BUILT_INS } from './replay/built-in-classes.js';
import { watchTypeorm } from './transactions/typeorm.js';

/** Give exactly one of `redis`, `quorum` and `store`. */
export interface LockModuleOptions extends LockDefaults {
  /** A URL, ioredis options, or your own `Redis` or `Cluster`, whose settings are copied. */
  redis?: RedisTarget;
  /** Three or more independent servers, for the Redlock algorithm. */
  quorum?: readonly RedisTarget[];
  /** `new MemoryLockStore()`, for tests and for a single process. */
  store?: LockStore;
  /** Asked for each new connection to a data server, where the password changes. */
  credentials?: () => Credentials | PromiseLike<Credentials>;
  /** Asked for each call that takes a lock. What it gives is kept with the claim, for operators. Up to 512 bytes. */
  meta?: MetaSource;
  /** Secrets that encrypt remembered results. The first encrypts, and all decrypt. */
  encryptionKeys?: readonly (string | Uint8Array | undefined)[];
  /** Classes whose instances come back as instances in a remembered result. */
  types?: readonly ResultType[];
  /** Rate limits for every HTTP route. */
  rateLimits?: readonly ModuleRateLimit[];
  /** Put before every key in Redis. Default `'lock:'`. */
  prefix?: string;
  /** Accept a Redis whose eviction policy may evict a held lock. Default `false`. */
  allowEviction?: boolean;
  /** The `maxmemory-policy` of Redis. Needed only where the server does not tell its own. */
  evictionPolicy?: EvictionPolicy;
  /** How long shutdown waits for locked work. Default 10 s. */
  shutdownTimeout?: Duration;
}

const NAMES = [
  'redis',
  'quorum',
  'store',
  'credentials',
  'meta',
  'encryptionKeys',
  'types',
  'rateLimits',
  'prefix',
  'allowEviction',
  'evictionPolicy',
  'shutdownTimeout',
  ...DEFAULT_NAMES,
];

/** An `observer` only looks at locks and revokes them. */
export function createManager(options: LockModuleOptions, observer: boolean): LockManager {
  if (typeof options !== 'object' || options === null) {
    throw new TypeError(
      "nestjs-locked: the options must be an object, such as { redis: 'redis://localhost:6379' }",
    );
  }
  const defaults = resolveSettings(DEFAULTS, options, NAMES);
  const format = { listed: new Map(), builtIns: BUILT_INS, keys: encryptionKeys(options.encryptionKeys) };
  const log = new Log(new Logger('LockModule'));
  const manager = new LockManager(
    createStore(options, observer),
    defaults,
    log,
    noteWriter(metaSources(options), log),
  );
  setFormat(manager, withTypes(format, options.types));
  watchTypeorm(manager);
  return manager;
}

function metaSources({ meta }: LockModuleOptions): MetaSource[] {
  if (meta != null && typeof meta !== 'function') refuse('meta', meta, 'a function that gives an object');
  const api = openTelemetry();
  const traceId = (): { traceId: string } | undefined => {
    const span = api?.trace.getActiveSpan()?.spanContext();
    return span && api?.isSpanContextValid(span) ? { traceId: span.traceId } : undefined;
  };
  return meta ? [traceId, meta] : [traceId];
}

function createStore(options: LockModuleOptions, observer: boolean): LockStore {
  const { redis, quorum, store, credentials, prefix = 'lock:', allowEviction, evictionPolicy } = options;
  const given = [redis, quorum, store].filter((each) => each != null && each !== '').length;
  if (given !== 1) {
    const hint =
      given === 0 ? 'none is set. Is the environment variable for `redis` missing?' : 'several are set';
    throw new TypeError(`nestjs-locked: give exactly one of \`redis\`, \`quorum\` and \`store\`; ${hint}`);
  }
  // The value may hold a password, so it is not shown.
  if (credentials != null && typeof credentials !== 'function') {
    throw new TypeError('nestjs-locked: `credentials` must be a function that gives { username, password }');
  }
  const usualRole = redis ? 'alone' : 'member';
  const settings = {
    prefix: wellFormed('prefix', prefix),
    allowEviction: flag('allowEviction', allowEviction ?? false),
    evictionPolicy: evictionPolicy ? choice('evictionPolicy', evictionPolicy, EVICTION_POLICIES) : undefined,
    role: observer ? 'observer' : usualRole,
    name: 'Redis',
  } as const;

  if (store) {
    if (typeof store.connect !== 'function' || 'isCluster' in store) {
      throw new TypeError(
        'nestjs-locked: `store` must be a `new MemoryLockStore()`; a Redis client goes in `redis`',
      );
    }
    return store;
  }
  if (redis) {
    const target = resolveTarget('redis', redis, credentials);
    return { connect: (instance) => new RedisStore(instance, target, settings) };
  }
  if (!Array.isArray(quorum) || quorum.length < 3) {
    throw new TypeError('nestjs-locked: `quorum` must be an array of three or more independent servers');
  }
  const targets = quorum.map((member: RedisTarget, index) =>
    resolveTarget(`quorum[${index}]`, member, credentials),
  );
  return {
    connect: (instance) =>
      new Quorum(
        targets.map(
          (target, index) =>
            new RedisStore(instance, target, { ...settings, name: `Redis quorum[${index}]` }),
        ),
      ),
  };
}

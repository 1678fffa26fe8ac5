import type { LockRequest } from '../core/acquisition.js';
import { LockBusyError, LockDeadlockError, LockError, LockUnavailableError } from '../core/errors.js';
import type { Lock, LockedWork } from '../core/lock.js';
import type { Locker } from '../core/locker.js';
import { type LockOptions, type Settings, settle } from '../core/options.js';
import { perform } from '../core/perform.js';
import type { LockState, RateLimitResult } from '../core/store.js';
import { duration, keyList, knownOptions, oneKey, refuse } from '../core/values.js';
import { Campaign, type Leadership } from '../recipes/leader.js';
import { rateLimit, type RateLimitOptions, settleRate } from '../recipes/rate-limit.js';
import { periodicTurn, runOnce, type RunOnceOptions, type RunOnceResult } from '../recipes/run-once.js';
import { LOCKER, prepareClass } from './decorate.js';
import { createLocker, type LockModuleOptions } from './module-options.js';

/** One key, or several that are taken all or none. */
export type LockKey = string | readonly string[];

/** A lock that `list` found. */
export interface ListedLock extends LockState {
  key: string;
}

const LIST_PAGE = 64;

/** Takes, inspects and releases locks. Inject it anywhere; `LockModule` is global. */
export class LockService {
  /** @internal */
  readonly locker: Locker;
  private readonly shutdownTimeout: number;
  private readonly campaigns = new Set<Campaign>();

  /** `LockModule` calls this. Outside Nest, call it yourself, and `close` at the end. */
  constructor(options: LockModuleOptions) {
    this.locker = createLocker(options);
    this.shutdownTimeout = duration('shutdownTimeout', options.shutdownTimeout ?? 10_000);
  }

  /** Runs `work` under the lock and gives its result. */
  withLock<T>(key: LockKey, work: LockedWork<T>, options?: LockOptions): Promise<T> {
    return new Promise((resolve, reject) => {
      requireWork(work);
      const request = {
        keys: keyList(key),
        settings: settle(this.locker.defaults, options),
        label: 'withLock',
      };
      this.locker.take(request, (hold) => perform(hold, work, resolve, reject), reject);
    });
  }

  /** Waits for the lock. Release it yourself, or declare it with `await using`. */
  async acquire(key: LockKey, options?: LockOptions): Promise<Lock> {
    return await this.locker.acquire(handle(key, settle(this.locker.defaults, options), 'acquire'));
  }

  /** Like `acquire`, but gives `null` when the lock is busy, and by default does not wait. */
  async tryAcquire(key: LockKey, options?: LockOptions): Promise<Lock | null> {
    try {
      return await this.locker.acquire(
        handle(key, settle({ ...this.locker.defaults, wait: 0 }, options), 'tryAcquire'),
      );
    } catch (error) {
      if (error instanceof LockBusyError || error instanceof LockDeadlockError) return null;
      throw error;
    }
  }

  /**
   * Releases the holder with this `id`, from any process, and gives whether it was found.
   * A fixed lease ends at once; a renewing one ends as in `forceRelease`.
   */
  async release(key: string, id: string): Promise<boolean> {
    if (typeof id !== 'string' || id === '' || id.length > 200) refuse('id', id, "a lock's `id`");
    return this.locker.ask<boolean>(oneKey(key), (store, reply) => store.evict(key, id.trim(), reply));
  }

  /** The innermost lock that this call chain holds through `withLock` or a decorator. */
  current(): Lock | undefined {
    return this.locker.current();
  }

  /** Who holds the lock, and how many wait. */
  async inspect(key: string): Promise<LockState> {
    return this.locker.ask<LockState>(oneKey(key), (store, reply) => store.inspect(key, reply));
  }

  /** Every lock in use whose key begins with `prefix`, in no order. */
  async *list(prefix = ''): AsyncIterable<ListedLock> {
    if (typeof prefix !== 'string') refuse('prefix', prefix, 'a string');
    await this.locker.open();
    const page: string[] = [];
    try {
      for await (const key of this.locker.desk.store.keys(prefix)) {
        if (page.push(key) === LIST_PAGE) yield* await this.inspectAll(page.splice(0));
      }
    } catch (error) {
      throw error instanceof LockError ? error : new LockUnavailableError(prefix, error);
    }
    yield* await this.inspectAll(page);
  }

  /**
   * Tells the holders to stop, and gives whether there were any.
   * The lock passes on when they have left or their lease has ended.
   */
  async forceRelease(key: string): Promise<boolean> {
    return this.locker.ask<boolean>(oneKey(key), (store, reply) => store.force(key, reply), false);
  }

  /** Counts one call, unless `limit` calls were already allowed within the last `per`. */
  async rateLimit(key: string, options: RateLimitOptions): Promise<RateLimitResult> {
    return rateLimit(this.locker, oneKey(key), settleRate(options));
  }

  /** Runs `work` unless some instance has run it within the last `per`. */
  async runOnce<T>(key: string, work: LockedWork<T>, options: RunOnceOptions): Promise<RunOnceResult<T>> {
    requireWork(work);
    knownOptions(options, ['per']);
    return runOnce(this.locker, oneKey(key), periodicTurn(options.per), 'runOnce', work);
  }

  /**
   * Campaigns until stopped, and runs `work` whenever this instance becomes the leader.
   * The term lasts until the signal fires or `work` throws.
   */
  lead(key: string, work: LockedWork<unknown>, options?: Pick<LockOptions, 'ttl'>): Leadership {
    requireWork(work);
    const settings = settle({ ...this.locker.defaults, maxHold: Infinity }, options, ['ttl']);
    const campaign = new Campaign(this.locker, oneKey(key), work, settings);
    this.campaigns.add(campaign);
    void campaign.done.then(() => this.campaigns.delete(campaign));
    return campaign;
  }

  /** Makes the decorators of an instance work although it was made with `new`. */
  bind<T extends object>(instance: T): T {
    prepareClass(Object.getPrototypeOf(instance) as object, this.locker);
    return Object.defineProperty(instance, LOCKER, {
      value: this.locker,
      configurable: true,
      writable: true,
    });
  }

  /** Connects and checks the configuration. The module calls this, and so does the first lock. */
  start(): Promise<void> {
    return this.locker.open();
  }

  /** Stops leaders, refuses waiters, waits for locked work and disconnects. The module calls this. */
  async close(): Promise<void> {
    this.stopLeaders();
    await this.locker.close(this.shutdownTimeout);
  }

  /** @internal */
  async drain(): Promise<void> {
    this.stopLeaders();
    await this.locker.drain(this.shutdownTimeout);
  }

  private stopLeaders(): void {
    for (const campaign of this.campaigns) void campaign.stop();
  }

  private async inspectAll(keys: string[]): Promise<ListedLock[]> {
    const ask = (key: string): Promise<LockState> =>
      this.locker.ask(key, (store, reply) => store.inspect(key, reply));
    const all = await Promise.all(keys.map(async (key) => ({ key, ...(await ask(key)) })));
    // A holder without an id is some other program's data.
    return all.filter(({ holders, waiting }) => waiting > 0 || holders.some(({ id }) => id !== ''));
  }
}

function handle(key: LockKey, settings: Settings, label: string): LockRequest {
  return { keys: keyList(key), settings, label, use: 'handle' };
}

function requireWork(work: unknown): void {
  if (typeof work !== 'function') refuse('work', work, 'a function');
}

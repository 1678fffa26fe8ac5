import type { Observable } from 'rxjs';
import type { LockRequest } from '../core/claims/lock-request.js';
import { LockBusyError, LockDeadlockError } from '../core/errors.js';
import { inspected } from '../core/listing.js';
import type { Lock, LockedWork } from '../core/lock.js';
import type { LockManager } from '../core/lock-manager.js';
import { isWriter, type Labelled, labelOf, type LockOptions, resolveSettings } from '../core/options.js';
import type { JobState, RateLimitResult } from '../core/contract/recipe-store.js';
import type { LockState } from '../core/contract/store.js';
import { duration, keyList, knownOptions, oneKey, refuse, wellFormed } from '../core/values.js';
import { valueOf } from '../recipes/idempotent/call.js';
import { idempotent } from '../recipes/idempotent/idempotent.js';
import { type IdempotentOptions, resolveTerms } from '../recipes/idempotent/terms.js';
import { inspectJob, listJobs } from '../recipes/jobs/job-runs.js';
import { fingerprintOf } from '../recipes/idempotent/fingerprint.js';
import { forgetResult, type ListedResult, listResults } from '../recipes/idempotent/results.js';
import { Campaign, type Leadership } from '../recipes/leader.js';
import { pace } from '../recipes/limits/pace.js';
import { PACE_WAIT, type PaceOptions, resolvePace } from '../recipes/limits/pace-terms.js';
import { type PacedWork, type Turn, turnOf } from '../recipes/limits/turn.js';
import { rateLimit, type RateLimitOptions, resetRateLimit } from '../recipes/limits/rate-limit.js';
import { periodicTurn, runOnce, type RunOnceOptions, type RunOnceResult } from '../recipes/jobs/run-once.js';
import { bind, bindRequest } from './binding.js';
import { inheritClassPolicies } from './decorators/class-decorator.js';
import { addEntries } from './decorators/entry.js';
import type { Limit } from './decorators/policy.js';
import { compileModuleLimits } from './limits/module-limits.js';
import { createManager, type LockModuleOptions } from './module-options.js';
import { drained } from './decorators/return-value.js';

/** One key, or several that are taken all or none. */
export type LockKey = string | readonly string[];

/** A lock that `list` found. */
export interface ListedLock extends LockState {
  key: string;
}

/** `wait` is how long to try while Redis is unavailable. */
export type AdoptOptions = Pick<LockOptions, 'ttl' | 'wait' | 'maxHold' | 'signal' | 'label'>;

const ADOPT_NAMES = ['ttl', 'wait', 'maxHold', 'signal', 'label'];

/** Takes, inspects and releases locks. Inject it anywhere; `LockModule` is global. */
export class LockService {
  /** @internal */
  readonly manager: LockManager;
  /** @internal */
  readonly rateLimits: readonly Limit[];
  private readonly shutdownTimeout: number;
  private readonly campaigns = new Set<Campaign>();

  /** `LockModule` calls this. Outside Nest, call it yourself, and `close` at the end. */
  constructor(options: LockModuleOptions, /** @internal */ observer = false) {
    this.manager = createManager(options, observer);
    this.rateLimits = compileModuleLimits(this.manager, options.rateLimits ?? []);
    this.shutdownTimeout = duration('shutdownTimeout', options.shutdownTimeout ?? 10_000);
  }

  /** Runs `work` under the lock and gives its result. */
  withLock<T>(key: LockKey, work: LockedWork<T>, options?: LockOptions): Promise<T> {
    try {
      requireWork(work);
      const { keys, settings, label } = this.request(key, options, 'withLock');
      return this.manager.run({ keys, settings, label, writes: isWriter(settings, options) }, work);
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /**
   * Runs a transaction that the library cannot see by itself, such as Prisma's. It has committed if `work` succeeds.
   * Writers' locks that are taken inside it are kept until it has ended.
   */
  async transaction<T>(work: () => T | PromiseLike<T>): Promise<T> {
    requireWork(work);
    return this.manager.transactions.run(work);
  }

  /** Waits for the lock. Release it yourself, or declare it with `await using`. */
  async acquire(key: LockKey, options?: LockOptions): Promise<Lock> {
    return await this.manager.acquire(this.request(key, options, 'acquire'));
  }

  /** Like `acquire`, but gives `null` when the lock is busy, and by default does not wait. */
  async tryAcquire(key: LockKey, options?: LockOptions): Promise<Lock | null> {
    const request = this.request(key, options, 'tryAcquire', { ...this.manager.defaults, wait: 0 });
    try {
      return await this.manager.acquire({ ...request, tentative: true });
    } catch (error) {
      if (error instanceof LockBusyError || error instanceof LockDeadlockError) return null;
      throw error;
    }
  }

  /**
   * Takes over a fixed lease that another process took. The lock has the same id and token, and renews.
   * Throws `LockLostError` if the lease is gone or has been adopted already.
   */
  async adopt(key: string, id: string, options?: AdoptOptions): Promise<Lock> {
    const settings = resolveSettings(this.manager.defaults, options, ADOPT_NAMES);
    const label = labelOf(options, 'adopt');
    return await this.manager.acquire({ keys: [oneKey(key)], settings, label, adopts: lockId(id) });
  }

  /**
   * Releases the holder with this `id`, from any process, and gives whether it was found.
   * A fixed lease ends at once; a renewing one ends as in `forceRelease`.
   */
  async release(key: string, id: string): Promise<boolean> {
    return this.manager.evict(oneKey(key), lockId(id));
  }

  /** The innermost lock that this call chain holds through `withLock` or a decorator. */
  current(): Lock | undefined {
    return this.manager.heldLocks().find((lock) => !turnOf(lock));
  }

  /** The innermost turn that this call chain has through `pace` or `@Paced`. */
  currentTurn(): Turn | undefined {
    return this.manager.heldLocks().map(turnOf).find(Boolean);
  }

  /** Who holds the lock, and who waits. */
  async inspect(key: string): Promise<LockState> {
    return this.manager.inspect(oneKey(key));
  }

  /** Every lock in use whose key begins with `prefix`, in no order. */
  async *list(prefix = ''): AsyncIterable<ListedLock> {
    yield* inspected(this.manager.keys(wellFormed('prefix', prefix)), async (key) => {
      const state = await this.manager.inspect(key);
      // A holder without an id is some other program's data.
      return state.waiting > 0 || state.holders.some(({ id }) => id !== '') ? { key, ...state } : undefined;
    });
  }

  /**
   * Tells the holders to stop, and gives whether there were any.
   * The lock passes on when they have left or their lease has ended.
   */
  async forceRelease(key: string): Promise<boolean> {
    return this.manager.force(oneKey(key));
  }

  /** Counts one call, unless `limit` calls were already allowed within the last `per`. */
  async rateLimit(key: string, options: RateLimitOptions): Promise<RateLimitResult> {
    return rateLimit(this.manager, oneKey(key), options);
  }

  /** Forgets the calls that were counted on `key` for this `per`, and lifts its block. */
  async resetRateLimit(key: string, options: Pick<RateLimitOptions, 'per' | 'label'>): Promise<void> {
    return resetRateLimit(this.manager, oneKey(key), options);
  }

  /**
   * For calls that you make to someone else. Waits, first come first served across all instances, until every limit
   * has room, and then runs `work`. Throws `LockBusyError` if that takes longer than `wait`.
   */
  async pace<T>(key: string, work: PacedWork<T>, options: PaceOptions): Promise<T> {
    requireWork(work);
    const terms = resolvePace(this.manager, options, { label: 'pace', wait: PACE_WAIT });
    return pace(this.manager, { key: oneKey(key), terms }, ({ given }) => work(given));
  }

  /** Runs `work` unless some instance has run it within the last `per`. */
  async runOnce<T>(
    key: string,
    work: LockedWork<T>,
    options: RunOnceOptions & Labelled,
  ): Promise<RunOnceResult<T>> {
    requireWork(work);
    knownOptions(options, ['per', 'label']);
    const job = { key: oneKey(key), label: labelOf(options, 'runOnce'), work };
    return runOnce(this.manager, job, periodicTurn(options.per));
  }

  /** The last run of a job, if one is remembered. */
  async inspectJob(key: string): Promise<JobState | undefined> {
    return inspectJob(this.manager, oneKey(key));
  }

  /** The last run of every job whose key begins with `prefix`, in no order. */
  async *listJobs(prefix = ''): AsyncIterable<JobState> {
    yield* listJobs(this.manager, wellFormed('prefix', prefix));
  }

  /**
   * Runs `work` unless it has a remembered result, which a duplicate then gets, also one that comes meanwhile.
   * By default an error is not remembered. An Observable is run to its end, and its last value is the result.
   */
  async idempotent<T>(
    key: string,
    work: LockedWork<T | Observable<T>>,
    options?: IdempotentOptions,
  ): Promise<T> {
    requireWork(work);
    if (typeof options?.fingerprint === 'function') refuse('fingerprint', options.fingerprint, 'a value');
    const outcome = await idempotent(this.manager, {
      terms: resolveTerms(this.manager, options, 'idempotent'),
      key: oneKey(key),
      fingerprint: fingerprintOf(options?.fingerprint),
      work: async (lock) => drained(work(lock)),
    });
    return valueOf(outcome) as T;
  }

  /** Every remembered result whose key begins with `prefix`, in no order, and never with its body. */
  async *listResults(prefix = ''): AsyncIterable<ListedResult> {
    yield* listResults(this.manager, wellFormed('prefix', prefix));
  }

  /**
   * Lets the next call with this key run again, and gives whether there was a result.
   * A key is searched for among all of Redis's, so for many results pass what `listResults` gave.
   */
  async forgetResult(key: string | ListedResult): Promise<boolean> {
    oneKey(typeof key === 'object' ? key?.key : key);
    return forgetResult(this.manager, key);
  }

  /**
   * Campaigns until stopped, and runs `work` whenever this instance becomes the leader.
   * The term lasts until the signal fires or `work` throws.
   */
  lead(key: string, work: LockedWork<unknown>, options?: Pick<LockOptions, 'ttl' | 'label'>): Leadership {
    requireWork(work);
    const settings = resolveSettings({ ...this.manager.defaults, maxHold: Infinity }, options, [
      'ttl',
      'label',
    ]);
    const campaign = new Campaign(this.manager, oneKey(key), work, settings, labelOf(options, 'lead'));
    this.campaigns.add(campaign);
    void campaign.done.then(() => this.campaigns.delete(campaign));
    return campaign;
  }

  /** Makes the decorators of an instance work although it was made with `new`. `request` stands in for a route's. */
  bind<T extends object>(instance: T, request?: object): T {
    if (request) bindRequest(instance, request);
    inheritClassPolicies(instance.constructor);
    addEntries(Object.getPrototypeOf(instance) as object | null);
    return bind(instance, this.manager);
  }

  /** Connects and checks the configuration. The module calls this, and so does the first lock. */
  start(): Promise<void> {
    return this.manager.start();
  }

  /** Stops leaders, refuses waiters, waits for locked work and disconnects. The module calls this. */
  async close(): Promise<void> {
    this.stopLeaders();
    await this.manager.close(this.shutdownTimeout);
  }

  /** @internal */
  async drain(): Promise<void> {
    this.stopLeaders();
    await this.manager.drain(this.shutdownTimeout);
  }

  private request(
    key: LockKey,
    options: LockOptions | undefined,
    label: string,
    defaults = this.manager.defaults,
  ): LockRequest {
    return {
      keys: keyList(key),
      settings: resolveSettings(defaults, options),
      label: labelOf(options, label),
    };
  }

  private stopLeaders(): void {
    for (const campaign of this.campaigns) void campaign.stop();
  }
}

function lockId(id: unknown): string {
  const text = typeof id === 'string' ? id.trim() : '';
  return text !== '' && text.length <= 200 && !text.includes('/') ? text : refuse('id', id, "a lock's `id`");
}

function requireWork(work: unknown): void {
  if (typeof work !== 'function') refuse('work', work, 'a function');
}

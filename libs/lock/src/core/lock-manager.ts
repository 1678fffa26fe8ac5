import { LockCall } from './claims/acquire.js';
import { type Cancellation, Canceller } from './time/cancellation.js';
import { ClaimTable } from './claims/claim-table.js';
import { Alarm, now, sleep } from './time/clock.js';
import { Deadline } from './time/deadline.js';
import type { Scheduler } from './time/scheduler.js';
import { LockUnavailableError } from './errors.js';
import { type Census, channels } from './events.js';
import { HeldLock } from './holding/held-lock.js';
import type { LockRequest } from './claims/lock-request.js';
import { scanned } from './listing.js';
import type { Log } from './log.js';
import type { Note } from './note.js';
import type { Settings } from './options.js';
import type { LockStore, RecipeStore } from './contract/recipe-store.js';
import type { ResultStore } from './contract/result-store.js';
import { runWork, type Work } from './holding/run-work.js';
import { finishRunningWork, isBusy, serveCurrentCalls } from './shutdown.js';
import type { Answer, LockState, Reply, Store } from './contract/store.js';
import { requestExpiry } from './time/time-limits.js';
import type { Transactions } from './transactions/transaction.js';

/** One attempt at something other than a lock. It must do nothing if it arrives after `expiresAt`. */
type Question<T> = (expiresAt: number) => Reply<Answer<T>>;

export interface AskOptions {
  /** How long to keep trying, besides the grace that every call gets. */
  readonly wait?: number;
  readonly cancellation?: Cancellation;
  /** The request is not idempotent, so it is not sent again if it may have run. */
  readonly once?: boolean;
}

/** How long before the drain's time is up a paced call stops waiting, so that its gate is not taken for running work. */
const DRAIN_NOTICE = 50;

/** Takes locks from one store and runs work under them, from start-up to shutdown. */
export class LockManager {
  /** Tells a manager from a mock, also where the package is loaded twice. */
  readonly isLockManager = true;
  /** Ends the waits of paced calls when the drain is over. `drained` is set from then on. */
  readonly drainEnd = new Canceller();
  drained = false;
  /** Private even to `util.inspect`, since the store has the password. */
  readonly #table: ClaimTable;
  // eslint-disable-next-line no-restricted-syntax -- there is one for each instance, and not for each call
  readonly #census: Census = () => ({
    holders: this.#table.holders
      .values()
      .flatMap(({ active, handedOn, note }) => (active && !handedOn && note ? [note.label] : [])),
    waiters: this.#table.waiters.values().map(({ note }) => note.label),
  });
  #starting: Promise<void> | undefined;
  #fault: unknown;
  #closing: Promise<void> | undefined;

  constructor(
    store: LockStore,
    readonly defaults: Settings,
    readonly log: Log,
    noteFor: (label: string) => Note,
  ) {
    this.#table = new ClaimTable(store, log, defaults.ttl, noteFor);
  }

  /** The one way to run work under a lock. */
  run<T>(request: LockRequest, work: Work<T>): Promise<T> {
    try {
      return runWork(this.#newCall(request), work);
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** Takes a lock that the caller releases. */
  async acquire(request: LockRequest): Promise<HeldLock> {
    const call = this.#newCall({ ...request, manual: true });
    try {
      return call.enter(await call.takeKeys());
    } catch (error) {
      throw await call.giveUp(error);
    }
  }

  /** The locks that the present call chain holds, innermost first. */
  heldLocks(): HeldLock[] {
    return HeldLock.chain(this.#table).filter(({ released }) => !released);
  }

  get transactions(): Transactions {
    return this.#table.transactions;
  }

  /** No getter, since `util.inspect` can follow one, and the scheduler's tasks lead to the store's password. */
  scheduler(): Scheduler {
    return this.#table.scheduler;
  }

  newId(): string {
    return this.#table.newId();
  }

  /** Throws if the store cannot keep `feature`. */
  recipes(feature: string): RecipeStore {
    return this.#table.store.recipes ?? notOnQuorum(feature);
  }

  results(): ResultStore {
    return this.#table.store.results ?? notOnQuorum('idempotent');
  }

  check({ limit }: Settings): void {
    if (limit > 1 && limit < Infinity) this.recipes('limit');
  }

  /** Asks until the store answers, or throws `LockUnavailableError`. */
  async ask<T>(
    key: string,
    question: Question<T>,
    { wait = 0, cancellation, once }: AskOptions = {},
  ): Promise<T> {
    this.#ensureStarted();
    if (this.#table.closed) throw shutDown(key);
    cancellation?.throwIfCancelled();
    const deadline = new Deadline(this.#table.scheduler, key, wait, cancellation);
    deadline.transfers = this.#table.store.results;
    try {
      for (;;) {
        const reply = await deadline.race(question(requestExpiry(now(), deadline.due)));
        if (reply.status === 'ok') return reply.value;
        deadline.heard(reply);
        // Redis is in a quiet period, and these calls have no `wait` that would outlast it.
        if (reply.retryAfter) deadline.allowForPause();
        if (once && reply.sent && !reply.retryAfter) throw deadline.unavailable();
        await deadline.race(sleep(reply.retryIn));
      }
    } finally {
      deadline.dispose();
    }
  }

  inspect(key: string): Promise<LockState> {
    return this.ask(key, () => this.#table.store.inspect(key));
  }

  async evict(key: string, id: string): Promise<boolean> {
    const found = await this.ask(key, () => this.#table.store.evict(key, id));
    if (found) this.#table.rememberEnd({ key, id, byPublicId: true, until: Infinity });
    return found;
  }

  force(key: string): Promise<boolean> {
    return this.ask(key, () => this.#table.store.force(key), { once: true });
  }

  keys(prefix: string): AsyncIterable<string> {
    return this.scan(prefix, this.#table.store);
  }

  /** The keys in one part of the store that begin with `prefix`. */
  scan(prefix: string, part: Pick<Store, 'keys'>): AsyncIterable<string> {
    this.#ensureStarted();
    return scanned(prefix, part.keys(prefix));
  }

  outage(): Error | undefined {
    return this.#table.store.outage();
  }

  /** Whether shutdown would refuse a new call from outside locked work. */
  get stopping(): boolean {
    return this.#table.admits !== 'all';
  }

  get closed(): boolean {
    return this.#table.closed;
  }

  get busy(): boolean {
    return isBusy(this.#table);
  }

  /** Connects and checks the configuration. */
  start(): Promise<void> {
    return (this.#starting ??= this.#table.store.open().catch(async (fault: unknown) => {
      this.#fault = fault;
      await this.#disconnect(() => fault);
      throw fault;
    }));
  }

  /** Returns when no locked work runs or waits. Locks can be taken again afterwards. */
  async drain(timeout: number): Promise<void> {
    const endWaits = (): void => {
      this.drained = true;
      this.drainEnd.cancel(new LockUnavailableError('pace', new Error('the application is shutting down')));
    };
    const timeUp = new Alarm(endWaits).in(Math.max(timeout - DRAIN_NOTICE, 0));
    await serveCurrentCalls(this.#table, timeout);
    await finishRunningWork(this.#table, timeout);
    timeUp.clear();
    endWaits();
    if (!this.#closing) this.#table.admits = 'all';
  }

  close(timeout: number): Promise<void> {
    this.#starting ??= Promise.resolve();
    return (this.#closing ??= finishRunningWork(this.#table, timeout).then(() => this.#disconnect(shutDown)));
  }

  #newCall(request: LockRequest): LockCall {
    this.check(request.settings);
    this.#ensureStarted();
    if (channels.census.hasSubscribers) channels.census.publish(this.#census);
    return new LockCall(this.#table, request);
  }

  /** A call does not wait for start-up, but for its own answer, within its own `wait`. */
  #ensureStarted(): void {
    if (this.#fault) throw this.#fault;
    if (!this.#starting) this.start().catch(() => undefined);
  }

  async #disconnect(reason: (key: string) => unknown): Promise<void> {
    const table = this.#table;
    table.closed = true;
    for (const task of table.scheduler.tasks()) if (task instanceof Deadline) task.cancel(reason(task.key));
    const closed = table.store.close();
    for (const lease of table.holders.values()) lease.abandon();
    this.log.flush();
    await closed;
  }
}

function notOnQuorum(feature: string): never {
  throw new TypeError(
    `nestjs-locked: \`${feature}\` cannot be kept on a \`quorum\`, whose servers count separately. Use \`redis\``,
  );
}

function shutDown(key: string): Error {
  return new LockUnavailableError(key, new Error('the application has shut down'));
}

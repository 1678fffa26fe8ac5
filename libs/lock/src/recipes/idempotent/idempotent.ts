import { type Cancellation, either, fromSignal } from '../../core/time/cancellation.js';
import { now, orAfter, sleep } from '../../core/time/clock.js';
import {
  IdempotencyMismatchError,
  LockBusyError,
  LockDeadlockError,
  LockUnavailableError,
  ResultNotKeptError,
} from '../../core/errors.js';
import { channels } from '../../core/events.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { Piggyback } from '../../core/claims/piggyback.js';
import type { ResultStore, Saved, StoredResult } from '../../core/contract/result-store.js';
import { answer, type Claim } from '../../core/contract/store.js';
import { DEFAULT_WAIT, GRACE, OUT_OF_TOUCH, RESAVE_FOR } from '../../core/time/time-limits.js';
import { ROLLED_BACK, watchRollback } from '../../core/transactions/rollback.js';
import { awaitedBy, type Transaction } from '../../core/transactions/transaction.js';
import { Poller } from '../poller.js';
import type { Answer, IdempotentCall, Replay } from './call.js';
import { isRepeated, readHead } from './fingerprint.js';
import { type EarlyAnswer, FirstRun } from './first-run.js';
import { Flight } from './flight.js';
import { Flights } from './flights.js';
import { decodeResult, encodeResult, SAVED_LATE } from './kept-result.js';

/** How often a call that waits for the lock looks for the result, since the lock can outlast its storing. */
const LOOK_EVERY = 500;

/** The `retryAfter` of a duplicate that stops waiting. The runner's lease says nothing of when its work will end. */
const ASK_AGAIN = 1000;

type Read = (expiresAt: number) => ReturnType<ResultStore['read']>;

const flights = new WeakMap<LockManager, Flights>();

/**
 * Runs the work unless it has a remembered result. Gives what the work gave, or that result.
 * Inside a transaction, or on a route, the work's value comes before it is remembered.
 */
export function idempotent<T>(manager: LockManager, call: IdempotentCall<T>): Promise<Answer<T>> {
  return new Promise((resolve, fail) => {
    new Caller(manager, call, { give: (first) => resolve({ first }), fail }).run().then(resolve, fail);
  });
}

/** One call's way to its key's result. */
class Caller<T> {
  private stored: StoredResult | undefined;
  /** Set once this call has done the work itself. */
  private ran: FirstRun<T> | undefined;
  private readonly start = now();
  private readonly lockKey: string;
  private readonly cancellation: Cancellation | undefined;
  /** The transactions that are open around the call, and those of them that its result waits for. */
  private readonly around: readonly Transaction[];
  private readonly transactions: readonly Transaction[];

  constructor(
    private readonly manager: LockManager,
    private readonly call: IdempotentCall<T>,
    private readonly early: EarlyAnswer<T>,
  ) {
    const { signal } = call.terms.settings;
    this.lockKey = `idempotent:${call.key}`;
    this.cancellation = either(call.cancellation, signal && fromSignal(signal));
    this.around = manager.transactions.open();
    this.transactions = awaitedBy(call.policy, this.around);
  }

  async run(): Promise<Answer<T>> {
    const { manager, call } = this;
    if (!flights.has(manager)) flights.set(manager, new Flights());
    const own = flights.get(manager)!;
    this.stored = await this.look(this.cancellation);
    while (!this.stored && !this.ran) {
      const flight = own.find(call.key, this.around);
      await (flight ? this.follow(flight) : this.lead(own));
    }
    const { stored, ran } = this;
    if (ran && 'error' in ran.outcome) throw ran.outcome.error;
    if (ran && 'value' in ran.outcome && (!stored || stored.id === ran.id))
      return { first: ran.outcome.value };
    return { replay: await replay(stored!, call) };
  }

  private async follow(flight: Flight): Promise<void> {
    this.cancellation?.throwIfCancelled();
    let unwatch: (() => void) | undefined;
    const landed = new Promise<StoredResult | undefined | 'busy' | 'rolledBack'>((resolve, reject) => {
      unwatch = this.cancellation?.watch(reject);
      if (this.call.terms.settings.untilCommit) watchRollback(this.transactions, () => resolve('rolledBack'));
      void flight.resultFor(this.transactions).then(resolve);
    });
    const outcome = await orAfter(landed, this.waitLeft(), 'busy').finally(unwatch);
    if (outcome === 'busy') throw this.busy();
    if (outcome === 'rolledBack') throw this.busy(ROLLED_BACK);
    this.stored = outcome;
  }

  /** Queues for the lock, and runs the work under it unless a result turns up first. */
  private async lead(own: Flights): Promise<void> {
    const { key, terms, policy } = this.call;
    // A route's response still comes through the outer code, so that is followed in any case.
    const flight = new Flight(
      this.transactions.filter(({ outerCode }) => terms.settings.untilCommit || outerCode),
    );
    own.add(key, this.transactions, flight);
    const poller = new Poller(this.manager.scheduler(), LOOK_EVERY, () => this.look());
    const settings = { ...terms.settings, wait: this.waitLeft(), signal: undefined };
    const cancellation = either(this.cancellation, poller.cancellation);
    const piggyback = new Piggyback((expiresAt, ifHeld) =>
      this.manager.results().read(key, true, expiresAt, ifHeld),
    );
    try {
      const request = { keys: [this.lockKey], label: terms.label, settings, cancellation, piggyback };
      // After a run that leaves no result, the transactions around it keep this lock, as they keep the work's own locks.
      // Otherwise a duplicate could take it and wait for those, while their next try waits for that duplicate.
      await this.manager.run({ ...request, writes: true, policy }, (lock) => {
        poller.stop();
        return this.runUnlessDone(lock, flight, (expiresAt) => piggyback.ask(expiresAt));
      });
    } catch (error) {
      this.stored ??= poller.found;
      if (!this.stored && error instanceof LockBusyError)
        throw new LockBusyError(this.lockKey, ASK_AGAIN, error.cause);
      // A call that only found the result has no need of the lock, whatever became of it.
      // As with any lock, the work's own error wins over a loss.
      if (this.ran ? 'value' in this.ran.outcome : !this.stored) throw error;
    } finally {
      poller.stop();
      own.remove(key, flight);
      flight.land(this.stored);
    }
  }

  private async runUnlessDone(lock: HeldLock, flight: Flight, readBeforeRun: Read): Promise<void> {
    const { call } = this;
    try {
      const options = { wait: this.waitLeft(), cancellation: lock.cancellation };
      this.stored = await this.manager.ask(call.key, readBeforeRun, options);
      // After a stall the reply is old news, and another caller may have done the work since.
      if (lock.loss) throw lock.loss;
    } catch (error) {
      // The work has not run, so a loss here is no more than an outage.
      throw lock.loss ? new LockUnavailableError(lock.key, lock.loss.cause) : error;
    }
    if (this.stored) return lock.keepFor('nothing');

    const run = new FirstRun(this.manager, call, flight, lock, this.early);
    await run.work();
    this.ran = run;
    const result = await run.result();
    if (result || 'value' in run.outcome) publish(call, 'run');
    lock.keepFor(result ? 'nothing' : 'next try');
    if (!result) return;
    const sentAt = now();
    const saved = await this.save(result, lock).catch(() => undefined);
    this.stored = saved?.result;
    if (saved?.replicated) return;

    // The caller is answered now. The lock, if it is not lost, keeps others out until the result is safe.
    const secured = this.secure(saved?.result ?? result, !saved, sentAt).catch(() => undefined);
    if (!lock.loss) lock.outlast(secured);
  }

  /**
   * A replica that does not answer may be about to take over without the result, so it is saved again and again.
   * It is `stale` if it could not be saved under the lock. `sentAt` is the time of the first save, which may have
   * arrived in any case, so no later one may outlast that result or undo its erasure.
   */
  private async secure(result: StoredResult, stale: boolean, sentAt: number): Promise<void> {
    const { manager } = this;
    const { key, terms } = this.call;
    const saveAgain = async (): ReturnType<ResultStore['save']> => {
      const age = now() - sentAt;
      if (age >= terms.keep) return answer({ result, replicated: true });
      // After that the store no longer knows what was forgotten. A record with no body still prevents a second run.
      const body = age < RESAVE_FOR ? result.body : encodeResult(SAVED_LATE, terms.format, key).body;
      return manager.results().save(key, { ...result, body }, Math.ceil(terms.keep - age), stale);
    };
    const giveUpAt = now() + OUT_OF_TOUCH;
    while (!(await manager.ask(key, saveAgain, { wait: terms.keep })).replicated) {
      await sleep(GRACE);
      if (now() >= giveUpAt || manager.stopping) return;
    }
  }

  private look(cancellation?: Cancellation): Promise<StoredResult | undefined> {
    const { manager, call } = this;
    const read: Read = (expiresAt) => manager.results().read(call.key, false, expiresAt);
    return manager.ask(call.key, read, { wait: Math.min(this.waitLeft(), DEFAULT_WAIT), cancellation });
  }

  /** It ends when `lock` is lost, and may release it. */
  private save(result: StoredResult, lock: HeldLock): Promise<Saved> {
    const { manager } = this;
    const { key, terms } = this.call;
    const results = manager.results();
    const write = (releases?: Claim): ReturnType<ResultStore['save']> =>
      results.save(key, result, terms.keep, false, releases);
    const question = (): ReturnType<ResultStore['save']> =>
      results.savesAtOnce?.(key, result) ? lock.lastWrite(write) : write();
    return manager.ask(key, question, { wait: OUT_OF_TOUCH, cancellation: lock.cancellation });
  }

  private waitLeft(): number {
    return Math.max(this.start + this.call.terms.settings.wait - now(), 0);
  }

  /** Refuses a call that waited in its instance as the lock would have. */
  private busy(cause?: Error): Error {
    const { lockKey: key, call } = this;
    const ownWork = this.manager.heldLocks().some((lock) => lock.key === key);
    const error = ownWork ? new LockDeadlockError(key) : new LockBusyError(key, ASK_AGAIN, cause);
    channels.busy.publish({ key, keys: [key], label: call.terms.label, waited: now() - this.start, error });
    return error;
  }
}

async function replay(stored: StoredResult, call: IdempotentCall<unknown>): Promise<Replay> {
  const first = readHead(stored.fingerprint);
  let matches = isRepeated(first, call.fingerprint);
  if (matches && first.summary && call.streamed) matches = await call.streamed.repeats(first.summary);
  publish(call, matches ? 'replay' : 'mismatch');
  if (!matches) throw new IdempotencyMismatchError(call.key);
  const kept = decodeResult(stored.body, call.terms.format, call.key);
  if ('unkept' in kept) throw new ResultNotKeptError(call.key, new Error(kept.unkept));
  if ('error' in kept) throw kept.error;
  return kept;
}

function publish({ key, terms }: IdempotentCall<unknown>, outcome: 'run' | 'replay' | 'mismatch'): void {
  channels.idempotent.publish({ key, keys: [key], label: terms.label, outcome });
}

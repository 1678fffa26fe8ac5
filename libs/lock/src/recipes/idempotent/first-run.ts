// Runs an idempotent call's work under its lock, and decides what is remembered of it.
import { LockLostError } from '../../core/errors.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import type { StoredResult } from '../../core/result-store.js';
import { stillOpen, Transaction } from '../../core/transaction.js';
import type { IdempotentCall } from './call.js';
import type { Flight } from './flight.js';
import { encodeResult, FAILED_LATER, type KeptResult, LOST_LOCK } from './kept-result.js';

export class FirstRun<T> {
  readonly id: string;
  /** What the work gave, once it has. */
  value!: T;
  /** The work threw this, and must not run again all the same. */
  failure: { error: unknown } | undefined;

  /** `answer` gives the caller its value while the lock is still held. */
  constructor(
    private readonly manager: LockManager,
    private readonly call: IdempotentCall<T>,
    private readonly flight: Flight,
    private readonly lock: HeldLock,
    private readonly answer: (value: T) => void,
  ) {
    this.id = manager.newId();
  }

  /** Throws, unless the work has had its effect. */
  async work(): Promise<void> {
    try {
      this.value = await this.call.work(this.lock);
    } catch (error) {
      // A lock is lost only after its work has run, and that work may have committed.
      if (!(error instanceof LockLostError)) throw error;
      this.failure = { error };
    }
  }

  /** Gives what to store, or nothing if the work is to run again. */
  async result(): Promise<StoredResult | undefined> {
    const { call, flight, lock, value } = this;
    let copy: StoredResult | undefined;
    const copyOfValue = (): StoredResult => (copy ??= this.stored({ value }));
    if (this.failure) return this.afterLoss();

    const transactions = flight.workReturned(copyOfValue);
    const undoable = call.terms.settings.untilCommit && transactions.length > 0;
    // The caller gets `LockLostError`, which may well roll its transaction back.
    if (undoable && lock.loss) return this.stored(LOST_LOCK);
    const response = call.response?.(value, lock, flight.abandoned, () => flight.whenStored());
    if (!response && !undoable) return copyOfValue();

    if (!response) {
      // Copied now, since the outer code may change the value, and will do so again on a replay.
      copyOfValue();
      Transaction.keep({ transactions: stillOpen(transactions), lock, released: flight.result });
    }
    this.answer(value);
    const verdict = await flight.verdict();
    if (verdict === 'rolledBack' && call.terms.reruns) return undefined;
    if (verdict !== 'committed' && undoable) return this.failedLater();
    return response ? this.stored(await response(verdict === 'committed')) : copyOfValue();
  }

  /** The method's value stands if it returned, unless the error can make a transaction roll back. */
  private afterLoss(): StoredResult {
    const { call, flight } = this;
    const lost = this.stored(LOST_LOCK);
    const undoable = flight.workReturned(() => lost).length > 0 && call.terms.settings.untilCommit;
    const returned = call.returned?.();
    return returned && !undoable ? this.stored(returned) : lost;
  }

  private failedLater(): StoredResult {
    const { label } = this.call.terms;
    const message =
      `${label} returned, and then the transaction or the code around it failed, so duplicates get 410. ` +
      "Set `onRollback: 'rerun'` if a rollback undoes all of its work, or `untilCommit: false` if it undoes none";
    this.manager.log.write('warn', 'rollback', message);
    return this.stored(FAILED_LATER);
  }

  private stored(kept: KeptResult): StoredResult {
    const { fingerprint, streamed } = this.call;
    const summary = streamed?.summary();
    return {
      id: this.id,
      fingerprint: summary ? `${fingerprint}+${summary}` : fingerprint,
      body: encodeResult(kept),
    };
  }
}

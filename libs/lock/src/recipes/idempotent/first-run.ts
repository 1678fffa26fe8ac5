// Runs an idempotent call's work under its lock, and decides what is remembered of it.
import { HttpException } from '@nestjs/common';
import { LockError, LockLostError } from '../../core/errors.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import type { StoredResult } from '../../core/contract/result-store.js';
import { failedAfterCommit } from '../../core/transactions/inner-commits.js';
import { isRollbackRefusal } from '../../core/transactions/rollback.js';
import { wasSilentlyUndone } from '../../core/transactions/silent-rollbacks.js';
import { stillOpen, Transaction } from '../../core/transactions/transaction.js';
import type { IdempotentCall } from './call.js';
import { writeHead } from './fingerprint.js';
import type { Flight } from './flight.js';
import {
  encodeResult,
  FAILED_AFTER_COMMIT,
  FAILED_LATER,
  type KeptResult,
  LOST_LOCK,
  NO_STATUS,
  SILENT_ROLLBACK,
} from './kept-result.js';
import type { CallOutcome } from './terms.js';
import { readersOf } from './values/readers.js';

/** Settles the caller's promise while the lock is still held. */
export interface EarlyAnswer<T> {
  give(value: T): void;
  fail(error: unknown): void;
}

/** What to store, or nothing if the next caller is to run the work again. */
type Remembered = StoredResult | undefined;

type Ending = Omit<CallOutcome, 'status'>;
/** `'unsure'`: `keepIf` turned the outcome down by a status that was only a guess. */
type Judgement = 'keep' | 'rerun' | 'unsure';

export class FirstRun<T> {
  readonly id: string;
  /** What the work gave or threw, once it has. */
  outcome!: { value: T } | { error: unknown };

  constructor(
    private readonly manager: LockManager,
    private readonly call: IdempotentCall<T>,
    private readonly flight: Flight,
    private readonly lock: HeldLock,
    private readonly early: EarlyAnswer<T>,
  ) {
    this.id = manager.newId();
  }

  async work(): Promise<void> {
    const { manager, call, lock } = this;
    call.route?.record(() => manager.heldLocks().includes(lock));
    try {
      this.outcome = { value: await call.work(lock) };
    } catch (error) {
      this.outcome = { error };
    }
    this.flight.workEnded = true;
  }

  async result(): Promise<Remembered> {
    const { outcome } = this;
    const result = await ('error' in outcome
      ? this.afterError(outcome.error)
      : this.afterValue(outcome.value));
    if (!result && (await failedAfterCommit(this.lock))) return this.unkept(FAILED_AFTER_COMMIT);
    return result;
  }

  private async afterValue(value: T): Promise<Remembered> {
    const { call, flight, lock } = this;
    let copy: StoredResult | undefined;
    const copyOfValue = (): StoredResult =>
      (copy ??= this.stored(call.route?.withoutResponse(value) ?? { value }));
    const valueUnlessUndone = (): StoredResult => this.ifUndone() ?? copyOfValue();
    const transactions = flight.workReturned(valueUnlessUndone);
    const undoable = call.terms.settings.untilCommit && transactions.length > 0;
    // The caller gets `LockLostError`, which may well roll its transaction back.
    if (undoable && lock.loss) return this.stored(LOST_LOCK);

    const response = call.route?.responseOf(value, lock, flight);
    if (!response) {
      // Copied now, since the outer code may change the value, and will do so again on a replay.
      copyOfValue();
      const judgement = await this.judge({ value });
      if (judgement !== 'keep') return this.remembered(judgement, { value });
      if (!undoable) return valueUnlessUndone();
      Transaction.keep({ transactions: stillOpen(transactions), lock, released: flight.result() });
    }
    this.early.give(value);
    const verdict = await flight.verdict();
    if (verdict !== 'committed' && undoable) {
      // Logged before a rerun too, which would otherwise hide that every run is rolled back.
      const undone = this.ifUndone();
      return verdict === 'rolledBack' && call.terms.reruns ? undefined : (undone ?? this.failedLater());
    }
    if (!response) return valueUnlessUndone();

    const sent = await response(verdict === 'committed');
    const passedOn = call.route?.passedError;
    const ending = passedOn ? { error: passedOn } : { value };
    const result = this.remembered(await this.judge(ending, statusIn(sent)), sent);
    return result && (this.ifUndone() ?? result);
  }

  private async afterError(error: unknown): Promise<Remembered> {
    const { call, flight } = this;
    if (error instanceof LockLostError) return this.afterLoss();
    // But for the rollback, this work would have returned. It may have charged a card before it asked for that lock.
    if (isRollbackRefusal(error) && !call.terms.reruns && (call.started?.() ?? true))
      return this.failedLater();
    if (!call.terms.keepIf || error instanceof LockError) return undefined;
    const response = call.route?.responseOfError(flight);
    if (response) this.early.fail(error);
    const sent = (await response) ?? { error };
    // If an interceptor has caught the error and tries again, no filter will give it another status.
    const status = response && flight.abandoned ? ownStatus({ error }) : statusIn(sent);
    return this.remembered(await this.judge({ error }, status), sent);
  }

  /** A lock is lost only once its work has run, and that work may have committed. So it does not run again. */
  private afterLoss(): StoredResult {
    const { call, flight } = this;
    const lost = this.stored(LOST_LOCK);
    const undoable = flight.workReturned(() => lost).length > 0 && call.terms.settings.untilCommit;
    // The method's value stands if it returned, unless the error can make a transaction roll back.
    const returned = call.returned?.();
    return returned && !undoable ? (this.ifUndone() ?? this.stored(returned)) : lost;
  }

  private remembered(judgement: Judgement, kept: KeptResult): Remembered {
    if (judgement === 'rerun') return undefined;
    return judgement === 'keep' ? this.stored(kept) : this.unkept(NO_STATUS);
  }

  private unkept(reason: { unkept: string }): StoredResult {
    this.logUnkept(reason.unkept);
    return this.stored(reason);
  }

  /**
   * Asks `keepIf`. On a route that has no `sentStatus`, as after a timeout, it gets a guess: an exception filter may
   * have made a 402 of what is a 500 here. A refusal that rests on that guess must not let the work run again.
   */
  private async judge(ending: Ending, sentStatus?: number): Promise<Judgement> {
    const { keepIf, label } = this.call.terms;
    const byDefault = !('error' in ending);
    if (!keepIf || ending.error instanceof LockError) return byDefault ? 'keep' : 'rerun';
    const isGuess = sentStatus === undefined && this.call.route !== undefined;
    let refusal: Judgement = 'rerun';
    const outcome: CallOutcome = {
      ...ending,
      get status() {
        if (isGuess) refusal = 'unsure';
        return sentStatus ?? ownStatus(ending);
      },
    };
    try {
      // A function that only looks at errors, as with `error?.retryable`, gives nothing for a success.
      return ((await keepIf(outcome)) ?? byDefault) ? 'keep' : refusal;
    } catch (error) {
      // Its mistake must not make finished work run again.
      this.manager.log.write(
        'error',
        'keepIf',
        `\`keepIf\` of ${label} threw, and is ignored: ${describe(error)}`,
      );
      return byDefault ? 'keep' : 'rerun';
    }
  }

  private failedLater(): StoredResult {
    const { label } = this.call.terms;
    const message =
      `${label} ran, and then the transaction or the code around it failed, so duplicates get 410. ` +
      "Set `onRollback: 'rerun'` if a rollback undoes all of its work, or `untilCommit: false` if it undoes none";
    this.manager.log.write('warn', 'rollback', message);
    return this.stored(FAILED_LATER);
  }

  /** The 410 that takes a value's place after a silent rollback. The work may have committed other transactions. */
  private ifUndone(): StoredResult | undefined {
    const { label, settings } = this.call.terms;
    if (!settings.untilCommit || !wasSilentlyUndone(this.lock)) return undefined;
    const message =
      `${label} returned, but PostgreSQL has rolled back one of its transactions because an SQL error in it was ` +
      'caught, so its result is not kept. Let the error end the transaction, or put that statement in a savepoint';
    this.manager.log.write('error', 'rollback', message);
    return this.stored(SILENT_ROLLBACK);
  }

  private stored(kept: KeptResult): StoredResult {
    const { key, fingerprint, streamed, terms } = this.call;
    const { body, fault } = encodeResult(kept, terms.format, key, readersOf(this.manager));
    if (fault) this.logUnkept(fault);
    const status = statusIn(kept) ?? 0;
    return {
      id: this.id,
      fingerprint: writeHead(fingerprint, streamed?.summary() ?? '', status),
      body,
    };
  }

  private logUnkept(why: string): void {
    const message = `The result of ${this.call.terms.label} is not kept, so duplicates get 410: ${why}`;
    this.manager.log.write('warn', 'unkept', message);
  }
}

function statusIn(kept: KeptResult): number | undefined {
  return 'response' in kept ? kept.response.status : undefined;
}

function ownStatus(outcome: Ending): number {
  if (!('error' in outcome)) return 200;
  return outcome.error instanceof HttpException ? outcome.error.getStatus() : 500;
}

// Other people's decorators and interceptors around a method may commit its work after it has returned. Nobody can
// tell a transaction from a logger, so all such code counts as a transaction for that method's own decorators.
import {
  catchError,
  concatMap,
  concatWith,
  defer,
  ignoreElements,
  isObservable,
  Observable,
  of,
  Subject,
  tap,
} from 'rxjs';
import { Alarm } from '../../core/time/clock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { SUBSCRIBER_WAIT } from '../../core/time/time-limits.js';
import type { Outcome, OuterCode, Transaction } from '../../core/transactions/transaction.js';
import { alsoStream } from '../decorators/return-value.js';

/** A call that the outer code has made to one of our wrappers. */
export interface WatchedCall {
  readonly answer: Promise<unknown> | undefined;
  /** It goes on even if the outer code is unsubscribed. */
  readonly unstoppable: boolean;
}

interface Watched extends OuterCode {
  /** The calls whose answers have not come out of the outer code yet. */
  readonly calls: WatchedCall[];
}

/** Tells the outer code around `policy` of a call. Gives the transaction of the innermost. */
export function joinOuterCode(
  manager: LockManager,
  policy: object,
  call: WatchedCall,
): Transaction | undefined {
  const around = manager.transactions.outerCodeOf(policy);
  for (const { outerCode } of around) (outerCode as Watched).calls.push(call);
  return around.at(-1);
}

/** Runs decorators as a transaction. Gives what they give, once the locks that they kept have been released. */
export function runOuterCode(
  manager: LockManager,
  outerCode: OuterCode,
  run: () => unknown,
  onError: (error: unknown) => Promise<unknown> = (error) => Promise.reject(error),
): unknown {
  const transaction = begin(manager, outerCode);

  // The first subscriber goes on in the same transaction. Any other makes a new call.
  const asStream = (stream: Observable<unknown>): Observable<unknown> => {
    const unclaimed = new Alarm(() => void transaction.end('committed'), false).in(SUBSCRIBER_WAIT);
    return defer(() => {
      const isFirst = unclaimed.due < Infinity;
      unclaimed.clear();
      return follow(isFirst ? transaction : begin(manager, outerCode), stream);
    }).pipe(catchError(onError));
  };

  let result: unknown;
  try {
    result = transaction.within(run);
  } catch (error) {
    void transaction.end('failed');
    throw error;
  }
  if (typeof (result as PromiseLike<unknown> | undefined)?.then !== 'function') {
    if (isObservable(result)) return asStream(result);
    void transaction.end('committed');
    return result;
  }
  const settled = transaction
    .within(() => Promise.resolve(result))
    .then(
      (value) => (isObservable(value) ? asStream(value) : transaction.commit(value)),
      (error: unknown) => fail(transaction, error),
    )
    .catch(onError);
  return 'subscribe' in (result as object) ? alsoStream(settled) : settled;
}

/** Runs interceptors as a transaction. */
export function runInterceptors(
  manager: LockManager,
  outerCode: OuterCode,
  run: () => Observable<unknown>,
): Observable<unknown> {
  const transaction = begin(manager, outerCode);
  // Not deferred, since Nest binds the interceptors below to the async context in which `run` is called.
  return follow(transaction, transaction.within(run));
}

function begin(manager: LockManager, outerCode: OuterCode): Transaction {
  const watched: Watched = { ...outerCode, calls: [] };
  return manager.transactions.begin(watched);
}

async function fail(transaction: Transaction, error: unknown): Promise<never> {
  await transaction.end('failed');
  throw error;
}

/** Subscribes to `source` inside the transaction, which ends when the source does. */
function follow(transaction: Transaction, source: Observable<unknown>): Observable<unknown> {
  const { calls } = transaction.outerCode as Watched;
  let ending: Promise<unknown> | undefined;
  let emittedWithLocks = false;

  // A source nearly always completes right after its last value, which must not reach the client before the release.
  const afterRelease = async (value: unknown): Promise<unknown> => {
    await Promise.resolve();
    await ending;
    return value;
  };
  const watched = source.pipe(
    tap({
      next: () => (emittedWithLocks = transaction.keepsLocks),
      complete: () => {
        ending = transaction.commit(undefined);
      },
    }),
    concatMap((value) => (emittedWithLocks ? afterRelease(value) : of(value))),
    concatWith(defer(async () => ending).pipe(ignoreElements())),
    catchError((error: unknown) => fail(transaction, error)),
  );

  return new Observable((subscriber) => {
    const relay = new Subject();
    relay.subscribe(subscriber);
    const subscription = transaction.within(() => watched.subscribe(relay));
    const stop = (outcome: Outcome): void => {
      subscription.unsubscribe();
      void transaction.end(outcome);
    };
    return () => {
      const running = calls.filter(({ unstoppable }) => unstoppable);
      if (!transaction.open) return;
      // The outer code has either given its value, or has no result that waits for it.
      if (emittedWithLocks || running.length === 0) return stop('committed');
      // The work goes on without its subscriber, so the outer code stays subscribed until it has committed.
      // If it has not ended with its value, its commit may still fail, and nobody would see that.
      relay.subscribe({ next: () => stop('failed'), error: () => stop('failed') });
      for (const { answer } of running)
        answer?.then(
          (value) => isObservable(value) && stop('committed'),
          () => undefined,
        );
    };
  });
}

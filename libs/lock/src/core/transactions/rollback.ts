// `Promise.all` fails its transaction at the first error, while other calls may still be waiting for their locks. Their
// work would start after the rollback, outside that transaction, and commit by itself.
import { LockUnavailableError } from '../errors.js';
import { type Cancellation, Canceller } from '../time/cancellation.js';
import { currentEmitter } from './emitter.js';
import { type Transaction, visible } from './transaction.js';

const ROLLED_BACK = new Error(
  'its transaction was rolled back before its work began; set `untilCommit: false` if it should run all the same',
);

/** Ends a call's wait for `key` if a database transaction that it would write in is rolled back. */
export function untilRollback(around: readonly Transaction[], key: string): Cancellation | undefined {
  if (around.length === 0) return undefined;
  const canceller = new Canceller();
  const emitter = currentEmitter();
  for (const transaction of visible(around).filter(({ outerCode }) => !outerCode)) {
    void Promise.all([transaction.ended, emitter]).then(([outcome, from]) => {
      // A listener that nobody can await is no part of its emitter's transaction.
      const isApart = from?.joinsFrom === Infinity && from.transactions.includes(transaction);
      if (outcome === 'failed' && !isApart) canceller.cancel(new LockUnavailableError(key, ROLLED_BACK));
    });
  }
  return canceller;
}

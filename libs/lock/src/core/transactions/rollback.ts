// `Promise.all` fails its transaction at the first error, while other calls may still be queuing for their locks. Their
// work would start after the rollback, outside that transaction, and commit by itself.
import { LockBusyError } from '../errors.js';
import { currentEmitter, type Emitter } from './emitter.js';
import { type Transaction, visible } from './transaction.js';

/** The cause of such a call's `LockBusyError`. */
export const ROLLED_BACK = new Error(
  'its transaction was rolled back while it waited; set `untilCommit: false` if it should run all the same',
);

/** Calls `cancel` if a database transaction that the call would write in is rolled back. */
export function watchRollback(around: readonly Transaction[], cancel: () => void): void {
  const emitter = currentEmitter();
  let whole: Transaction | undefined;
  for (const transaction of visible(around).filter(({ outerCode }) => !outerCode)) {
    if (transaction.kind !== 'savepoint') whole = transaction;
    const owner = whole ?? transaction;
    const isEmitters = ({ transactions }: Emitter): boolean =>
      owner.kind === 'closing' || transactions.includes(owner);
    void Promise.all([transaction.ended, emitter]).then(([outcome, from]) => {
      // A listener that its emitter does not await is no part of the emitter's transaction, nor of its later parts.
      const isApart = from && from.joinsFrom > 0 && isEmitters(from);
      if (outcome === 'failed' && !isApart) cancel();
    });
  }
}

export function isRollbackRefusal(error: unknown): boolean {
  return error instanceof LockBusyError && error.cause === ROLLED_BACK;
}

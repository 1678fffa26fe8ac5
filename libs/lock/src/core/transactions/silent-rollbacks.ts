// After an SQL error that the application has caught, PostgreSQL answers the COMMIT with ROLLBACK, and most ORMs take
// that for a success. Idempotent work would then be replayed as a success, although its writes are gone.
import { HeldLock } from '../holding/held-lock.js';

/** By the ORM's object for a transaction, the locks under which a statement has succeeded in it. */
const writers = new WeakMap<object, Set<HeldLock>>();
const undone = new WeakSet<HeldLock>();

/** A statement of the calling code has succeeded. Even a SELECT may have written, through a function. */
export function noteStatement(transaction: object): void {
  for (const lock of HeldLock.chain())
    writers.set(transaction, (writers.get(transaction) ?? new Set()).add(lock));
}

export function noteEnd(transaction: object, isSilentRollback: boolean): void {
  if (isSilentRollback) for (const lock of writers.get(transaction) ?? []) undone.add(lock);
  writers.delete(transaction);
}

export function wasSilentlyUndone(lock: HeldLock): boolean {
  return undone.has(lock);
}

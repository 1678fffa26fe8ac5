// After an SQL error that the application has caught, PostgreSQL answers the COMMIT with ROLLBACK, and most ORMs take
// that for a success. Idempotent work would then be replayed as a success, although its writes are gone.
import { HeldLock } from '../holding/held-lock.js';
import { Transaction } from './transaction.js';

const affected = new WeakSet<HeldLock | Transaction>();

/** Marks the locks of the call chain, and the outer code or `locks.transaction` that will take it for a commit. */
export function reportSilentRollback(): void {
  for (const around of [...HeldLock.chain(), ...Transaction.inContext()]) affected.add(around);
}

export function hadSilentRollback(around: HeldLock | Transaction): boolean {
  return affected.has(around);
}

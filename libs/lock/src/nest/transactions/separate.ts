// With REQUIRES_NEW below @Locked, a call joins its caller's lock before anything shows that it will have a connection
// of its own. It could not read what its caller has written, and would write old rows back.
import type { LockManager } from '../../core/lock-manager.js';
import type { Transaction } from '../../core/transactions/transaction.js';

/**
 * An adapter awaits this before a transaction takes its own connection, so that either order of the two decorators waits
 * for the caller's commit. `sameDatabase` picks the transactions that are on the same database.
 */
export async function beforeSeparate(
  manager: LockManager,
  sameDatabase: (transaction: Transaction) => boolean,
): Promise<void> {
  await Promise.all(manager.heldLocks().map((lock) => lock.waitForEarlierWrites(sameDatabase)));
}

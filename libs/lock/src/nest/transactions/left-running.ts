// A call may join a transaction's lock and then open a transaction of its own, which reads the rows as they were before
// the first. If the first commits without awaiting that call, the second would write its old rows over the new.
import type { LockManager } from '../../core/lock-manager.js';

/** Call it when a transaction begins. Gives a check to make just before it commits, which throws to roll it back. */
export function refuseIfLeftRunning(manager: LockManager): () => void {
  const held = manager.heldLocks().map((lock) => ({ lock, joined: lock.joined }));
  return () => {
    const left = held.find(
      ({ lock, joined }) => !lock.released && joined.some(({ committing }) => committing),
    );
    if (!left) return;
    throw new Error(
      `nestjs-locked: this transaction is rolled back, since it may have read old rows. Its call joined the lock ` +
        `"${left.lock.key}" of another transaction, which did not wait for it. Await the call, or make it after the commit`,
    );
  };
}

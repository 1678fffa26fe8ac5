// An ORM's subscriber that throws after the commit fails the transaction's call, although its writes stand. Idempotent
// work around that transaction then ends in an error, and would run and write again if nobody told it of the commit.
import { setImmediate } from 'node:timers/promises';
import { HeldLock } from '../holding/held-lock.js';

/** For a lock under which a transaction has committed: whether the call of such a transaction has failed. */
const failed = new WeakMap<HeldLock, boolean>();

/** Tells the locks of the present call chain of a commit. `'unknown'` may be followed by `'failed'` within a turn. */
export function reportCommit(call: 'failed' | 'unknown'): void {
  for (const lock of HeldLock.chain()) failed.set(lock, call === 'failed' || failed.get(lock) === true);
}

export async function failedAfterCommit(lock: HeldLock): Promise<boolean> {
  if (failed.get(lock) === false) await setImmediate();
  return failed.get(lock) === true;
}

// An ORM's subscriber that throws after the commit fails the transaction's call, although its writes stand. Idempotent
// work around that transaction would take the error for a rollback, and so run and write again.
import { setImmediate } from 'node:timers/promises';
import { HeldLock } from '../holding/held-lock.js';
import type { Transaction } from './transaction.js';

const failed = new WeakSet<HeldLock>();
const reportsLate = new WeakSet<HeldLock>();

/** The call of a transaction that has ended has failed. If it had committed, the locks of the call chain are told. */
export function reportFailedCall({ outcome }: Transaction): void {
  if (outcome === 'committed') for (const lock of HeldLock.chain()) failed.add(lock);
}

/** For a package that reports a failed call a turn of the event loop after its error. */
export function expectLateReport(): void {
  for (const lock of HeldLock.chain()) reportsLate.add(lock);
}

export async function failedAfterCommit(lock: HeldLock): Promise<boolean> {
  if (reportsLate.has(lock)) await setImmediate();
  return failed.has(lock);
}

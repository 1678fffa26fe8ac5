import type { ClaimTable } from './claims/claim-table.js';
import { pollUntil } from './time/clock.js';
import { LockUnavailableError } from './errors.js';
import type { Lease } from './holding/lease.js';
import { GRACE } from './time/time-limits.js';

/** Whether shutdown has anything to wait for. */
export function isBusy(table: ClaimTable): boolean {
  return running(table).length > 0 || table.waiters.size > 0;
}

/** Lets the calls that run or queue now have their turn, while new ones are still welcome. */
export async function serveCurrentCalls(table: ClaimTable, timeout: number): Promise<void> {
  const leases = running(table);
  const waiters = table.waiters.values().filter(({ deadline }) => deadline.waitEnd < Infinity);
  let claims = [...leases, ...waiters];
  await pollUntil(() => (claims = claims.filter(({ active }) => active)).length === 0, timeout);
  tell(leases);
}

/** Starts nothing more, except what running work asks for, and waits for that work. */
export async function finishRunningWork(table: ClaimTable, timeout: number): Promise<void> {
  refuseWaiters(table, 'nested');
  await pollUntil(() => !isBusy(table), timeout);
  refuseWaiters(table, 'none');
  tell(running(table));
  // Responses follow their releases, and Nest closes the HTTP server next.
  await pollUntil(() => table.releasing + table.waiters.size === 0, GRACE);
}

function running(table: ClaimTable): Lease[] {
  return table.holders.values().filter(({ active, handedOn }) => active && !handedOn);
}

function refuseWaiters(table: ClaimTable, except: 'nested' | 'none'): void {
  if (table.admits !== 'none') table.admits = except;
  for (const { key, nested, deadline } of table.waiters.values()) {
    if (nested && except === 'nested') continue;
    deadline.cancel(new LockUnavailableError(key, new Error('the application is shutting down')));
  }
}

/** Fires the holders' signals. The leases are left to run out, since the work may still be going. */
function tell(leases: Lease[]): void {
  for (const lease of leases) lease.revoke('its work outlasted `shutdownTimeout`');
}

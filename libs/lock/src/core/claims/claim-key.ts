import type { ClaimTable } from './claim-table.js';
import { now } from '../time/clock.js';
import { LockBusyError, LockLostError, LockUnavailableError } from '../errors.js';
import { Lease } from '../holding/lease.js';
import type { Piggyback } from './piggyback.js';
import { Entry, type Joiner } from '../holding/reentry.js';
import { HANDOVER_MAX, isFresh, requestExpiry } from '../time/time-limits.js';
import { type Waiter, WaitQueue } from './wait-queue.js';

/** Past this many waiting claims in an instance, new calls are refused rather than left to fill the heap. */
export const WAITERS_MAX = 250_000;

/** Asking again renews a grant. Without this bound, a claim whose grants always come late would block the key. */
const LATE_GRANTS_MAX = 3;
const FORCED = new Error('the lock was released by force before the work began');
const TOO_SLOW = new Error('Redis keeps taking over half of `ttl` to answer; set a longer `ttl`');

/** Asks for one key until it is granted, and queues for it until `waitEnd`. */
export async function claimKey(
  table: ClaimTable,
  waiter: Waiter,
  { waitEnd, once, onDelayed }: Joiner,
  piggyback?: Piggyback<unknown>,
): Promise<Entry> {
  const { key, ttl, deadline } = waiter;
  let lease: Lease | undefined;
  let mayBeInStore = false;
  let lateGrants = 0;
  admit(table, waiter);
  try {
    for (;;) {
      const askedAt = now();
      const { losses } = table;
      // The last try also leaves the queue, so "busy" is then final.
      const lastTry = askedAt >= waitEnd;
      const sentEarlier: boolean = mayBeInStore;
      mayBeInStore = true;
      waiter.forgetNews();
      const expiresAt = requestExpiry(askedAt, deadline.due, ttl);
      const asked = table.store.acquire(waiter, !lastTry, expiresAt, deadline);
      // What an earlier request left in the store may be a lease that has ended, which would pass for a holder.
      piggyback?.follow(!sentEarlier && table.store.onOneServer?.(key) ? waiter : undefined, expiresAt);
      const answer = await asked;
      deadline.heard(answer);

      if (answer.status === 'forced') throw new LockUnavailableError(key, FORCED);
      if (answer.status === 'granted') {
        // The store may have forgotten this grant, or be about to end it. Asking again settles both.
        if (losses !== table.losses) continue;
        if (isFresh(now() - askedAt, ttl)) {
          lease = new Lease(table, waiter, answer, askedAt, ttl);
          return new Entry(lease);
        }
        if (++lateGrants === LATE_GRANTS_MAX) throw new LockUnavailableError(key, TOO_SLOW);
        continue;
      }
      mayBeInStore =
        answer.status === 'unavailable' ? sentEarlier || answer.sent : answer.status === 'queued';
      if (answer.status === 'busy' && lastTry) throw new LockBusyError(key, answer.retryAfter);
      if (once) throw new LockBusyError(key, answer.retryIn);

      waiter.unopposed = false;
      if (!lastTry) (table.queues.get(key) ?? new WaitQueue(key, table.queues)).keep(waiter, answer);
      onDelayed(answer.status !== 'unavailable');
      if (!waiter.hasNews) await waiter.sleepUntil(lastTry ? now() + answer.retryIn : waitEnd);

      // A wake-up that brings the grant saves a request. A fixed or longer lease asks anyway, since it needs its whole
      // `ttl`: the work may block the event loop before the first renewal.
      const suffices = !waiter.fixed && ttl <= HANDOVER_MAX;
      const handover = answer.status === 'queued' && losses === table.losses && suffices && waiter.handover;
      if (handover && isFresh(now() - handover.after, ttl)) {
        lease = new Lease(table, waiter, handover, handover.after, ttl);
        return new Entry(lease);
      }
    }
  } finally {
    dismiss(table, waiter, lease);
    if (!lease && mayBeInStore) table.withdraw(waiter);
  }
}

/** Takes over the fixed lease that has the public id of `waiter`. */
export async function adoptKey(table: ClaimTable, waiter: Waiter): Promise<Entry> {
  const { key, ttl, deadline } = waiter;
  let lease: Lease | undefined;
  waiter.adopts = true;
  admit(table, waiter);
  try {
    for (;;) {
      const askedAt = now();
      const { losses } = table;
      const answer = await deadline.race(
        table.store.adopt(waiter, requestExpiry(askedAt, deadline.due, ttl)),
      );
      deadline.heard(answer);
      if (answer.status === 'gone') throw new LockLostError(key, new Error('no fixed lease has that id'));
      if (answer.status === 'unavailable') await waiter.sleepUntil(now() + answer.retryIn);
      else if (losses === table.losses && isFresh(now() - askedAt, ttl)) {
        lease = new Lease(table, waiter, answer, askedAt, ttl);
        return new Entry(lease);
      }
    }
  } finally {
    dismiss(table, waiter, lease);
    if (!lease) table.withdraw(waiter);
  }
}

function admit(table: ClaimTable, waiter: Waiter): void {
  if (table.admits === 'none' || (table.admits === 'nested' && !waiter.nested)) {
    throw new LockUnavailableError(waiter.key, new Error('the application is shutting down'));
  }
  if (table.waiters.size >= WAITERS_MAX) {
    const full = new Error(`${WAITERS_MAX} claims are already waiting in this process`);
    throw new LockUnavailableError(waiter.key, full);
  }
  waiter.deadline.key = waiter.key;
  table.expectLease(waiter.ttl);
  table.waiters.add(waiter);
}

function dismiss(table: ClaimTable, waiter: Waiter, lease: Lease | undefined): void {
  waiter.active = false;
  waiter.wake();
  table.waiters.delete(waiter);
  if (!waiter.unopposed)
    table.queues.get(waiter.key)?.remove(waiter, lease !== undefined && !waiter.handover);
}

// What `show` says of a key that is rate-limited or paced.
import ms from 'ms';
import type { RateState } from '../core/contract/recipe-store.js';
import { type LockState, WAITERS_SHOWN } from '../core/contract/store.js';
import type { LockService } from '../nest/lock.service.js';
import { paceNames } from '../recipes/limits/pace-terms.js';
import { findWindows } from '../recipes/limits/rate-limit.js';
import { aligned, waiterRows } from './table.js';

export interface Limits {
  /** A paced key's windows have the `name` of their limit. */
  windows: (RateState & { name?: string })[];
  paced?: { pausedFor: number; placesInUse: number; waiting: number; waiters: LockState['waiters'] };
}

/** Gives nothing if the key has no limits in use. */
export async function limitsOf(locks: LockService, key: string): Promise<Limits | undefined> {
  const pause = paceNames.pause(key);
  const wanted = (each: string): boolean =>
    each === key || each === pause.key || !!paceNames.limitOf(key, each);
  const [found, gate, places] = await Promise.all([
    findWindows(locks.manager, key, wanted),
    locks.manager.inspect(paceNames.gate(key)),
    locks.manager.inspect(paceNames.places(key)),
  ]);
  const windows = found
    .filter((each) => each.key !== pause.key)
    .map((each) => ({ ...each, name: paceNames.limitOf(key, each.key) }));
  const paced = {
    pausedFor: found.find((each) => each.key === pause.key)?.blockedFor ?? 0,
    placesInUse: places.holders.length,
    // The gate's holder is the call that is next.
    waiting: gate.holders.length + gate.waiting,
    waiters: [...gate.holders, ...gate.waiters].slice(0, WAITERS_SHOWN),
  };
  if (paced.pausedFor + paced.placesInUse + paced.waiting > 0 || windows.some(({ name }) => name))
    return { windows, paced };
  return windows.length > 0 ? { windows } : undefined;
}

/** `resetRateLimit` needs a limit's `per` as it is, and `ms` rounds. */
function exactly(span: number): string {
  if (ms(ms(span) as ms.StringValue) === span) return ms(span);
  return span % 1000 === 0 ? `${span / 1000}s` : `${span}ms`;
}

export function limitDetails(key: string, { windows, paced }: Limits): string {
  const rows = [['Key', key]];
  if (paced) rows.push(['Places in use', String(paced.placesInUse)], ['Waiters', String(paced.waiting)]);
  if (paced?.pausedFor) rows.push(['Paused for', ms(paced.pausedFor)]);
  for (const { name, per, used, resetAfter, blockedFor } of windows) {
    rows.push([], ['Limit', name ? `${name}, per ${ms(per)}` : `per ${exactly(per)}`]);
    rows.push(['  used', String(used)]);
    if (used > 0) rows.push(['  some free in', ms(resetAfter)]);
    if (blockedFor > 0) rows.push(['  blocked for', ms(blockedFor)]);
  }
  return aligned([...rows, ...waiterRows(paced?.waiters ?? [])]);
}

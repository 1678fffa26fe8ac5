import ms from 'ms';
import { printable } from '../core/log.js';
import type { JobState } from '../core/contract/recipe-store.js';
import type { LockHolder, LockWaiter } from '../core/contract/store.js';
import type { ListedLock } from '../nest/lock.service.js';

const HEADINGS = ['KEY', 'LABEL', 'HOLDER', 'ID', 'AGE', 'TIME LEFT', 'WAITERS'];
const JOB_HEADINGS = ['JOB', 'LAST START', 'OUTCOME', 'TOOK', 'RUNNER', 'NEXT'];

/** One row for each holder. */
export function table(locks: ListedLock[]): string {
  const rows = locks.flatMap(({ key, holders, waiting }) => {
    if (holders.length === 0) return [[key, '-', '-', '-', '-', '-', String(waiting)]];
    return holders.map((holder) => {
      const left = timeLeft(holder) + (holder.forced ? ', forced' : '');
      return [key, holder.label || '-', holder.owner, holder.id || '-', age(holder), left, String(waiting)];
    });
  });
  return aligned([HEADINGS, ...rows]);
}

/** All that is known of one lock: its holders, and then its first waiters. */
export function details({ key, holders, waiting, waiters }: ListedLock): string {
  const unlisted = waiting > waiters.length ? `, of which the first ${waiters.length} are shown` : '';
  const rows = [['Key', key]];
  rows.push(['Waiters', `${waiting}${unlisted}`]);
  for (const holder of holders) {
    rows.push(...claimRows('Holder', holder));
    if (holder.since) rows.push(['  held for', age(holder)]);
    rows.push(['  time left', timeLeft(holder)]);
    if (holder.forced)
      rows.push(['  forced', 'told to stop; it keeps the lock until it leaves or its lease ends']);
  }
  return aligned([...rows, ...waiterRows(waiters)]);
}

export function waiterRows(waiters: LockWaiter[]): string[][] {
  return waiters.flatMap((waiter, place) => claimRows(`Waiter ${place + 1}`, waiter));
}

function claimRows(role: string, { label, owner, id, meta }: LockWaiter): string[][] {
  const rows = [[], [role, label ? `${label} on ${owner}` : owner]];
  if (id) rows.push(['  id', id]);
  if (Object.keys(meta).length > 0) rows.push(['  meta', JSON.stringify(meta)]);
  return rows;
}

function age({ since }: LockHolder): string {
  return since ? ms(Math.max(Date.now() - since, 0)) : '-';
}

function timeLeft({ expiresIn }: LockHolder): string {
  return expiresIn === Infinity ? 'no limit' : ms(expiresIn);
}

export function jobTable(jobs: JobState[]): string {
  const next = (span: number): string => (span < 0 ? `${ms(-span)} overdue` : `in ${ms(span)}`);
  const rows = jobs.map(({ key, startedAt, outcome, endedAt, owner, nextAt }) => [
    key,
    new Date(startedAt).toISOString(),
    outcome,
    endedAt ? ms(endedAt - startedAt) : '-',
    owner,
    nextAt ? next(nextAt - Date.now()) : '-',
  ]);
  return aligned([JOB_HEADINGS, ...rows]);
}

/** Every cell is escaped here, since keys, labels and `meta` may come from an application's users. */
export function aligned(rows: string[][]): string {
  const all = rows.map((row) => row.map(printable));
  const widths = all[0].map((_, column) =>
    all.reduce((widest, row) => Math.max(widest, row[column]?.length ?? 0), 0),
  );
  const padded = (cell: string, column: number): string => cell.padEnd(widths[column]);
  return all.map((row) => row.map(padded).join('  ').trimEnd()).join('\n');
}

import ms from 'ms';
import { printable } from '../core/log.js';
import type { JobState } from '../core/recipe-store.js';
import type { LockHolder, LockWaiter } from '../core/store.js';
import type { ListedLock } from '../nest/lock.service.js';

const HEADINGS = ['KEY', 'LABEL', 'HOLDER', 'ID', 'AGE', 'TIME LEFT', 'WAITERS'];
const JOB_HEADINGS = ['JOB', 'LAST START', 'OUTCOME', 'TOOK', 'RUNNER', 'NEXT'];

/** One row for each holder. */
export function table(locks: ListedLock[]): string {
  const rows = locks.flatMap(({ key, holders, waiting }) => {
    const cells = holders.map((holder) => [
      holder.label || '-',
      holder.owner,
      holder.id || '-',
      age(holder),
      timeLeft(holder) + (holder.forced ? ', forced' : ''),
    ]);
    return (cells.length > 0 ? cells : [['-', '-', '-', '-', '-']]).map((row) => [
      key,
      ...row,
      String(waiting),
    ]);
  });
  return aligned([HEADINGS, ...rows]);
}

/** All that is known of one lock: its holders, and then its first waiters. */
export function details({ key, holders, waiting, waiters }: ListedLock): string {
  const held = holders.map((holder) => [
    ...claimRows('Holder', holder),
    ...(holder.since ? [['  held for', age(holder)]] : []),
    ['  time left', timeLeft(holder)],
    ...(holder.forced
      ? [['  forced', 'told to stop; it keeps the lock until it leaves or its lease ends']]
      : []),
  ]);
  const queued = waiters.map((waiter, place) => claimRows(`Waiter ${place + 1}`, waiter));
  const unlisted = waiting > waiters.length ? `, of which the first ${waiters.length} are shown` : '';
  const summary = [
    ['Key', key],
    ['Waiters', `${waiting}${unlisted}`],
  ];
  return aligned([summary, ...held, ...queued].flatMap((rows) => [[], ...rows]).slice(1));
}

export function claimRows(role: string, { label, owner, id, meta }: LockWaiter): string[][] {
  return [
    [role, label ? `${label} on ${owner}` : owner],
    ...(id ? [['  id', id]] : []),
    ...(Object.keys(meta).length > 0 ? [['  meta', JSON.stringify(meta)]] : []),
  ];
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
  return all
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(widths[column]))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}

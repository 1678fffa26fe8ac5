import ms from 'ms';
import { printable } from '../core/log.js';
import type { ListedLock } from '../nest/lock.service.js';

const HEADINGS = ['KEY', 'HOLDER', 'ID', 'AGE', 'TIME LEFT', 'WAITERS'];

/** One row for each holder. */
export function table(locks: ListedLock[]): string {
  const rows = locks.flatMap(({ key, holders, waiting }) => {
    const cells = holders.map(({ owner, id, since, expiresIn }) => [
      owner,
      id || '-',
      since ? ms(Math.max(Date.now() - since, 0)) : '-',
      expiresIn === Infinity ? 'no limit' : ms(expiresIn),
    ]);
    return (cells.length > 0 ? cells : [['-', '-', '-', '-']]).map((row) =>
      [key, ...row, String(waiting)].map(printable),
    );
  });
  const all = [HEADINGS, ...rows];
  const widths = HEADINGS.map((_, column) =>
    all.reduce((widest, row) => Math.max(widest, row[column].length), 0),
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

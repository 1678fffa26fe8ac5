// A target is a line of a report: what was measured, its value, what it should be, and whether it is.
import { labelOf, OURS } from './contenders.mjs';
import { format, summary } from './stats.mjs';

export const atLeast = (what, value, limit) => ({
  what,
  value,
  goal: `at least ${format(limit)}`,
  met: value >= limit,
});

export const atMost = (what, value, limit) => ({
  what,
  value,
  goal: limit ? `at most ${format(limit)}` : '0',
  met: value <= limit,
});

export const middle = (rounds, field) => summary(rounds, field).median;
export const worst = (rounds, field) => summary(rounds, field).max;

/** Our rate over that of the fastest of `names`, as a list of one target, or of none if either did not run. */
export function rateAgainst(rows, names, whom, limit) {
  const rate = (name) => middle(rows[name], 'rate');
  const [best] = names.filter((name) => rows[name]).sort((a, b) => rate(b) - rate(a));
  if (!best || !rows[OURS]) return [];
  const what = `Rate against ${whom ? `${whom} (${labelOf(best)})` : labelOf(best)}`;
  const value = rate(OURS) / rate(best);
  return [limit ? atLeast(what, value, limit) : { what, value }];
}

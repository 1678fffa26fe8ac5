// Our figures over those of others. `rows` has the rounds of each contender that ran.
import { EARLIER, labelOf, OURS } from './contenders.mjs';
import { format, summary } from './stats.mjs';

const middle = (rounds, field) => summary(rounds, field).median;

export const starvedNobody = (rows, names) =>
  names.filter((name) => rows[name] && middle(rows[name], 'starved') === 0);

/** How we compare with the revision given to `--against`, as a sentence, if that ran. */
export function againstEarlier(rows) {
  if (!rows[OURS] || !rows[EARLIER]) return undefined;
  const [rate, node, redis] = ['rate', 'nodeCpuEach', 'redisCpuEach'].map((field) =>
    format(middle(rows[OURS], field) / middle(rows[EARLIER], field)),
  );
  return `- Beside the earlier build, our rate is ${rate} times its, our CPU in Node ${node}, and in Redis ${redis}.`;
}

/** Our rate over that of the fastest of `names`, as a list of one `{ what, value }`, or of none if either did not run. */
export function rateAgainst(rows, names, whom) {
  const rate = (name) => middle(rows[name], 'rate');
  const [best] = names.filter((name) => rows[name]).sort((a, b) => rate(b) - rate(a));
  if (!best || !rows[OURS]) return [];
  return [{ what: whom ? `${whom} (${labelOf(best)})` : labelOf(best), value: rate(OURS) / rate(best) }];
}

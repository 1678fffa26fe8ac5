// Our figures over those of others. `rows` has the rounds of each contender that ran.
import { labelOf, OURS } from '../contenders.mjs';
import { format, median, quantile, summary } from './stats.mjs';

const middle = (rounds, field) => summary(rounds, field).median;

export const starvedNobody = (rows, names) =>
  names.filter((name) => rows[name] && middle(rows[name], 'starved') === 0);

/** A figure of ours over that of the revision given to `--against`, in each pair of rounds. */
export const pairRatios = ({ pairs }, field) => pairs.map(([ours, earlier]) => ours[field] / earlier[field]);

/** How we compare with that revision, as a sentence, if it ran. */
export function againstEarlier(earlier) {
  if (!earlier?.pairs) return undefined;
  const [rate, node, redis] = ['rate', 'nodeCpuEach', 'redisCpuEach'].map((field) =>
    format(median(pairRatios(earlier, field))),
  );
  const [low, high] = [0.25, 0.75].map((q) => format(quantile(pairRatios(earlier, 'rate'), q)));
  return (
    `- Beside the earlier build, our rate is ${rate} times its (half of the ${earlier.pairs.length} pairs gave ` +
    `${low} to ${high}), our CPU in Node ${node}, and in Redis ${redis}.`
  );
}

/** Our rate over that of the fastest of `names`, as a list of one `{ what, value }`, or of none if either did not run. */
export function rateAgainst(rows, names, whom) {
  const rate = (name) => middle(rows[name], 'rate');
  const [best] = names.filter((name) => rows[name]).sort((a, b) => rate(b) - rate(a));
  if (!best || !rows[OURS]) return [];
  return [{ what: whom ? `${whom} (${labelOf(best)})` : labelOf(best), value: rate(OURS) / rate(best) }];
}

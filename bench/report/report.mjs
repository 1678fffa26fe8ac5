// Results as Markdown.
import { EARLIER, labelOf } from '../contenders.mjs';
import { table } from './markdown.mjs';
import { againstEarlier } from './ratios.mjs';
import { resultsOf } from './results.mjs';
import { format, summary } from './stats.mjs';

function cell(load, rounds, field) {
  const { median, min, max, total } = summary(rounds, field);
  if (field === 'gaveUp' || load.totals?.includes(field)) return format(total);
  const withSpread = load.alone || field === 'rate' || field === 'waitP99';
  return withSpread && min !== max ? `${format(median)} (${format(min)}–${format(max)})` : format(median);
}

export function section(load, results) {
  const entries = resultsOf(load, results);
  const [, latest] = entries.reduce((a, b) => (b[1].run.date > a[1].run.date ? b : a));
  const stale = ({ run }) => run.date !== latest.run.date;
  const { heading = 'Contender', label = labelOf } = load.alone ?? {};
  const fields = Object.keys(load.columns);
  const rows = entries.map(([entry, result]) => [
    label(entry) + (stale(result) ? ' †' : ''),
    ...fields.map((field) => cell(load, result.rounds, field)),
  ]);
  const reasons = entries.flatMap(([entry, { rounds }]) => {
    const reason = rounds.find((round) => round.reason)?.reason;
    return reason ? [`- ${label(entry)} gave up with \`${reason}\``] : [];
  });
  const byEntry = Object.fromEntries(entries.map(([entry, { rounds }]) => [entry, rounds]));
  const ratios = load.ratios?.(byEntry) ?? [];
  const length = latest.seconds ? ` of ${latest.seconds} s` : '';
  const rounds = `${latest.rounds.length} round${latest.rounds.length > 1 ? 's' : ''}${length}`;
  return [
    `### ${load.title}`,
    `\`--only ${load.name}\` on Node ${latest.run.node}: ${rounds}; a PING takes ${format(latest.ping)} ms (p99 ${format(latest.pingP99)}). ${load.note ?? ''}`.trim(),
    table([heading, ...Object.values(load.columns)], rows),
    entries.some(([, result]) => stale(result)) && '† From an earlier run, so not interleaved with the rest.',
    reasons.join('\n'),
    ratios.map(({ what, value }) => `- Our rate is ${format(value)} times that of ${what}.`).join('\n'),
    againstEarlier(results[load.name][EARLIER]),
  ]
    .filter(Boolean)
    .map((part) => `${part}\n`)
    .join('\n');
}

export function conclusion(loads, resultSets) {
  const runs = resultSets.flatMap((results) =>
    loads.flatMap((load) => resultsOf(load, results).map(([, { run }]) => run)),
  );
  return [
    '### Method',
    'Figures are medians over the rounds, with the least and greatest in brackets; "Gave up", overlaps, and the failures in `pauses` are totals. ' +
      'Each contender has its own processes, its defaults and a warm-up, and they take turns in every round. ' +
      'Redis, the contenders and the load share the machine. Redis CPU is that of all servers. ' +
      'Script times are by the wall clock, so they include any time that Redis had to wait for a core.',
    ...new Set(runs.map(({ hardware, packages }) => `${hardware}. ${packages}.`)),
  ].join('\n\n');
}

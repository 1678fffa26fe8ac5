// Results as Markdown.
import { labelOf } from './contenders.mjs';
import { table } from './markdown.mjs';
import { resultsOf } from './results.mjs';
import { format, summary } from './stats.mjs';

function cell(rounds, field, withSpread) {
  const { median, min, max, total } = summary(rounds, field);
  if (field === 'gaveUp') return format(total);
  return withSpread && min !== max ? `${format(median)} (${format(min)}–${format(max)})` : format(median);
}

function targetsOf(load, results) {
  const rows = resultsOf(load, results).map(([entry, { rounds }]) => [entry, rounds]);
  return rows.length ? load.targets(Object.fromEntries(rows)) : [];
}

const verdict = ({ value, goal, met }) => [format(value), goal ?? '', goal ? (met ? 'met' : 'MISSED') : ''];

export function section(load, results) {
  const entries = resultsOf(load, results);
  const [, latest] = entries.reduce((a, b) => (b[1].run.date > a[1].run.date ? b : a));
  const stale = ({ run }) => run.date !== latest.run.date;
  const label = (entry) => (load.growth ? format(Number(entry)) : labelOf(entry));
  const fields = Object.keys(load.columns);
  const rows = entries.map(([entry, result]) => [
    label(entry) + (stale(result) ? ' †' : ''),
    ...fields.map((field, i) => cell(result.rounds, field, i === 0 || field === 'waitP99' || load.growth)),
  ]);
  const reasons = entries.flatMap(([entry, { rounds }]) => {
    const reason = rounds.find((round) => round.reason)?.reason;
    return reason ? [`- ${label(entry)} gave up with \`${reason}\``] : [];
  });
  const targets = targetsOf(load, results).map((target) => [target.what, ...verdict(target)]);
  const length = latest.seconds ? ` of ${latest.seconds} s` : '';
  const rounds = `${latest.rounds.length} round${latest.rounds.length > 1 ? 's' : ''}${length}`;
  return [
    `### ${load.title}`,
    `\`--only ${load.name}\`: ${rounds}; a PING takes ${format(latest.ping)} ms. ${load.note ?? ''}`.trim(),
    table([load.growth ?? 'Contender', ...Object.values(load.columns)], rows),
    entries.some(([, result]) => stale(result)) && '† From an earlier run, so not interleaved with the rest.',
    reasons.join('\n'),
    targets.length > 0 && table(['Measure', 'Value', 'Target', 'Result'], targets),
  ]
    .filter(Boolean)
    .map((part) => `${part}\n`)
    .join('\n');
}

export function conclusion(loads, results) {
  const targets = loads.flatMap((load) =>
    targetsOf(load, results)
      .filter(({ goal }) => goal)
      .map((target) => [`${load.name}: ${target.what}`, ...verdict(target)]),
  );
  const runs = loads.flatMap((load) => resultsOf(load, results).map(([, { run }]) => run));
  return [
    ...(loads.length > 1 && targets.length > 0
      ? ['### All targets', table(['Measure', 'Value', 'Target', 'Result'], targets)]
      : []),
    '### Method',
    'Figures are medians over the rounds, with the least and greatest in brackets; "Gave up" is a total. ' +
      'Each contender has its own processes, its defaults and a warm-up, and they take turns in every round. ' +
      'Redis, the contenders and the load share the machine. Redis CPU is that of all servers. ' +
      'Script times are by the wall clock, so they include any time that Redis had to wait for a core.',
    ...new Set(runs.map(({ hardware, packages }) => `${hardware}. ${packages}.`)),
  ].join('\n\n');
}

const { shared } = require('./history');
const { stalls } = require('./progress');

const SHOWN = 8;

const seconds = (ms) => `${(ms / 1000).toFixed(1)} s`;
const span = ({ from, to }) => to - from;
const longest = (spans) =>
  spans.reduce((best, each) => (best && span(best) >= span(each) ? best : each), undefined);

function tally(names) {
  const counts = {};
  for (const name of names) counts[name] = (counts[name] ?? 0) + 1;
  return counts;
}

function counted(counts) {
  const entries = Object.entries(counts).sort();
  const total = entries.reduce((sum, [, count]) => sum + count, 0);
  return total === 0 ? '0' : `${total} (${entries.map(([name, count]) => `${name} ${count}`).join(', ')})`;
}

function faultTable(rounds, gaps) {
  const counts = tally(rounds.flatMap(({ faults }) => faults));
  return Object.keys(counts)
    .sort()
    .map((fault) => {
      const alone = rounds.filter(({ faults }) => faults.length === 1 && faults[0] === fault);
      const stall = longest(gaps.filter((gap) => alone.some((round) => shared(round, gap) > span(gap) / 2)));
      const cost = stall ? `longest stall on its own ${seconds(span(stall))}` : '';
      return `    ${String(counts[fault]).padStart(3)}  ${fault.padEnd(45)}${cost}`.trimEnd();
    });
}

/** The outcome of one run, as lines of text. */
function report({ topology, lock, seed }, history, { violations, excused }) {
  const { holds, refusals, allowed, writes, rounds, calms } = history;
  const start = calms[0]?.at ?? 0;
  const gaps = stalls(history);
  const stall = longest(gaps);
  const during = (time) => rounds.findLast(({ from }) => from <= time)?.faults.join(' + ') ?? 'start-up';
  const accepted = writes.filter((write) => write.accepted).length;
  const rows = {
    grants: counted(tally(holds.map(({ kind }) => kind))),
    'rate-limited calls': allowed.length > 0 && `${allowed.length} allowed`,
    refusals: counted(tally(refusals.map(({ code }) => code))),
    'losses told': holds.filter(({ outcome }) => outcome === 'lost').length,
    'guarded writes': `${accepted} accepted, ${writes.length - accepted} refused for a stale token`,
    excused: counted(excused),
    'longest stall': stall && `${seconds(span(stall))} (${stall.kind}; ${during(stall.to)})`,
    violations: counted(tally(violations.map(({ invariant }) => invariant))),
    faults: `${rounds.flatMap(({ faults }) => faults).length} in ${rounds.length} rounds`,
  };
  return [
    `${topology}, ${lock === 'plain' ? 'plain SET NX lock' : 'nestjs-locked'}, seed ${seed}, ${seconds((calms.at(-1)?.served ?? start) - start)}`,
    ...Object.entries(rows)
      .filter(([, value]) => value !== undefined && value !== false)
      .map(([name, value]) => `  ${name.padEnd(20)}${value}`),
    ...faultTable(rounds, gaps),
    ...violations
      .slice(0, lock === 'plain' ? 1 : SHOWN)
      .map(
        ({ invariant, at, message }) =>
          `  ! ${invariant}, at ${seconds(at - start)} (${during(at)}): ${message}`,
      ),
  ];
}

module.exports = { report };

const { shared } = require('./history');
const { stalls } = require('./checks/progress');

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

/** Freezes that the schedule did not ask for. If they are many, the machine is too busy for the run to prove much. */
function unplanned({ frozen, rounds }) {
  const planned = rounds.filter(({ faults }) => faults.includes('freeze a holder'));
  const spans = frozen.filter(
    (freeze) => !planned.some((round) => round.worker === freeze.worker && shared(round, freeze) > 0),
  );
  return spans.length === 0 ? '0' : `${spans.length}, the longest ${seconds(span(longest(spans)))}`;
}

/** The outcome of one run, as lines of text. */
function report({ topology, lock, seed }, history, { violations, excused }) {
  const { holds, refusals, allowed, writes, rounds, calms } = history;
  const start = calms[0]?.at ?? 0;
  const stall = longest(stalls(history));
  const faults = rounds.flatMap((round) => round.faults);
  const during = (time) => rounds.findLast(({ from }) => from <= time)?.faults.join(' + ') ?? 'start-up';
  const accepted = writes.filter((write) => write.accepted).length;
  const rows = {
    grants: counted(tally(holds.map(({ kind }) => kind))),
    'rate-limited calls': allowed.length > 0 && `${allowed.length} allowed`,
    refusals: counted(tally(refusals.map(({ code }) => code))),
    'losses told': holds.filter(({ outcome }) => outcome === 'lost').length,
    'guarded writes': `${accepted} accepted, ${writes.length - accepted} refused for a stale token`,
    excused: counted(excused),
    'unplanned freezes': unplanned(history),
    'longest stall': stall && `${seconds(span(stall))} (${stall.kind}; ${during(stall.to)})`,
    violations: counted(tally(violations.map(({ invariant }) => invariant))),
    faults: `${faults.length} in ${rounds.length} rounds`,
  };
  return [
    `${topology}, ${lock === 'plain' ? 'plain SET NX lock' : 'nestjs-locked'}, seed ${seed}, ${seconds((rounds.findLast(({ to }) => to < Infinity)?.to ?? start) - start)}`,
    ...Object.entries(rows)
      .filter(([, value]) => value !== undefined && value !== false)
      .map(([name, value]) => `  ${name.padEnd(20)}${value}`),
    ...Object.entries(tally(faults))
      .sort()
      .map(([fault, count]) => `${String(count).padStart(7)}  ${fault}`),
    ...violations
      .slice(0, lock === 'plain' ? 1 : SHOWN)
      .map(
        ({ invariant, at, message }) =>
          `  ! ${invariant}, at ${seconds(at - start)} (${during(at)}): ${message}`,
      ),
  ];
}

module.exports = { report };

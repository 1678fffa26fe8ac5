// The invariants on how often something happens: rate limits and run-once jobs.
const { shared } = require('../history');
const { ONCE, RATE, STATE_KEYS } = require('../workload');

/** Redis counts whole milliseconds of the wall clock, which may be slewed against the monotonic one. */
const CLOCK_TOLERANCE = 2;
/** `runOnce` lets a caller be this share of the period early. */
const JITTER = 0.1;

/**
 * Finds each `limit + 1` calls that were certainly decided within `per`. A call's decision fell somewhere in
 * its `from` to `to`, so the whole of that has to lie in the window.
 */
function* crowds(calls, limit, per) {
  const sorted = calls.toSorted((one, other) => one.from - other.from);
  for (const [index, first] of sorted.entries()) {
    const end = first.from + per - CLOCK_TOLERANCE;
    const within = [];
    for (let next = index; sorted[next]?.from < end; next++)
      if (sorted[next].to < end) within.push(sorted[next]);
    if (within[0] !== first || within.length <= limit) continue;
    yield within.sort((one, other) => one.to - other.to).slice(0, limit + 1);
  }
}

/** Counts and marks live only in Redis, so a crowd is excused if Redis lost them in the middle of it. */
function checkWindow(history, verdict, { invariant, key, calls, limit, per }) {
  const losses = history.losses.filter(({ keys }) => keys.includes(STATE_KEYS[key]));
  const counted = new Set();
  for (const crowd of crowds(calls, limit, per)) {
    const span = { from: Math.min(...crowd.map(({ from }) => from)), to: crowd.at(-1).to };
    const loss = losses.find((each) => shared(each, span) >= 0);
    if (!loss) {
      const message = `${crowd.length} calls got through "${key}" in ${Math.ceil(span.to - span.from)} ms`;
      verdict.violation(invariant, span.to, message, crowd);
    } else if (!counted.has(loss)) {
      counted.add(loss);
      verdict.excuse(`${key === 'rate' ? 'rate-limit count' : 'run-once mark'} lost with Redis's data`);
    }
  }
}

function checkRate(history, verdict) {
  const calls = history.allowed.map(({ worker, asked, answered }) => ({ worker, from: asked, to: answered }));
  checkWindow(history, verdict, { invariant: 'within the rate limit', key: 'rate', calls, ...RATE });
}

function checkOnce(history, verdict) {
  const calls = history.holds
    .filter(({ kind }) => kind === 'run once')
    .map(({ worker, asked, entered }) => ({ worker, from: asked, to: entered }));
  const per = ONCE.per * (1 - JITTER);
  checkWindow(history, verdict, { invariant: 'one run a period', key: 'job', calls, limit: 1, per });
}

module.exports = { checkOnce, checkRate };

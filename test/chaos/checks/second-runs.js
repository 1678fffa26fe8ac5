// The invariant of idempotent calls: work runs again only after a fault that the docs name.
const { holdsByKey, shared } = require('../history');
const { STATE_KEYS } = require('../workload');

/** Why `again` may repeat the work of `first`, if it may. */
function excuseFor({ losses }, first, again) {
  if (first.outcome === 'killed') return 'its runner was killed';
  // A runner whose call succeeded has stored its result.
  if (first.outcome === 'lost') return 'its runner was frozen or cut off past its lease';
  const between = { from: first.entered, to: again.entered };
  const lost = losses.some((loss) => loss.keys.includes(STATE_KEYS.results) && shared(loss, between) >= 0);
  return lost ? 'Redis lost the result' : undefined;
}

function checkSecondRuns(history, verdict) {
  const holds = history.holds.filter(({ kind }) => kind === 'idempotent');
  for (const [key, runs] of holdsByKey({ holds })) {
    for (const [index, again] of runs.slice(1).entries()) {
      const first = runs[index];
      const excuse = excuseFor(history, first, again);
      const message = `${again.worker} ran "${key}" again after ${first.worker}`;
      if (excuse) verdict.excuse(`second run because ${excuse}`);
      else verdict.violation('idempotent work runs once', again.entered, message, [first, again]);
    }
  }
}

module.exports = { checkSecondRuns };

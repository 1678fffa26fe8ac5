const { checkHolders, checkLossIsLoud, checkTokens, checkUpdates } = require('./exclusion');
const { checkProgress, checkWaits } = require('./progress');
const { checkSecondRuns } = require('./second-runs');
const { checkOnce, checkRate } = require('./windows');

function checkErrors({ errors }, verdict) {
  for (const error of errors)
    verdict.violation('nothing crashes', error.at, `${error.worker}: ${error.message}`, []);
}

/**
 * Holds a history against every invariant. Gives the `violations`, earliest first, and how often each case that
 * the promises leave out was `excused`. `tokens: false` is for a lock that gives none.
 */
function check(history, { tokens = true } = {}) {
  const violations = [];
  const excused = {};
  const verdict = {
    violation: (invariant, at, message, evidence) =>
      void violations.push({ invariant, at, message, evidence }),
    excuse: (reason) => void (excused[reason] = (excused[reason] ?? 0) + 1),
  };
  checkHolders(history, verdict);
  checkLossIsLoud(history, verdict);
  if (tokens) checkTokens(history, verdict);
  checkUpdates(history, verdict);
  checkRate(history, verdict);
  checkOnce(history, verdict);
  checkSecondRuns(history, verdict);
  checkProgress(history, verdict);
  checkWaits(history, verdict);
  checkErrors(history, verdict);
  return { violations: violations.sort((one, other) => one.at - other.at), excused };
}

module.exports = { check };

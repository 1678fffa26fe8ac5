// The invariants on getting an answer: every wait ends, and work resumes after each fault.
const { shared, trustedUntil } = require('../history');

/** How long after a fault everyone has to have been served again. */
const RESUME_WITHIN = 15_000;
/** The promised 1.5 s past `wait`, and 0.5 s for a busy machine. */
const OVERTIME = 2000;
/** These pass through one worker at a time for long, so it is enough that any worker gets its turn. */
const FLEET_WIDE = ['leader', 'adopted', 'run once', 'rate limit', 'idempotent'];
/** Nobody asks for these part of the time. */
const PACED = ['run once', 'short holds', 'idempotent'];

/** Who has had no turn between `calm.at` and `until`, as text. */
function unserved(history, calm, until = calm.at + RESUME_WITHIN) {
  const inTime = (time) => calm.at <= time && time <= until;
  const turns = [
    ...history.holds.filter(({ entered }) => inTime(entered)),
    ...history.allowed.filter(({ answered }) => inTime(answered)).map(() => ({ kind: 'rate limit' })),
  ];
  return calm.kinds.flatMap((kind) => {
    const served = turns.filter((turn) => turn.kind === kind).map(({ worker }) => worker);
    if (FLEET_WIDE.includes(kind)) return served.length > 0 ? [] : [kind];
    return calm.workers.filter((worker) => !served.includes(worker)).map((worker) => `${kind} on ${worker}`);
  });
}

function checkProgress(history, verdict) {
  for (const calm of history.calms) {
    const waiting = unserved(history, calm);
    if (waiting.length === 0) continue;
    const message = `no turn within ${RESUME_WITHIN / 1000} s of calm for ${waiting.join(', ')}`;
    verdict.violation('progress resumes', calm.at, message, [calm]);
  }
}

function checkWaits(history, verdict) {
  for (const call of [...history.holds, ...history.refusals]) {
    const span = { from: call.asked, to: call.entered ?? call.answered };
    const late = span.to - span.from - (call.wait ?? Infinity) - OVERTIME;
    if (late <= 0) continue;
    const frozen = history.frozen
      .filter(({ worker }) => worker === call.worker)
      .reduce((sum, freeze) => sum + Math.max(0, shared(freeze, span)), 0);
    if (late <= frozen) continue;
    const message = `${call.worker} waited ${Math.round(span.to - span.from)} ms for ${call.kind} with \`wait: ${call.wait}\``;
    verdict.violation('every wait ends', span.to, message, [call]);
  }
}

/** The spans in which a lock that is always wanted had no holder, or only one that had been told of its loss. */
function stalls({ holds }) {
  const heldUntil = new Map();
  const gaps = [];
  const wanted = holds.filter(({ kind }) => !PACED.includes(kind));
  for (const hold of wanted.sort((one, other) => one.entered - other.entered)) {
    const from = heldUntil.get(hold.kind) ?? hold.entered;
    if (from < hold.entered) gaps.push({ kind: hold.kind, from, to: hold.entered });
    heldUntil.set(hold.kind, Math.max(from, trustedUntil(hold)));
  }
  return gaps;
}

module.exports = { checkProgress, checkWaits, RESUME_WITHIN, stalls, unserved };

// The invariants on who holds a lock: one holder, loud loss, growing tokens and no lost update.
const { covers, holdsByKey, isExclusive, shared, trustedUntil } = require('../history');
const { TTL } = require('../workload');

const EXCLUSION = {
  mutex: 'one holder',
  'several keys': 'one holder of each key',
  'readers and writers': 'a writer is alone',
  permits: 'no more holders than permits',
  'run once': 'runs do not overlap',
  leader: 'one leader',
  adopted: 'one adopter',
  'short holds': 'one holder',
  idempotent: 'runs do not overlap',
};

const fits = (holds) => holds.every(({ reader, limit }) => reader || holds.length <= limit);

/** A holder is told this long before its lease ends, so a shorter freeze cannot keep the news from it. */
const NOTICE = 200;

/** A freeze explains nothing before the lease can have run out. */
const frozenAt = (history, hold, time) =>
  time - hold.asked >= TTL &&
  history.frozen.some((span) => span.worker === hold.worker && span.from + NOTICE <= time && time <= span.to);

/**
 * Why `hold` may be overlapped at `time`, if it may. The schedule brings about none of the other cases that the
 * promise leaves out: witnesses see every promotion, and some instance in reach has heard of every holder.
 */
function excuseFor(history, hold, key, time) {
  if (frozenAt(history, hold, time)) return 'frozen process';
  // A lease later the holder has to know.
  const strikes = ({ from, to }) => hold.asked <= to && covers({ from, to: to + TTL }, time);
  return history.deleted.some((span) => span.key === key && strikes(span))
    ? 'key deleted by hand'
    : undefined;
}

/** Nobody enters beside more holders than the lock admits, unless their signals have fired. */
function checkHolders(history, verdict) {
  for (const [key, holds] of holdsByKey(history)) {
    let inside = [];
    // A frozen holder is overlapped by everyone who comes after it; that counts once.
    const counted = new Set();
    for (const entrant of holds) {
      const at = entrant.entered;
      inside = [...inside.filter((hold) => trustedUntil(hold) > at), entrant];
      if (fits(inside)) continue;

      const excused = inside.filter((hold) => excuseFor(history, hold, key, at));
      if (!fits(inside.filter((hold) => !excused.includes(hold)))) {
        const others = inside.slice(0, -1).map(({ worker }) => worker);
        const message = `${entrant.worker} entered "${key}" beside ${others.join(' and ')}, whose signal had not fired`;
        verdict.violation(EXCLUSION[entrant.kind], at, message, inside);
        continue;
      }
      if (excused.some((hold) => counted.has(hold))) continue;
      for (const hold of excused) counted.add(hold);
      const excuses = excused.map((hold) => excuseFor(history, hold, key, at));
      verdict.excuse(excuses[0]);
      // Work that ends inside its lease may succeed, as it can after a deletion. This work did not.
      const outlived = excuses.every((excuse) => excuse === 'frozen process');
      if (outlived && excused.every(({ outcome }) => outcome === 'ok')) {
        verdict.violation(
          'loss is loud',
          at,
          `${excused[0].worker} lost "${key}", yet its call succeeded`,
          inside,
        );
      }
    }
  }
}

function checkLossIsLoud({ holds }, verdict) {
  for (const hold of holds.filter(({ told, outcome }) => told !== undefined && outcome === 'ok')) {
    const message = `${hold.worker}'s signal for "${hold.keys}" fired, yet its call succeeded`;
    verdict.violation('loss is loud', hold.told, message, [hold]);
  }
}

/** Whether `earlier`, which entered first, must also have been granted first. */
function grantedBefore(history, earlier, later, key) {
  if (earlier.entered < later.asked) return true;
  // Holders that share a lock enter in any order, and so does one that was overtaken between grant and entry.
  if (!isExclusive(earlier) && !isExclusive(later)) return false;
  const sinceAsked = { from: later.asked, to: later.entered };
  const deleted = history.deleted.some((span) => span.key === key && shared(span, sinceAsked) >= 0);
  return !deleted && !frozenAt(history, later, later.entered);
}

function checkTokens(history, verdict) {
  for (const [key, holds] of holdsByKey(history)) {
    const byToken = [];
    for (const hold of holds) {
      const token = hold.tokens[key];
      if (!Number.isSafeInteger(token)) {
        verdict.violation('tokens grow', hold.entered, `${hold.worker} got the token ${token} for "${key}"`, [
          hold,
        ]);
        continue;
      }
      const place = byToken.findLastIndex((other) => other.tokens[key] < token) + 1;
      const rival = byToken
        .slice(place)
        .find((other) => other.tokens[key] === token || grantedBefore(history, other, hold, key));
      if (rival) {
        const message = `${hold.worker} got the token ${token} for "${key}" after ${rival.worker} got ${rival.tokens[key]}`;
        verdict.violation('tokens grow', hold.entered, message, [rival, hold]);
      }
      byToken.splice(place, 0, hold);
    }
  }
}

/** Every write is a read plus one, so the accepted ones must count upwards. */
function checkUpdates({ writes }, verdict) {
  const values = new Map();
  for (const write of writes.filter(({ accepted }) => accepted)) {
    const { worker, key, value, at } = write;
    const last = values.get(key) ?? 0;
    if (value !== last + 1) {
      verdict.violation('no lost update', at, `${worker} wrote ${value} over ${last} under "${key}"`, [
        write,
      ]);
    }
    values.set(key, value);
  }
}

module.exports = { checkHolders, checkLossIsLoud, checkTokens, checkUpdates, EXCLUSION };

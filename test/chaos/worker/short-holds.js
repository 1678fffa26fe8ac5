// The many short holds, which make up most of a run's grants.
const { now, sleep } = require('../../support/wait');
const { attempt, report } = require('./calls');
const { KEYS, SHORT } = require('../workload');

/** Short holds start at multiples of this on the clock that all workers share, so that they collide. */
const BEAT = SHORT.period / 4;

/** Gives the hold, if there was one. It sends no messages, which would cost more than the lock does. */
async function holdBriefly(locks, kind, key, length) {
  const hold = { kind, keys: [key], limit: 1, wait: 5000 };
  async function brief({ token, signal }) {
    Object.assign(hold, { tokens: { [key]: token }, entered: now() });
    const tell = () => (hold.told = now());
    if (signal.aborted) tell();
    signal.addEventListener('abort', tell);
    await sleep(length);
    signal.removeEventListener('abort', tell);
    Object.assign(hold, { left: now(), outcome: 'ok' });
  }
  await attempt(hold, () =>
    locks.withLock(key, brief, { wait: hold.wait }).catch((error) => {
      if (!hold.entered || error.code !== 'LOCK_LOST') throw error;
      hold.outcome = 'lost';
    }),
  );
  return hold.entered ? [hold] : [];
}

/** Makes up for what an outage cost, so the number of grants is steady, and they are densest just after a fault. */
async function keepPace(locks, kind, random, { period, since, granted }, running) {
  const periods = () => Math.floor(now() / period) - Math.floor(since / period);
  for (; running(); await sleep(BEAT + 1 - (now() % BEAT))) {
    if (granted + SHORT.keys > periods() * SHORT.keys) continue;
    const length = random.between(1, 15);
    const holds = (await Promise.all(KEYS[kind].map((key) => holdBriefly(locks, kind, key, length)))).flat();
    granted += holds.length;
    report('held', { holds });
  }
}

module.exports = { keepPace };

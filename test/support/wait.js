const { setTimeout: sleep } = require('node:timers/promises');

/** Milliseconds on the machine's monotonic clock, so readings from different processes compare. */
const now = () => Number(process.hrtime.bigint() / 1000n) / 1000;

/** Polls until `check` gives something truthy, and gives that. A check that throws counts as "not yet". */
async function until(check, what = String(check), timeout = 30_000) {
  const deadline = now() + timeout;
  let cause;
  do {
    try {
      const value = await check();
      if (value) return value;
    } catch (error) {
      cause = error;
    }
    await sleep(20);
  } while (now() < deadline);
  throw new Error(`Waited ${timeout} ms for: ${what}`, { cause });
}

module.exports = { now, sleep, until };

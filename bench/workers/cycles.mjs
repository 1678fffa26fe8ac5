// One process of one contender, taking and releasing locks as fast as it can.
import { setTimeout as sleep } from 'node:timers/promises';
import { now } from '../../test/support/wait.js';
import { contenders } from '../contenders.mjs';
import { withTransactionPackages } from './packages.mjs';
import { connect, meter, serve } from './serve.mjs';

let withLock;
let prefix;
const nothing = async () => {};
const together = (callers, loop) => Promise.all(Array.from({ length: callers }, (_, i) => loop(i)));

serve({
  async open({ name, address, load }) {
    const open = load.endsWith('-packages') ? withTransactionPackages : contenders[name];
    withLock = await open(await connect(address));
    prefix = `${load}:${name}:`;
  },

  /** Every caller has a key of its own. */
  async apart({ callers, seconds }) {
    const result = { done: 0, gaveUp: 0 };
    const used = meter();
    const end = performance.now() + seconds * 1000;
    await together(callers, async (caller) => {
      const key = prefix + caller;
      while (performance.now() < end) {
        try {
          await withLock(key, nothing);
          result.done++;
        } catch (error) {
          result.gaveUp++;
          result.reason = error.message;
        }
      }
    });
    return { ...result, ...used() };
  },

  async repeat(calls) {
    for (let call = 0; call < calls; call++) await withLock(`${prefix}0`, nothing);
  },

  /** All callers want one key. They join at random before `from`, and start no call after `until`. */
  async contend({ callers, hold, from, until }) {
    const result = { done: 0, gaveUp: 0, waits: [], holds: [] };
    const used = meter();
    result.turns = await together(callers, async () => {
      // Callers that began in step would poll in step, which no real traffic does.
      await sleep(Math.max(0, Math.random() * (from - now())));
      let turns = 0;
      while (now() < until) {
        const asked = now();
        let entered;
        try {
          await withLock(`${prefix}hot`, async () => {
            entered = now();
            if (hold) await sleep(hold);
            result.holds.push([entered, now()]);
          });
          result.done++;
          if (entered >= from && entered < until) turns++;
        } catch (error) {
          result.gaveUp++;
          result.reason = error.message;
        }
        // Waits that end in giving up, or after the round, count too: they are the longest.
        const waitEnded = entered ?? now();
        if (waitEnded >= from) result.waits.push(waitEnded - asked);
      }
      return turns;
    });
    return { ...result, ...used() };
  },
});

// One process that paces its calls, together with the others.
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import { now } from '../../test/support/wait.js';
import { openLocks, OURS } from '../contenders.mjs';
import { connect, meter, serve } from './serve.mjs';

const require = createRequire(import.meta.url);

/** Each gives, for a key and its terms, the function that runs work in its turn. `limit` is for a second. */
const pacers = {
  async [OURS](redis) {
    const locks = await openLocks(redis);
    return (key, { limit, concurrency }) => {
      const options = { concurrency, limits: limit && { requests: { limit, per: 1000 } } };
      return (work) => locks.pace(key, work, options);
    };
  },
  bottleneck(client) {
    const Bottleneck = require('bottleneck');
    const connection = new Bottleneck.IORedisConnection({ client });
    return async (id, { limit, concurrency }) => {
      const reservoir = limit && {
        reservoir: limit,
        reservoirRefreshAmount: limit,
        reservoirRefreshInterval: 1000,
      };
      // Its reservoir is refilled only on a heartbeat or a request, and by default it would idle for up to 5 s.
      const limiter = new Bottleneck({
        id,
        connection,
        heartbeatInterval: 100,
        maxConcurrent: concurrency,
        ...reservoir,
      });
      await limiter.ready();
      return (work) => limiter.schedule(work);
    };
  },
};

let pacerFor;
let inTurn;

serve({
  async open({ name, address }) {
    pacerFor = await pacers[name](await connect(address));
  },

  async prepare({ key, terms }) {
    inTurn = await pacerFor(key, terms);
  },

  /** A caller begins at each of `starts`, and asks again as soon as its call has ended. Gives when each call asked, and when it started. */
  async call({ starts, hold, until }) {
    const result = { calls: [], gaveUp: 0 };
    const used = meter();
    async function caller(start) {
      await sleep(start - now());
      while (now() < until) {
        const asked = now();
        const work = async () => {
          result.calls.push({ asked, started: now() });
          if (hold) await sleep(hold);
        };
        await inTurn(work).catch((error) => {
          result.gaveUp++;
          result.reason = error.message;
        });
      }
    }
    await Promise.all(starts.map(caller));
    return { ...result, ...used() };
  },
});

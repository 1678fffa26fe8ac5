// `pace` beside Bottleneck in its clustered mode.
import { randomUUID } from 'node:crypto';
import { now } from '../../test/support/wait.js';
import { callAll } from '../child.mjs';
import { OURS } from '../contenders.mjs';
import { rateAgainst } from '../report/ratios.mjs';
import { quantile, sum } from '../report/stats.mjs';

/** Milliseconds between one caller's first call and the next's. */
const STAGGER = 2;

/** For each call, by how many places it started away from the order in which the calls asked. */
function displacements(byStart) {
  const byAsking = new Map(byStart.toSorted((a, b) => a.asked - b.asked).map((call, place) => [call, place]));
  return byStart.map((call, place) => Math.abs(place - byAsking.get(call)));
}

/** The most calls that started within any one second. */
function busiestSecond(byStart) {
  let [first, most] = [0, 0];
  for (const [last, { started }] of byStart.entries()) {
    while (byStart[first].started <= started - 1000) first++;
    most = Math.max(most, last - first + 1);
  }
  return most;
}

async function paced(workers, seconds, { terms, callers, hold }) {
  await callAll(workers, 'prepare', { key: randomUUID(), terms });
  const from = now() + 50;
  const until = from + seconds * 1000;
  // Callers begin one after the other. Calls that two processes make in the same instant have no order to keep.
  const startsOf = (index) =>
    Array.from({ length: callers }, (_, caller) => from + (caller * workers.length + index) * STAGGER);
  const parts = await Promise.all(
    workers.map((worker, index) => worker.call('call', { starts: startsOf(index), hold, until })),
  );
  const all = (field) => parts.flatMap((part) => part[field]);
  const byStart = all('calls').sort((a, b) => a.started - b.started);
  const moved = displacements(byStart);
  // Timed between calls that are a whole number of limits apart, so that where the round ends in a window is no matter.
  const inRound = byStart.filter(({ started }) => started < until).length - 1;
  const counted = inRound - (inRound % (terms.limit ?? 1));
  const rate = (counted * 1000) / (byStart[counted].started - byStart[0].started);
  return {
    rate,
    share: rate / terms.limit,
    busiest: busiestSecond(byStart),
    movedP99: quantile(moved, 0.99),
    movedMax: quantile(moved, 1),
    done: byStart.length,
    requests: sum(all('requests')),
    gaveUp: sum(all('gaveUp')),
    reason: all('reason').find(Boolean),
  };
}

const load = (name, title, settings, seconds) => ({
  name,
  title,
  note:
    'A call has moved by the difference between its place in the order of asking and in the order of starting. ' +
    "Bottleneck's `heartbeatInterval` is 100 ms, since with its default it refills only every 5 s.",
  topology: 'single',
  worker: 'pace',
  processes: 2,
  entries: [OURS, 'bottleneck'],
  rounds: 3,
  // Release 0.2.0 has no `pace`, and a short round would not fill a window.
  pairs: 0,
  seconds,
  warmUp: 2,
  async round({ workers, redis, seconds }) {
    const result = await redis.watch(() => paced(workers, seconds, settings));
    const { requests, redisCpu, done } = result;
    return { ...result, requestsEach: requests / done, redisCpuEach: redisCpu / done };
  },
  columns: {
    rate: 'Calls/s',
    ...(settings.terms.limit && { share: 'Share of the limit', busiest: 'Most in any second' }),
    movedP99: 'Places moved, p99',
    movedMax: 'Places moved, most',
    requestsEach: 'Redis requests each',
    redisCpuEach: 'Redis CPU, µs each',
    gaveUp: 'Gave up',
  },
  ratios: (rows) => rateAgainst(rows, ['bottleneck']),
});

export const paceLoads = [
  load(
    'pace',
    'pace, 2 processes of 32 callers, 8 at once, no hold',
    { terms: { concurrency: 8 }, callers: 32 },
    2,
  ),
  load(
    'pace-limited',
    'pace, 2 processes of 32 callers, 100 a second and 8 at once, 20 ms hold',
    { terms: { limit: 100, concurrency: 8 }, callers: 32, hold: 20 },
    5,
  ),
];

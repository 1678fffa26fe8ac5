// The loads on which we run beside the peers. measure.mjs says what a load is made of.
import { now } from '../test/support/wait.js';
import { callAll } from './child.mjs';
import { contenders, labelOf, OURS } from './contenders.mjs';
import { requestFor } from './http-load.mjs';
import { jain, overlaps, quantile, sum } from './stats.mjs';
import { atLeast, atMost, middle, rateAgainst, worst } from './targets.mjs';

const everyone = Object.keys(contenders);
const peers = everyone.filter((name) => name !== OURS);
const libraries = peers.filter((name) => name !== 'set-nx');

const costColumns = {
  requestsEach: 'Redis requests each',
  redisCpuEach: 'Redis CPU, µs each',
  nodeCpuEach: 'Node CPU, µs each',
  scriptMax: 'Longest script, ms',
  gaveUp: 'Gave up',
};

function withCosts(result) {
  const { done, seconds, requests, redisCpu, nodeCpu, reason } = result;
  if (!done) throw new Error(`No call succeeded: ${reason}`);
  const each = { requestsEach: requests / done, redisCpuEach: redisCpu / done, nodeCpuEach: nodeCpu / done };
  return { rate: done / seconds, ...each, ...result };
}

const where = {
  single: '',
  delay: ', 1 ms of network delay',
  replica: ', with a replica',
  cluster: ', Cluster of three shards',
};

const apart = (name, title, callers, limit) => (topology) => ({
  name: topology === 'single' ? name : `${name}-${topology}`,
  title: title + where[topology],
  topology,
  worker: 'cycles',
  entries: everyone,
  ...(topology === 'single' ? { rounds: 5, seconds: 1 } : { rounds: 3, seconds: 0.6 }),
  warmUp: 1,
  round: async ({ workers: [worker], redis, seconds }) =>
    withCosts(await redis.watch(() => worker.call('apart', { callers, seconds }))),
  columns: { rate: 'Cycles/s', ...costColumns },
  targets: (rows) => [
    ...rateAgainst(rows, peers, 'the best peer', topology === 'single' && limit),
    ...rateAgainst(rows, libraries, 'the best library'),
  ],
});
const serial = apart('serial', 'One caller', 1, 0.8);
const parallel = apart('parallel', '256 callers, a key each', 256, 2.5);

/** Callers join over this many milliseconds before a round, which is more than any peer's retry delay. */
const RAMP = 300;

async function contend(workers, hold, seconds) {
  const from = now() + RAMP;
  const parts = await callAll(workers, 'contend', { callers: 16, hold, from, until: from + seconds * 1000 });
  const all = (field) => parts.flatMap((part) => part[field]);
  const [turns, waits] = [all('turns'), all('waits')];
  return {
    ...Object.fromEntries(['done', 'gaveUp', 'requests', 'nodeCpu'].map((field) => [field, sum(all(field))])),
    reason: all('reason').find(Boolean),
    rate: sum(turns) / seconds,
    waitP99: quantile(waits, 0.99),
    waitMax: quantile(waits, 1),
    fairness: jain(turns),
    starved: turns.filter((count) => count === 0).length,
    overlaps: overlaps(all('holds')),
  };
}

const contended = (name, hold, seconds, targets) => ({
  name,
  title: `4 processes of 16 callers, one key, ${hold ? `${hold} ms` : 'no'} hold`,
  note:
    'A starved caller had no turn in a round. Nobody asks again once a round is over, ' +
    'so the length of a round limits the waits of a lock that starves its callers.',
  topology: 'single',
  worker: 'cycles',
  processes: 4,
  entries: everyone,
  rounds: 3,
  seconds,
  warmUp: 3,
  // The warm-up has no hold, or it would have too few turns to warm anything.
  round: async ({ workers, redis, seconds, warming }) =>
    withCosts(await redis.watch(() => contend(workers, warming ? 0 : hold, seconds))),
  columns: {
    rate: 'Turns/s',
    waitP99: 'p99 wait, ms',
    waitMax: 'Longest wait, ms',
    fairness: 'Jain fairness',
    starved: 'Starved, of 64',
    ...costColumns,
  },
  targets: (rows) =>
    rows[OURS] ? [...targets(rows), atMost('Holders that overlapped', worst(rows[OURS], 'overlaps'), 0)] : [],
});

function withHold(rows) {
  const p99 = (name) => middle(rows[name], 'waitP99');
  const shortest = peers.filter((name) => rows[name]).sort((a, b) => p99(a) - p99(b));
  return [
    ...rateAgainst(rows, peers, 'the best peer', 0.97),
    ...shortest
      .slice(0, 1)
      .map((name) =>
        atLeast(`Best p99 wait of a peer (${labelOf(name)}) over ours`, p99(name) / p99(OURS), 5),
      ),
    atLeast('Jain fairness', middle(rows[OURS], 'fairness'), 0.98),
    atMost('Redis requests a turn', middle(rows[OURS], 'requestsEach'), 3),
  ];
}

function withoutHold(rows) {
  const fair = peers.filter((name) => rows[name] && middle(rows[name], 'starved') === 0);
  return [
    ...rateAgainst(rows, peers, 'the best peer', 1),
    ...rateAgainst(rows, fair, 'the best peer that starved nobody'),
    atMost('Starved callers, in the worst round', worst(rows[OURS], 'starved'), 0),
  ];
}

async function overHttp(worker, seconds) {
  const answers = await requestFor(seconds, await worker.call('begin'), 64);
  return { ...(await worker.call('end')), ...answers };
}

const http = (name, platform) => ({
  name,
  title: `@Locked on ${platform}, 64 connections, a key for each request`,
  topology: 'single',
  worker: 'http',
  entries: [OURS, 'nest-redlock', 'with-lock', 'interceptor', 'unlocked'],
  rounds: 5,
  seconds: 1,
  warmUp: 3,
  round: async ({ workers: [worker], redis, seconds }) =>
    withCosts(await redis.watch(() => overHttp(worker, seconds))),
  columns: { rate: 'Requests/s', ...costColumns },
  targets: (rows) => [
    ...rateAgainst(rows, ['nest-redlock'], '', 1),
    ...['unlocked', 'interceptor', 'with-lock'].flatMap((other) => rateAgainst(rows, [other])),
  ],
});

export const loads = [
  serial('single'),
  parallel('single'),
  contended('contended', 5, 4, withHold),
  contended('contended-nohold', 0, 1.5, withoutHold),
  http('express', 'Express'),
  http('fastify', 'Fastify'),
  ...['delay', 'replica', 'cluster'].flatMap((topology) => [serial(topology), parallel(topology)]),
];

// The loads on which we run beside the peers. measure.mjs says what a load is made of.
import { now } from '../../test/support/wait.js';
import { callAll } from '../child.mjs';
import { contenders, OURS } from '../contenders.mjs';
import { requestFor } from './http-load.mjs';
import { paceLoads } from './pace.mjs';
import { rateAgainst, starvedNobody } from '../report/ratios.mjs';
import { jain, overlaps, quantile, sum } from '../report/stats.mjs';

const everyone = Object.keys(contenders).filter((name) => name !== 'bare-queue');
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

const limitColumns = { limit: 'Physical limit', share: 'Share of it' };
const withLimit = (result, limit) => ({ ...result, limit, share: result.rate / limit });

const where = {
  single: '',
  delay: ', 1 ms of delay',
  replica: ', with a replica',
  cluster: ', Cluster of three shards',
};

const apart = (name, title, callers) => (topology) => ({
  name: topology === 'single' ? name : `${name}-${topology}`,
  title: title + where[topology],
  topology,
  worker: 'cycles',
  entries: everyone,
  ...(['single', 'delay'].includes(topology) ? { rounds: 5, seconds: 1 } : { rounds: 3, seconds: 0.6 }),
  note:
    topology === 'delay' ? 'The physical limit is two round trips for each cycle of each caller.' : undefined,
  warmUp: 2,
  async round({ workers: [worker], redis, seconds }) {
    const result = withCosts(await redis.watch(() => worker.call('apart', { callers, seconds })));
    return withLimit(result, (callers * 1000) / (2 * redis.ping));
  },
  columns: { rate: 'Cycles/s', ...(topology === 'delay' && limitColumns), ...costColumns },
  ratios: (rows) => [
    ...rateAgainst(rows, peers, 'the best peer'),
    ...rateAgainst(rows, libraries, 'the best library'),
  ],
});
const serial = apart('serial', 'One caller', 1);
const parallel = apart('parallel', '256 callers, a key each', 256);

const withPackages = (load) => ({
  ...load,
  name: `${load.name}-packages`,
  title: `${load.title}, outside the transactions of three packages`,
  entries: [OURS],
  ratios: () => [],
});

const COLD_CALLS = 2000;

const cold = {
  ...serial('delay'),
  name: 'cold-delay',
  title: `One caller in a new process, after ${COLD_CALLS} calls${where.delay}`,
  cold: true,
  pairs: 3,
  rounds: 3,
  async round(setting) {
    await setting.redis.delayed(false);
    await setting.workers[0].call('repeat', COLD_CALLS);
    await setting.redis.delayed(true);
    return serial('delay').round(setting);
  },
};

/** Callers join over this many milliseconds before a round, which is more than any peer's retry delay. */
const RAMP = 300;

async function contend(workers, callers, hold, seconds) {
  const from = now() + RAMP;
  const parts = await callAll(workers, 'contend', { callers, hold, from, until: from + seconds * 1000 });
  const all = (field) => parts.flatMap((part) => part[field]);
  const [turns, waits, holds] = [all('turns'), all('waits'), all('holds')];
  return {
    ...Object.fromEntries(['done', 'gaveUp', 'requests', 'nodeCpu'].map((field) => [field, sum(all(field))])),
    reason: all('reason').find(Boolean),
    rate: sum(turns) / seconds,
    waitP99: quantile(waits, 0.99),
    waitMax: quantile(waits, 1),
    fairness: jain(turns),
    starved: turns.filter((count) => count === 0).length,
    overlaps: overlaps(holds),
    hold: sum(holds.map(([from, to]) => to - from)) / holds.length,
  };
}

const contended = (
  name,
  { topology = 'single', processes = 4, callers = 16, hold, seconds, rounds = 3 },
) => ({
  name,
  title: `${processes} processes of ${callers} callers, one key, ${hold ? `${hold} ms` : 'no'} hold${where[topology]}`,
  note:
    'A starved caller had no turn in a round. Nobody asks again once a round is over, ' +
    'so the length of a round limits the waits of a lock that starves its callers.' +
    (hold ? ' The physical limit is one round trip for each turn, plus the hold as its timer made it.' : ''),
  topology,
  worker: 'cycles',
  processes,
  entries: [...everyone, 'bare-queue'],
  rounds,
  seconds,
  // The processes share the turns, so Node takes this long to compile the code of each.
  warmUp: 10,
  async round({ workers, redis, seconds, warming }) {
    // The warm-up has no hold, or it would have too few turns to warm anything.
    const result = withCosts(await redis.watch(() => contend(workers, callers, warming ? 0 : hold, seconds)));
    return withLimit(result, 1000 / (redis.ping + result.hold));
  },
  columns: {
    rate: 'Turns/s',
    ...(hold && { hold: 'Hold, ms', ...limitColumns }),
    waitP99: 'p99 wait, ms',
    waitMax: 'Longest wait, ms',
    fairness: 'Jain fairness',
    starved: `Starved, of ${processes * callers}`,
    overlaps: 'Overlaps',
    ...costColumns,
  },
  totals: ['overlaps'],
  ratios: (rows) => [
    ...rateAgainst(rows, peers, 'the best peer'),
    ...rateAgainst(rows, starvedNobody(rows, peers), 'the best peer that starved nobody'),
    ...rateAgainst(rows, ['bare-queue']),
  ],
});

const rateLimit = {
  name: 'rate-limit',
  title: 'rateLimit, 256 callers',
  note: 'They go round 10,000 keys that allow 100 calls a second. Our window slides, and that of the peer is fixed.',
  topology: 'single',
  worker: 'rate-limit',
  entries: [OURS, 'rate-limiter-flexible'],
  rounds: 5,
  seconds: 2,
  warmUp: 2,
  round: async ({ workers: [worker], redis, seconds }) =>
    withCosts(await redis.watch(() => worker.call('count', { callers: 256, seconds }))),
  columns: { rate: 'Calls/s', ...costColumns },
  ratios: (rows) => rateAgainst(rows, ['rate-limiter-flexible']),
};

async function overHttp(worker, seconds, kind, connections = 64) {
  const answers = await requestFor(seconds, await worker.call('begin'), connections, kind);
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
  warmUp: 5,
  round: async ({ workers: [worker], redis, seconds }) =>
    withCosts(await redis.watch(() => overHttp(worker, seconds, 'get'))),
  columns: { rate: 'Requests/s', ...costColumns },
  ratios: (rows) =>
    ['nest-redlock', 'unlocked', 'interceptor', 'with-lock'].flatMap((other) => rateAgainst(rows, [other])),
});

const idempotent = (platform, kind) => ({
  name: `idempotent-${kind}-${platform.toLowerCase()}`,
  title: `@Idempotent on ${platform}, 64 connections, ${kind === 'first' ? 'first runs' : 'replays'}`,
  topology: 'single',
  worker: 'http',
  entries: [OURS, 'node-idempotency'],
  rounds: 5,
  seconds: 1,
  warmUp: 5,
  round: async ({ workers: [worker], redis, seconds }) =>
    withCosts(await redis.watch(() => overHttp(worker, seconds, kind))),
  // The peer's client is not ioredis, so its requests are not counted.
  columns: { rate: 'Requests/s', ...Object.fromEntries(Object.entries(costColumns).slice(1)) },
  ratios: (rows) => rateAgainst(rows, ['node-idempotency']),
});

/** How long one call takes, for a lone caller. `route` is the kind of request, for a call that is made over HTTP. */
const latency = (name, title, others, route) => ({
  name,
  title: `${title}, one caller${where.delay}`,
  topology: 'delay',
  worker: route ? 'http' : 'calls',
  entries: [OURS, ...others],
  rounds: 3,
  seconds: 1,
  warmUp: 2,
  async round({ workers: [worker], redis, seconds }) {
    const run = () => (route ? overHttp(worker, seconds, route, 1) : worker.call('repeat', { seconds }));
    const result = withCosts(await redis.watch(run));
    return { ...result, latency: 1000 / result.rate };
  },
  columns: { latency: 'Mean time, ms', ...Object.fromEntries(Object.entries(costColumns).slice(1)) },
  ratios: (rows) => rateAgainst(rows, others),
});

export const loads = [
  serial('delay'),
  cold,
  latency('two-keys-delay', 'Two free keys', ['redlock']),
  latency('twenty-keys-delay', 'Twenty free keys', ['redlock']),
  latency('idempotent-first-delay-fastify', 'A first idempotent run', ['node-idempotency'], 'first'),
  latency('idempotent-replay-delay-fastify', 'A replay', ['node-idempotency'], 'replay'),
  latency('idempotent-locked-delay-fastify', '@Idempotent with @Locked', ['node-idempotency'], 'first'),
  latency('job-delay', 'A run-once job', []),
  latency('three-limits-delay', 'Three rate limits', ['rate-limiter-flexible']),
  contended('few-delay', { topology: 'delay', processes: 2, callers: 2, hold: 1, seconds: 2, rounds: 5 }),
  contended('contended-delay', { topology: 'delay', hold: 1, seconds: 2, rounds: 5 }),
  parallel('delay'),
  serial('single'),
  parallel('single'),
  withPackages(serial('single')),
  withPackages(parallel('single')),
  contended('contended', { hold: 5, seconds: 4 }),
  { ...contended('contended-nohold', { hold: 0, seconds: 1.5 }), sets: 9, pairs: 11 },
  rateLimit,
  ...paceLoads,
  http('express', 'Express'),
  http('fastify', 'Fastify'),
  ...['Express', 'Fastify'].flatMap((platform) => [
    idempotent(platform, 'first'),
    idempotent(platform, 'replay'),
  ]),
  ...['replica', 'cluster'].flatMap((topology) => [serial(topology), parallel(topology)]),
];

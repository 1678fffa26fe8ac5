// Our library alone, while Redis restarts or fails over.
import { startCluster, startRedis, startSentinel } from '../../test/support/servers/index.js';
import { now, sleep, until } from '../../test/support/wait.js';
import { callAll } from '../child.mjs';
import { format, median, sum } from '../report/stats.mjs';

const EVENTS = {
  sentinel: {
    label: 'Planned Sentinel failover',
    start: startSentinel,
    strike: (group) => group.failover(),
  },
  cluster: {
    label: 'Planned Cluster failover',
    start: startCluster,
    async strike(cluster) {
      const replica = await cluster.replicaOf(await cluster.primaryOf('lock:order:0'));
      await replica.client.cluster('FAILOVER');
      await until(async () => (await replica.info('replication')).role === 'master', 'the failover');
    },
  },
  restart: {
    label: 'Empty restart, 1 s down',
    start: startRedis,
    async strike(server) {
      await server.kill();
      await sleep(1000);
      await server.start();
    },
  },
};

/** Each round has new servers, so that none is still recovering from the round before. */
async function underLoad({ start, strike }, workers, seconds) {
  const topology = await start();
  try {
    await callAll(workers, 'begin', topology.lockOptions);
    // At any point between two heartbeats.
    await sleep(2000 + Math.random() * 1000);
    await strike(topology);
    await sleep(seconds * 1000);
    const parts = await callAll(workers, 'end');
    const all = (field) => parts.map((part) => part[field]);
    const totals = ['done', 'unavailable', 'busy', 'lost'].map((field) => [field, sum(all(field))]);
    return { ...Object.fromEntries(totals), pause: Math.max(...all('pause')) };
  } finally {
    await topology.stop();
  }
}

export const pauses = {
  name: 'pauses',
  title: 'Failovers and a restart under steady load',
  note:
    'Three processes have 16 callers each on 16 shared keys, with a 5 ms hold and a 20 ms rest, and each holds 16 more ' +
    "locks throughout. A round goes on for its length after the event. The pause is the longest time between one caller's " +
    'turns, so it includes the outage itself.',
  alone: { heading: 'Event', label: (entry) => EVENTS[entry].label },
  topology: 'single',
  worker: 'steady',
  processes: 3,
  entries: Object.keys(EVENTS),
  rounds: 3,
  // Longer than a lease, and than the Sentinels take to demote the old primary.
  seconds: 15,
  warmUp: 0,
  round: ({ entry, workers, seconds, warming }) => warming || underLoad(EVENTS[entry], workers, seconds),
  columns: { pause: 'Pause, ms', unavailable: '503s', busy: '409s', lost: 'Lost locks', done: 'Turns' },
  totals: ['unavailable', 'busy', 'lost'],
};

const JOINS = 10;

async function crowd(size, workers, redis, seconds) {
  await callAll(workers, 'start', size / workers.length);
  const idle = await redis.watch(async () => ({ parts: await callAll(workers, 'idle', seconds) }));
  const used = (field) => sum(idle.parts.map((part) => part[field] / part.seconds)) / size;

  const joins = [];
  while (joins.length < JOINS) joins.push(await workers[0].call('join'));

  await callAll(workers, 'hold');
  await redis.restart();
  const back = now();
  const recovery = await redis.watch(async () => ({ served: (await callAll(workers, 'lock')).flat() }));
  return {
    idleRequests: used('requests'),
    idleRedis: idle.redisCpu / seconds / size,
    idleNode: used('nodeCpu'),
    join: median(joins),
    pause: Math.max(...recovery.served) - back,
    lost: sum(await callAll(workers, 'stop')),
    scriptMax: Math.max(idle.scriptMax, recovery.scriptMax),
  };
}

export const instances = {
  name: 'instances',
  title: 'Instances on one Redis',
  note:
    'They share two processes, and idle for the length of the round. One more joins, up to its first lock. Then each ' +
    "holds a lock while Redis restarts empty; the pause is from Redis's return until every one has got another.",
  growth: true,
  alone: { heading: 'Instances', label: (entry) => format(Number(entry)) },
  topology: 'single',
  worker: 'instances',
  processes: 2,
  entries: ['50', '500'],
  rounds: 1,
  seconds: 10,
  warmUp: 0,
  round: ({ entry, workers, redis, seconds, warming }) =>
    warming || crowd(Number(entry), workers, redis, seconds),
  columns: {
    idleRequests: 'Idle requests/s each',
    idleRedis: 'Idle Redis CPU, µs/s each',
    idleNode: 'Idle Node CPU, µs/s each',
    join: 'Join, ms',
    pause: 'Pause after a restart, ms',
    lost: 'Lost',
    scriptMax: 'Longest script, ms',
  },
};

const FLEET = 12;

async function restartOften(count, workers, redis) {
  await callAll(workers, 'start', FLEET / workers.length);
  await callAll(workers, 'hold');
  const pauses = [];
  while (pauses.length < count) {
    // At any point between two heartbeats, and at times straight after a quiet period.
    await sleep(Math.random() ** 3 * 1000);
    await redis.restart();
    const back = now();
    pauses.push(Math.max(...(await callAll(workers, 'lock')).flat()) - back);
  }
  return {
    pause: median(pauses),
    pauseMax: Math.max(...pauses),
    long: pauses.filter((pause) => pause > 3000).length,
    lost: sum(await callAll(workers, 'stop')),
  };
}

export const restarts = {
  name: 'restarts',
  title: 'Restart after restart',
  note:
    'Twelve instances in four processes each hold a lock throughout, while Redis restarts empty again and again. A ' +
    "pause is from Redis's return until every instance has got another lock.",
  growth: true,
  alone: { heading: 'Restarts', label: (entry) => entry },
  topology: 'single',
  worker: 'instances',
  processes: 4,
  entries: ['200'],
  rounds: 1,
  seconds: 1,
  warmUp: 0,
  round: ({ entry, workers, redis, warming }) => warming || restartOften(Number(entry), workers, redis),
  columns: {
    pause: 'Median pause, ms',
    pauseMax: 'Longest pause, ms',
    long: 'Pauses over 3 s',
    lost: 'Lost',
  },
};

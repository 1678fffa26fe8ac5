// Our library alone, at a usual size and at ten times that. workers/growth.mjs and stored.mjs do the work.
import { format } from '../report/stats.mjs';

const scriptColumns = { scriptP99: 'p99 script, ms', scriptMax: 'Longest script, ms' };

const growth = ({ name, heading, sizes, columns, ...load }) => ({
  name,
  growth: true,
  alone: { heading, label: (entry) => format(Number(entry)) },
  topology: 'single',
  worker: 'growth',
  entries: sizes.map(String),
  rounds: 1,
  warmUp: 0,
  ...load,
  round: ({ entry, workers: [worker], redis, seconds, warming }) =>
    warming ? worker.call('warmUp') : redis.watch(() => worker.call(name, { size: Number(entry), seconds })),
  columns: { ...columns, ...scriptColumns },
});

const stored = (load) =>
  growth({
    ...load,
    note: `${load.note} Redis runs under volatile-lru, so the library deletes them, and they all end at once. Memory includes the index of names.`,
    worker: 'stored',
    sizes: [100_000, 1_000_000],
    columns: {
      stored: 'Stored at once',
      bytes: 'Redis memory, bytes each',
      storeRedis: 'Redis CPU of a call, µs',
      goneAfter: 'All gone after, s',
      sweepRedis: 'Redis CPU of clean-up, µs each',
      sweepNode: 'Node CPU of clean-up, µs each',
      scriptCpuMax: 'Longest script, ms of CPU',
    },
  });

export const growthLoads = [
  growth({
    name: 'held',
    title: 'Locks held by one process',
    note: 'They are taken with `acquire`, 256 at a time, and held for the length of the round. A lease is 10 s.',
    heading: 'Locks',
    sizes: [10_000, 100_000],
    seconds: 12,
    columns: {
      acquire: 'Acquire, µs',
      release: 'Release, µs',
      heap: 'Heap, bytes each',
      heapWithSignal: 'With `signal` read',
      requestRate: 'Redis requests/s',
      redisLoad: 'Redis CPU, µs/s each',
      nodeLoad: 'Node CPU, µs/s each',
      lost: 'Lost',
    },
  }),
  growth({
    name: 'waiters',
    title: 'Waiters on one key',
    note: 'They wait for the length of the round. Then 200 cancel, one by one, and the rest take their turns.',
    heading: 'Waiters',
    sizes: [1000, 10_000],
    seconds: 7,
    columns: {
      handOff: 'Hand-off, µs',
      handOffRedis: 'Redis CPU of a hand-off, µs',
      cancel: 'Cancellation, µs',
      cancelRedis: 'Redis CPU of a cancellation, µs',
      requestRate: 'Redis requests/s, waiting',
      redisLoad: 'Redis CPU, ms/s, waiting',
      outOfOrder: 'Turns out of order',
    },
  }),
  growth({
    name: 'readers',
    title: 'Readers on one key',
    note: 'With all of them inside, one more enters and leaves 200 times. Then all queue behind a writer, who leaves.',
    heading: 'Readers',
    sizes: [100, 1000],
    rounds: 5,
    columns: {
      cycle: 'Cycle, µs',
      cycleRedis: 'Redis CPU of a cycle, µs',
      admit: 'Admission after a writer, µs each',
      release: 'Release of all, µs each',
    },
  }),
  growth({
    name: 'million',
    title: 'Cycles over distinct keys',
    note: 'There are 256 callers.',
    heading: 'Cycles',
    sizes: [100_000, 1_000_000],
    columns: {
      cycle: 'Cycle, µs',
      heap: 'Heap left, KB',
      keys: 'Keys left',
    },
  }),
  growth({
    name: 'overload',
    title: 'Pending claims past the limit',
    note: 'Claims queue on 1,000 held keys until one is refused. Then the keys are released.',
    heading: 'Claims at most',
    sizes: [1_000_000],
    columns: {
      accepted: 'Accepted',
      heap: 'Heap, bytes each',
      refusal: 'Refusal, µs',
      failed: 'Accepted but failed',
    },
  }),
  stored({
    name: 'results',
    title: 'Remembered results',
    note: '256 callers of `idempotent` each give a small object.',
    heading: 'Results',
  }),
  stored({
    name: 'rate-keys',
    title: 'Rate-limit keys',
    note: '256 callers of `rateLimit` count one call on each key.',
    heading: 'Keys',
  }),
];

// Our library alone, at a usual size and at ten times that. workers/growth.mjs does the work.
import { atLeast, atMost, middle, worst } from './targets.mjs';

/** Ten times the size may cost this much more for each operation, and still count as flat. */
const FLAT = 2;

const scriptColumns = { scriptP99: 'p99 script, ms', scriptMax: 'Longest script, ms' };

const growth = ({ name, sizes, columns, flat = [], targets, ...load }) => ({
  name,
  topology: 'single',
  worker: 'growth',
  entries: sizes.map(String),
  rounds: 1,
  warmUp: 0,
  ...load,
  round: ({ entry, workers: [worker], redis, seconds, warming }) =>
    warming ? worker.call('warmUp') : redis.watch(() => worker.call(name, { size: Number(entry), seconds })),
  columns: { ...columns, ...scriptColumns },
  targets(rows) {
    const [usual, large] = sizes.map((size) => rows[size]);
    const all = Object.values(rows).flat();
    return [
      ...targets(all),
      ...flat.map((field) =>
        atMost(`${columns[field]}: large over usual`, middle(large, field) / middle(usual, field), FLAT),
      ),
      atMost('Longest script, ms', middle(large ?? usual, 'scriptMax'), 5),
    ];
  },
});

export const growthLoads = [
  growth({
    name: 'held',
    title: 'Locks held by one process',
    note: 'They are taken with `acquire`, 256 at a time, and held for the length of the round. A lease is 10 s.',
    growth: 'Locks',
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
    flat: ['acquire', 'release', 'redisLoad', 'nodeLoad'],
    targets: (all) => [
      atMost('Locks lost', worst(all, 'lost'), 0),
      atMost('Heap for each, with `signal` read, bytes', worst(all, 'heapWithSignal'), 2048),
      atMost('Redis requests for each lock in a lease', worst(all, 'requestsPerLease'), 0.1),
    ],
  }),
  growth({
    name: 'waiters',
    title: 'Waiters on one key',
    note: 'They wait for the length of the round. Then 200 cancel, one by one, and the rest take their turns.',
    growth: 'Waiters',
    sizes: [1000, 10_000],
    seconds: 7,
    columns: {
      handOff: 'Hand-off, µs',
      handOffRedis: 'Redis CPU of a hand-off, µs',
      cancel: 'Cancellation, µs',
      cancelRedis: 'Redis CPU of a cancellation, µs',
      requestRate: 'Redis requests/s, waiting',
      redisLoad: 'Redis CPU, ms/s, waiting',
    },
    flat: ['handOff', 'handOffRedis', 'cancel', 'cancelRedis'],
    targets: (all) => [atMost('Turns out of order', worst(all, 'outOfOrder'), 0)],
  }),
  growth({
    name: 'readers',
    title: 'Readers on one key',
    note: 'With all of them inside, one more enters and leaves 200 times. Then all queue behind a writer, who leaves.',
    growth: 'Readers',
    sizes: [100, 1000],
    rounds: 5,
    columns: {
      cycle: 'Cycle, µs',
      cycleRedis: 'Redis CPU of a cycle, µs',
      admit: 'Admission after a writer, µs each',
      release: 'Release of all, µs each',
    },
    flat: ['cycle', 'cycleRedis', 'admit', 'release'],
    targets: () => [],
  }),
  growth({
    name: 'million',
    title: 'Cycles over distinct keys',
    note: 'There are 256 callers.',
    growth: 'Cycles',
    sizes: [100_000, 1_000_000],
    columns: {
      cycle: 'Cycle, µs',
      heap: 'Heap left, KB',
      keys: 'Keys left',
    },
    flat: ['cycle'],
    targets: (all) => [
      atMost('Keys left', worst(all, 'keys'), 0),
      // Less than a byte for each cycle, which leaves room for the code that V8 compiles on the way.
      atMost('Heap left, KB', worst(all, 'heap'), 976),
    ],
  }),
  growth({
    name: 'overload',
    title: 'Pending claims past the limit',
    note: 'Claims queue on 1,000 held keys until one is refused. Then the keys are released.',
    growth: 'Claims at most',
    sizes: [1_000_000],
    columns: {
      accepted: 'Accepted',
      heap: 'Heap, bytes each',
      refusal: 'Refusal, µs',
      failed: 'Accepted but failed',
    },
    targets: (all) => [
      atLeast('Claims accepted', middle(all, 'accepted'), 20_000),
      atMost('Time to a LockUnavailableError, µs', worst(all, 'refusal'), 1000),
      atMost('Accepted claims that failed', worst(all, 'failed'), 0),
    ],
  }),
];

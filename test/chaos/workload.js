// What every worker does, and what the checker therefore expects.

/** The lease. It is also the shortest quiet period. */
const TTL = 2000;
const PERMITS = 2;
const RATE = { limit: 5, per: 2000 };
const ONCE = { per: 1000 };
/**
 * A new payment is due `every` so often, and the latest `retried` of them are asked for again. A share of them,
 * `large`, has a receipt of up to `bytes`.
 */
const PAYMENTS = { every: 700, retried: 15, large: 0.15, bytes: 1_000_000 };
/** A worker owes a short hold on each key in each `period`. Three topologies at this pace keep one core busy. */
const SHORT = { keys: 32, period: 520 };

/** The keys of each kind of lock. */
const KEYS = {
  mutex: ['mutex'],
  'several keys': ['account:1', 'account:2', 'account:3'],
  'readers and writers': ['catalog'],
  leader: ['leader'],
  adopted: ['parcel'],
  // A few slots, so that they reach several shards and still go in batches.
  'short holds': Array.from({ length: SHORT.keys }, (_, index) => `{shop${index % 4}}:order:${index}`),
  permits: ['pool'],
  'run once': ['job'],
  'rate limit': ['rate'],
  // Each payment's key begins with this, so one shard has them all.
  idempotent: ['{payments}'],
};

function kindsFor({ topology, lock }) {
  if (lock === 'plain') return ['mutex'];
  const refused = topology === 'quorum' ? ['permits', 'run once', 'rate limit', 'idempotent'] : [];
  return Object.keys(KEYS).filter((kind) => !refused.includes(kind));
}

/** A quorum takes half as many short holds, since its waiters poll five servers. */
const periodFor = ({ topology }) => SHORT.period * (topology === 'quorum' ? 2 : 1);

/** The Redis key of a lock. */
const lockKey = (key) => (key === 'job' ? 'lock:run-once:job' : `lock:${key}`);

/** The Redis keys that hold counts, marks and results. */
const STATE_KEYS = {
  rate: `lock:~locked:rate:${RATE.per}:rate`,
  job: 'lock:~locked:once:job',
  results: 'lock:~locked:result:{payments}',
};

module.exports = {
  KEYS,
  kindsFor,
  lockKey,
  ONCE,
  PAYMENTS,
  periodFor,
  PERMITS,
  RATE,
  SHORT,
  STATE_KEYS,
  TTL,
};

// What every worker does, and what the checker therefore expects.

/** The lease. It is also the shortest quiet period. */
const TTL = 2000;
const PERMITS = 2;
const RATE = { limit: 5, per: 2000 };
const ONCE = { per: 1000 };

/** The keys of each kind of lock. */
const KEYS = {
  mutex: ['mutex'],
  'several keys': ['account:1', 'account:2', 'account:3'],
  'readers and writers': ['catalog'],
  leader: ['leader'],
  permits: ['pool'],
  'run once': ['job'],
  'rate limit': ['rate'],
};

function kindsFor({ topology, lock }) {
  if (lock === 'plain') return ['mutex'];
  if (topology === 'quorum') return ['mutex', 'several keys', 'readers and writers', 'leader'];
  return Object.keys(KEYS);
}

/** The Redis key of a lock. */
const lockKey = (key) => (key === 'job' ? 'lock:run-once:job' : `lock:${key}`);

/** The Redis keys that hold counts and marks. */
const STATE_KEYS = { rate: `lock:~locked:rate:${RATE.per}:rate`, job: 'lock:~locked:once:job' };

module.exports = { KEYS, kindsFor, lockKey, ONCE, PERMITS, RATE, STATE_KEYS, TTL };

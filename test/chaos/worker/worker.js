// One application instance. It takes turns on every kind of lock, and reports all that it sees to `Fleet`.
const { toModuleOptions } = require('../../support/servers');
const { now, sleep } = require('../../support/wait');
const { answerRead, attempt, report, work } = require('./calls');
const { PlainLock } = require('./plain-lock');
const { seeded } = require('../random');
const { keepPace } = require('./short-holds');
const { KEYS, ONCE, PAYMENTS, PERMITS, RATE, TTL } = require('../workload');

/** An event loop that is silent this long counts as frozen, whether the schedule or a busy machine stopped it. */
const FREEZE = 150;

const { seed, lock: lockName, kinds, pace, lockOptions } = JSON.parse(process.argv[2]);
const { options, disconnect } = toModuleOptions({ ...lockOptions, ttl: TTL });
const locks = new (lockName === 'plain' ? PlainLock : require('nestjs-locked').LockService)(options);

let stopped = false;
const stop = deferred();

function deferred() {
  const result = {};
  result.promise = new Promise((resolve) => (result.resolve = resolve));
  return result;
}

function watchForFreezes() {
  let last = now();
  setInterval(() => {
    const from = last;
    last = now();
    // A freeze lasts until the timers that it held up have run.
    if (last - from > FREEZE) setTimeout(() => report('frozen', { from, to: now() }), 1);
  }, 50).unref();
}

function locked(kind, random, { keys = KEYS[kind], reader = false, limit = 1 } = {}) {
  const wait = random.pick([0, 100, 1000, 5000, 5000, 5000]);
  const call = { kind, keys, reader, limit, wait };
  const length = random.between(10, 120) * limit;
  const settings = reader ? { wait, mode: 'read' } : { wait, limit };
  return attempt(call, () => locks.withLock(keys, (lock) => work(lock, call, length), settings));
}

/** Campaigns until it has served one term to its end. */
async function lead(kind, random) {
  const served = deferred();
  let asked = now();
  const campaign = locks.lead(KEYS[kind][0], async (lock) => {
    const call = { kind, keys: KEYS[kind], asked };
    await work(lock, call, random.between(50, 300));
    const lost = lock.signal.aborted;
    report('settled', { id: call.id, outcome: lost ? 'lost' : 'ok' });
    asked = now();
    if (!lost) served.resolve();
  });
  await Promise.race([served.promise, stop.promise]);
  await campaign.stop();
}

/** Takes a fixed lease, and leaves it to other workers. */
function handOn(kind) {
  const [call, key] = [{ kind, wait: 5000 }, KEYS[kind][0]];
  return attempt(call, async () => {
    const { id, token } = await locks.acquire(key, { wait: call.wait, renew: false });
    report('offer', { key, id, token });
  });
}

function adopt({ key, id, token }) {
  const call = { kind: 'adopted', keys: [key], wait: 1000 };
  const invoke = async () => {
    const lock = await locks.adopt(key, id, { wait: call.wait });
    if (lock.token !== token)
      report('error', { message: `the token ${token} became ${lock.token} by adoption`, at: now() });
    await work(lock, call, 100);
    if (!(await lock.release())) throw Object.assign(new Error('lost'), { code: 'LOCK_LOST' });
  };
  return attempt(call, invoke, ['LOCK_LOST', 'LOCK_UNAVAILABLE']);
}

/** The same in every worker. */
function receiptFor(key) {
  const random = seeded(key);
  return random.chance(PAYMENTS.large) ? key.padEnd(random.between(0, PAYMENTS.bytes), ` ${key}`) : key;
}

/** Asks for the payment that is due, as the other workers do, or retries an earlier one. */
function pay(kind, random) {
  const family = KEYS[kind][0];
  const age = random.chance(0.5) ? 0 : Math.floor(random.between(1, PAYMENTS.retried));
  const key = `${family}:${Math.floor(now() / PAYMENTS.every) - age}`;
  const call = { kind, family, keys: [key], wait: 5000 };
  const length = random.between(10, 300);
  const receipt = receiptFor(key);
  const charge = (lock) => work(lock, call, length).then(() => receipt);
  return attempt(call, async () => {
    const answer = await locks.idempotent(key, charge, { wait: call.wait, keep: '1m' });
    if (answer !== receipt) throw new Error(`"${key}" got the answer ${String(answer).slice(0, 100)}`);
  });
}

const TURNS = {
  mutex: locked,
  'several keys': (kind, random) => locked(kind, random, { keys: random.shuffle(KEYS[kind]).slice(0, 2) }),
  'readers and writers': (kind, random) => locked(kind, random, { reader: random.chance(0.6) }),
  permits: (kind, random) => locked(kind, random, { limit: PERMITS }),
  leader: lead,
  adopted: handOn,
  idempotent: pay,
  'short holds': (kind, random) => keepPace(locks, kind, random, pace, () => !stopped),
  'run once'(kind, random) {
    const call = { kind, keys: KEYS[kind] };
    // Now and then a run outlasts its period, so that the next has to keep off it.
    const length = random.chance(0.15) ? ONCE.per * 1.3 : 20;
    return attempt(call, () => locks.runOnce(call.keys[0], (lock) => work(lock, call, length), ONCE));
  },
  'rate limit'(kind) {
    const call = { kind };
    return attempt(call, async () => {
      const { allowed } = await locks.rateLimit(KEYS[kind][0], RATE);
      if (allowed) report('allowed', { asked: call.asked, answered: now() });
    });
  },
};

async function takeTurns(kind) {
  const random = seeded(`${seed}/${kind}`);
  while (!stopped) {
    await TURNS[kind](kind, random);
    await sleep(random.between(100, 700));
  }
}

async function main() {
  watchForFreezes();
  process.on('disconnect', () => process.exit(1));
  process.on('message', ({ type, ...data }) => {
    if (type === 'stop') return stop.resolve();
    if (type === 'adopt') return void (stopped || adopt(data));
    answerRead(data);
  });
  await locks.start();
  report('ready');
  const turns = kinds.map(takeTurns);
  await stop.promise;
  stopped = true;
  await Promise.all([locks.close(), ...turns]);
  disconnect();
  // From here only something that the library left open could keep the process alive.
  process.channel.unref();
}

void main();

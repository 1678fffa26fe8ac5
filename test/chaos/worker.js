// One application instance. It takes turns on every kind of lock, and reports all that it sees to `Fleet`.
const { toModuleOptions } = require('../support/servers');
const { now, sleep } = require('../support/wait');
const { PlainLock } = require('./plain-lock');
const { seeded } = require('./random');
const { KEYS, ONCE, PERMITS, RATE, TTL } = require('./workload');

/** An event loop that is silent this long counts as frozen, whether the schedule or a busy machine stopped it. */
const FREEZE = 150;

const { seed, lock: lockName, kinds, lockOptions } = JSON.parse(process.argv[2]);
const { options, disconnect } = toModuleOptions({ ...lockOptions, ttl: TTL });
const locks = new (lockName === 'plain' ? PlainLock : require('nestjs-locked').LockService)(options);

const report = (type, data) => void process.send({ type, ...data });
const reads = new Map();
let stopped = false;
let lastId = 0;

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
  }, 25).unref();
}

/** Reads counters, takes a while and writes them back. It ignores its signal, as careless work does. */
async function work(lock, call, length) {
  const { signal } = lock;
  const id = (call.id = ++lastId);
  const tokens = Object.fromEntries(call.keys.map((key) => [key, lock.tokens[key] ?? lock.token]));
  const tell = () => report('told', { id, at: now() });
  report('entered', { id, hold: { limit: 1, ...call, tokens, entered: now() } });
  if (signal.aborted) tell();
  signal.addEventListener('abort', tell);

  const values = await new Promise((resolve) => reads.set(id, resolve));
  await sleep(length);
  signal.removeEventListener('abort', tell);
  report('left', { id, at: now(), values: values.map((value) => value + 1) });
}

/** Reports how a call to the library ended. */
async function attempt(call, invoke) {
  call.asked = now();
  try {
    await invoke();
    if (call.id) report('settled', { id: call.id, outcome: 'ok' });
  } catch (error) {
    const { kind, wait, asked, id } = call;
    if (id && error.code === 'LOCK_LOST') report('settled', { id, outcome: 'lost' });
    else if (!id && ['LOCK_BUSY', 'LOCK_UNAVAILABLE'].includes(error.code)) {
      report('refused', { kind, wait, asked, answered: now(), code: error.code });
    } else report('error', { message: error.stack, at: now() });
  }
}

function locked(kind, random, { keys = KEYS[kind], reader = false, limit = 1 } = {}) {
  const wait = random.pick([0, 100, 1000, 5000, 5000, 5000]);
  const call = { kind, keys, reader, limit, wait };
  const length = random.between(5, 40) * limit;
  const settings = reader ? { wait, mode: 'read' } : { wait, limit };
  return attempt(call, () => locks.withLock(keys, (lock) => work(lock, call, length), settings));
}

/** Campaigns until it has served one term to its end. */
async function lead(kind, random) {
  const served = deferred();
  let asked = now();
  const campaign = locks.lead(KEYS[kind][0], async (lock) => {
    const call = { kind, keys: KEYS[kind], asked };
    await work(lock, call, random.between(100, 500));
    const lost = lock.signal.aborted;
    report('settled', { id: call.id, outcome: lost ? 'lost' : 'ok' });
    asked = now();
    if (!lost) served.resolve();
  });
  await served.promise;
  await campaign.stop();
}

const TURNS = {
  mutex: locked,
  'several keys': (kind, random) => locked(kind, random, { keys: random.shuffle(KEYS[kind]).slice(0, 2) }),
  'readers and writers': (kind, random) => locked(kind, random, { reader: random.chance(0.6) }),
  permits: (kind, random) => locked(kind, random, { limit: PERMITS }),
  leader: lead,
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
    await sleep(random.between(30, 250));
  }
}

async function main() {
  watchForFreezes();
  process.on('disconnect', () => process.exit(1));
  process.on('message', ({ type, id, values }) => {
    if (type === 'stop') return void (stopped = true);
    reads.get(id)(values);
    reads.delete(id);
  });
  await locks.start();
  report('ready');
  await Promise.all(kinds.map(takeTurns));
  await locks.close();
  disconnect();
  // From here only something that the library left open could keep the process alive.
  process.channel.unref();
}

void main();

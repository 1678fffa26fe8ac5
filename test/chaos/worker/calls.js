// How a worker does its work under a lock, and tells `Fleet` about each call.
const { now, sleep } = require('../../support/wait');

const report = (type, data) => void process.send({ type, ...data });
const reads = new Map();
let lastId = 0;

function answerRead({ id, values }) {
  reads.get(id)(values);
  reads.delete(id);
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
async function attempt(call, invoke, refusals = ['LOCK_BUSY', 'LOCK_UNAVAILABLE']) {
  call.asked = now();
  try {
    await invoke();
    if (call.id) report('settled', { id: call.id, outcome: 'ok' });
  } catch (error) {
    const { kind, wait, asked, id } = call;
    if (id && error.code === 'LOCK_LOST') report('settled', { id, outcome: 'lost' });
    else if (!id && refusals.includes(error.code)) {
      report('refused', { kind, wait, asked, answered: now(), code: error.code });
    } else report('error', { message: error.stack, at: now() });
  }
}

module.exports = { answerRead, attempt, report, work };

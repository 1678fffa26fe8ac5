const { fork } = require('node:child_process');
const { once } = require('node:events');
const { supervise } = require('../support/orphans');
const { startRoute } = require('../support/servers');
const { now, sleep } = require('../support/wait');
const { GuardedStore } = require('./guarded-store');
const { isExclusive } = require('./history');
const { seeded } = require('./random');
const { periodFor } = require('./workload');

const SIZE = 4;
const EXIT_WITHIN = 20_000;

/** The worker processes, each behind proxies of its own, and the record of what they report. */
class Fleet {
  /** Those that have not been asked to leave. */
  workers = [];
  #leavers = new Set();
  #servers;
  #history;
  #settings;
  #store;
  #random;
  #started = 0;
  /** For each key, who waits to pin its next holder. */
  #traps = new Map();
  #pinned = [];

  /** `settings` are `{ topology, seed, lock, kinds }`. */
  constructor(history, settings) {
    this.#history = history;
    this.#settings = settings;
    this.#random = seeded(`${settings.seed}/adopters`);
    this.#store = new GuardedStore(history.writes);
  }

  async start(servers) {
    this.#servers = servers;
    await Promise.all(Array.from({ length: SIZE }, () => this.join()));
  }

  async join(predecessor) {
    const worker = this.#spawn(await startRoute(this.#servers), predecessor);
    this.workers.push(worker);
    await worker.ready;
  }

  /** Has a worker close its service in the middle of whatever it does. One that does not then exit is an error. */
  async leave(worker) {
    this.workers = this.workers.filter((other) => other !== worker);
    this.#leavers.add(worker);
    worker.send({ type: 'stop' });
    if (!(await Promise.race([worker.closed, sleep(EXIT_WITHIN, false, { ref: false })])))
      this.#error(worker, `still running ${EXIT_WITHIN / 1000} s after it was asked to stop`);
    await this.#remove(worker);
    this.#leavers.delete(worker);
  }

  /**
   * Keeps the next holder of a key at work until `unpin()`, by holding back the answer to its read. Without that
   * a hold would be over before any fault could matter to it. Gives its worker, or nothing if none came.
   */
  async pin(key, patience) {
    const caught = new Promise((resolve) => this.#traps.set(key, resolve));
    const holder = await Promise.race([caught, sleep(patience, undefined, { ref: false })]);
    this.#traps.delete(key);
    return holder;
  }

  unpin() {
    for (const answer of this.#pinned.splice(0)) answer();
  }

  /** Kills a worker and starts another in its place. */
  async replace(worker) {
    await this.#kill(worker);
    const successor = this.#spawn(worker.route, worker);
    this.workers[this.workers.indexOf(worker)] = successor;
    await successor.ready;
  }

  async finish() {
    await Promise.all(this.workers.map((worker) => this.leave(worker)));
  }

  async stop() {
    await Promise.all([...this.workers, ...this.#leavers].map((worker) => this.#remove(worker)));
  }

  async #remove(worker) {
    await this.#kill(worker);
    await worker.route.stop();
  }

  async #kill(worker) {
    void worker.kill();
    worker.killedAt = now();
    await worker.closed;
  }

  /** A worker takes over the short holds that its predecessor still owed. */
  #spawn(route, predecessor) {
    const name = `w${++this.#started}`;
    const { seed, lock, kinds } = this.#settings;
    const pace = { period: periodFor(this.#settings), since: now(), granted: 0, ...predecessor?.pace };
    const settings = { seed: `${seed}/${name}`, lock, kinds, pace, lockOptions: route.lockOptions };
    const child = fork(require.resolve('./worker/worker'), [JSON.stringify(settings)], {
      env: { ...process.env, NO_COLOR: '1' },
      stdio: ['ignore', 'pipe', 'pipe', 'ipc'],
    });
    // A message to a worker that has just been killed is simply lost.
    const send = (message) => child.send(message, () => {});
    const worker = { ...supervise(child), name, route, pace, send, open: new Map(), output: '' };
    worker.closed = once(child, 'close').then(([code, signal]) => this.#closed(worker, code ?? signal));
    worker.ready = Promise.race([once(child, 'ready').then(() => (worker.started = true)), worker.closed]);

    child.on('message', ({ type, ...data }) =>
      type === 'ready' ? child.emit('ready') : this.#record(worker, type, data),
    );
    for (const stream of [child.stdout, child.stderr]) {
      stream.setEncoding('utf8').on('data', (text) => {
        worker.output = (worker.output + text).slice(-2000);
        this.#history.logs.push({ worker: name, text, at: now() });
      });
    }
    return worker;
  }

  #closed(worker, status) {
    const endedAt = worker.killedAt ?? now();
    for (const hold of worker.open.values())
      Object.assign(hold, { left: hold.left ?? endedAt, outcome: 'killed' });
    const expected = worker.killedAt !== undefined || (this.#leavers.has(worker) && status === 0);
    if (!expected) this.#error(worker, `ended with ${status}:\n${worker.output}`);
    return true;
  }

  #record(worker, type, data) {
    const list = { refused: 'refusals', allowed: 'allowed', frozen: 'frozen', error: 'errors' }[type];
    if (list) return void this.#history[list].push({ worker: worker.name, ...data });
    if (type === 'entered') return this.#entered(worker, data);
    if (type === 'offer') return this.#offer(worker, data);
    if (type === 'held') {
      worker.pace.granted += data.holds.length;
      for (const hold of data.holds) this.#history.holds.push(Object.assign(hold, { worker: worker.name }));
      return;
    }

    const hold = worker.open.get(data.id);
    if (type === 'told') hold.told = data.at;
    if (type === 'left') {
      hold.left = data.at;
      for (const [index, value] of data.values.entries()) {
        const key = hold.keys[index];
        this.#store.write(worker.name, key, hold.tokens[key], value);
      }
    }
    if (type === 'settled') {
      hold.outcome = data.outcome;
      worker.open.delete(data.id);
    }
  }

  #entered(worker, { id, hold }) {
    hold.worker = worker.name;
    worker.open.set(id, hold);
    this.#history.holds.push(hold);
    const values = isExclusive(hold) ? hold.keys.map((key) => this.#store.read(key, hold.tokens[key])) : [];
    const answer = () => worker.send({ type: 'read', id, values });

    const trap = [...hold.keys, hold.family].find((key) => this.#traps.has(key));
    if (!trap) return void answer();
    this.#pinned.push(answer);
    this.#traps.get(trap)(worker);
    this.#traps.delete(trap);
  }

  /** Two other workers race to adopt a fixed lease. */
  #offer(taker, lease) {
    const others = this.workers.filter((worker) => worker !== taker && worker.started);
    for (const adopter of this.#random.shuffle(others).slice(0, 2)) adopter.send({ type: 'adopt', ...lease });
  }

  #error(worker, message) {
    this.#history.errors.push({ worker: worker.name, message, at: now() });
  }
}

module.exports = { Fleet };

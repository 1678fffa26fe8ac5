const { now, sleep } = require('../support/wait');
const { CLIENT_FAULTS } = require('./faults/client-faults');
const { Fleet } = require('./fleet');
const { emptyHistory } = require('./history');
const { RESUME_WITHIN, unserved } = require('./checks/progress');
const { seeded } = require('./random');
const { schedule } = require('./faults/schedule');
const { PRELUDES, SERVER_FAULTS } = require('./faults/server-faults');
const { TOPOLOGIES } = require('./topologies');
const { kindsFor } = require('./workload');

const PIN_PATIENCE = 5000;

/** One run: servers, workers and the rounds of faults. */
class Run {
  history = emptyHistory();
  #settings;
  #kinds;
  #topology;
  #fleet;

  /** `settings` are `{ topology, lock, seed, duration }`. */
  constructor(settings) {
    this.#settings = settings;
    this.#kinds = kindsFor(settings);
    this.#fleet = new Fleet(this.history, { ...settings, kinds: this.#kinds });
  }

  /** Starts rounds until `duration` has passed, and finishes the last. */
  async perform() {
    const { topology, seed, duration } = this.#settings;
    this.#topology = await TOPOLOGIES[topology]();
    try {
      await this.#fleet.start(this.#topology);
      const end = now() + duration;
      await this.#calm();
      for (const round of schedule(seed, topology, this.#kinds)) {
        await this.#play(round);
        if (now() >= end) break;
      }
      await this.#fleet.finish();
    } finally {
      await this.#fleet.stop();
      await this.#topology.stop();
    }
  }

  async #play({ server, client, keys, length }) {
    const { history } = this;
    const fleet = this.#fleet;
    const random = seeded(`${this.#settings.seed}/round ${history.rounds.length}`);
    const scene = { topology: this.#topology, fleet, history, random, key: keys[0], length, aftermath: [] };
    const round = { faults: [server, client].filter(Boolean), keys, from: now(), to: Infinity };
    history.rounds.push(round);

    await PRELUDES[server]?.(scene);
    const [holder] = await Promise.all(keys.map((key) => fleet.pin(key, PIN_PATIENCE)));
    scene.worker = holder ?? fleet.workers[0];
    Object.assign(round, { worker: scene.worker.name, struck: now() });
    await Promise.all([
      SERVER_FAULTS[this.#settings.topology][server]?.(scene),
      CLIENT_FAULTS[client]?.(scene),
    ]);
    fleet.unpin();

    await this.#calm();
    await this.#topology.recovered();
    await Promise.all(scene.aftermath);
    round.to = now();
  }

  /** No fault comes until everyone has been served again, or it would hide a lock that is stuck. */
  async #calm() {
    const { holds, allowed, calms } = this.history;
    const calm = { at: now(), workers: this.#fleet.workers.map(({ name }) => name), kinds: this.#kinds };
    calms.push(calm);
    const [heldBefore, allowedBefore] = [holds.length, allowed.length];
    const since = () => ({ holds: holds.slice(heldBefore), allowed: allowed.slice(allowedBefore) });
    while (unserved(since(), calm).length > 0 && now() < calm.at + RESUME_WITHIN) await sleep(100);
    calm.served = now();
  }
}

module.exports = { Run };

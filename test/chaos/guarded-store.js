const { now } = require('../support/wait');

/** A counter for each key that, as a database would, refuses a token below the highest that it has seen. */
class GuardedStore {
  #rows = new Map();
  #writes;

  constructor(writes) {
    this.#writes = writes;
  }

  /** A read raises the fence too. Otherwise an older holder could still write between this read and its write. */
  read(key, token) {
    const row = this.#rows.get(key) ?? { value: 0, fence: 0 };
    this.#rows.set(key, row);
    if (token > row.fence) row.fence = token;
    return row.value;
  }

  /** With no token there is nothing to refuse a write by. */
  write(worker, key, token, value) {
    const row = this.#rows.get(key);
    const accepted = token === undefined || token >= row.fence;
    if (accepted) row.value = value;
    this.#writes.push({ worker, key, value, accepted, at: now() });
  }
}

module.exports = { GuardedStore };

const { randomUUID } = require('node:crypto');
const { Cluster, Redis } = require('ioredis');
const { now, sleep } = require('../../support/wait');

const ifOwner = (command) =>
  `if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call(${command}) else return 0 end`;
const RENEW = ifOwner(`'PEXPIRE', KEYS[1], ARGV[2]`);
const RELEASE = ifOwner(`'DEL', KEYS[1]`);

const failure = (code, cause) => Object.assign(new Error(code, { cause }), { code });

/**
 * The usual hand-written lock, for the checker to catch: `SET NX PX`, renewal, release by the owner only, and a
 * signal when a renewal finds the key gone. Of a quorum it uses the first server.
 */
class PlainLock {
  constructor({ redis, quorum, ttl }) {
    this.client = redis instanceof Cluster ? redis : new Redis(redis ?? quorum[0]).on('error', () => {});
    this.ttl = ttl;
  }

  async start() {
    await this.client.ping();
  }

  async close() {
    this.client.disconnect();
  }

  async withLock([name], work, { wait }) {
    const key = `lock:${name}`;
    const id = randomUUID();
    await this.#acquire(key, id, now() + wait);
    const loss = new AbortController();
    const renew = async () => {
      if ((await this.client.eval(RENEW, 1, key, id, this.ttl).catch(() => {})) === 0) loss.abort();
    };
    const renewal = setInterval(renew, this.ttl / 3);
    await work({ tokens: {}, signal: loss.signal });
    clearInterval(renewal);
    await this.client.eval(RELEASE, 1, key, id).catch(() => {});
    if (loss.signal.aborted) throw failure('LOCK_LOST');
  }

  async #acquire(key, id, deadline) {
    const unavailable = (cause) => Promise.reject(failure('LOCK_UNAVAILABLE', cause));
    while (!(await this.client.set(key, id, 'PX', this.ttl, 'NX').catch(unavailable))) {
      if (now() >= deadline) throw failure('LOCK_BUSY');
      await sleep(25);
    }
  }
}

module.exports = { PlainLock };

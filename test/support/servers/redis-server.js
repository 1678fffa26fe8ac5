const { spawn } = require('node:child_process');
const fs = require('node:fs');
const { tmpdir } = require('node:os');
const path = require('node:path');
const { setImmediate } = require('node:timers/promises');
const { Redis } = require('ioredis');
const { afterExit, supervise } = require('../orphans');
const { host, reservePort } = require('../network/ports');

const defaults = {
  bind: host,
  save: '""',
  'repl-diskless-sync-delay': 0,
};

let lastTurn = Promise.resolve();

/** A fork stalls this process, and with it the holders and proxies of other tests. So each waits for a turn of its own. */
const turnToFork = () => (lastTurn = lastTurn.then(() => setImmediate()));

/** One real server process. It keeps its port and its folder from `startRedis` until `stop()`. */
class RedisServer {
  host = host;
  running = false;
  #options;
  #reservation;
  #keepFolder;
  #process;

  constructor(options, reservation) {
    this.#options = options;
    this.#reservation = reservation;
    this.port = reservation.port;
    const { password } = options;
    this.url = `redis://${password ? `:${encodeURIComponent(password)}@` : ''}${host}:${this.port}`;
    this.lockOptions = { redis: this.url };
    this.servers = [this];
    this.dir = fs.mkdtempSync(path.join(tmpdir(), 'nestjs-locked-'));
    this.#keepFolder = afterExit('rm', '-rf', this.dir);

    const config = { ...defaults, port: this.port, ...options.config };
    if (password) config.requirepass = config.masterauth = JSON.stringify(password);
    const lines = Object.entries(config).map(([name, value]) => `${name} ${value}\n`);
    fs.writeFileSync(path.join(this.dir, 'redis.conf'), lines.join(''));
  }

  /** Starts a killed server: empty, or with `snapshot` from its last SAVE. `args` override its configuration. */
  async start({ snapshot = false, args = [] } = {}) {
    await turnToFork();
    if (this.running) return;
    if (!snapshot) fs.rmSync(path.join(this.dir, 'dump.rdb'), { force: true });
    const { binary = process.env.REDIS_SERVER ?? 'redis-server', sentinel, password } = this.#options;
    const child = spawn(binary, ['redis.conf', ...(sentinel ? ['--sentinel'] : []), ...args.map(String)], {
      cwd: this.dir,
      stdio: ['ignore', 'pipe', 'pipe'],
    });
    this.#process = supervise(child);
    this.pid = child.pid;
    this.running = true;
    this.log = '';
    await new Promise((resolve, reject) => {
      const read = (text) => {
        this.log += text;
        if (/Ready to accept connections|Sentinel ID is/.test(text)) resolve();
      };
      child.stdout.on('data', read);
      child.stderr.on('data', read);
      child.once('error', reject);
      child.once('close', (code) => reject(new Error(`${binary} ended with ${code}:\n${this.log}`)));
    });
    this.client = new Redis({
      host,
      port: this.port,
      password,
      retryStrategy: () => 20,
      disconnectTimeout: 0,
      enableReadyCheck: false,
    });
    this.client.on('error', () => {});
    await this.client.ping();
  }

  /** As a power cut: nothing is saved, and `client` is replaced at the next start. */
  async kill() {
    this.running = false;
    this.client?.disconnect();
    await this.#process?.kill();
  }

  async restart(options) {
    await this.kill();
    await this.start(options);
  }

  /** Freezes the process: connections stay open and get no answer. */
  pause() {
    this.#process.pause();
  }

  resume() {
    this.#process.resume();
  }

  /** The fields of INFO, as text. */
  async info(section = 'default') {
    const text = await this.client.info(section);
    return Object.fromEntries([...text.matchAll(/^([^#:\s]+):(.*)$/gm)].map((match) => match.slice(1)));
  }

  async stop() {
    await this.kill();
    await fs.promises.rm(this.dir, { recursive: true, force: true });
    this.#keepFolder();
    this.#reservation.release();
  }
}

/**
 * Starts a server on a free loopback port. All options are optional: `config` (lines of redis.conf, as
 * `{ maxmemory: '4mb' }`), `password`, `binary` and `sentinel`.
 */
async function startRedis(options = {}) {
  const server = new RedisServer(options, await reservePort());
  try {
    await server.start();
  } catch (error) {
    await server.stop();
    throw error;
  }
  return server;
}

module.exports = { startRedis };

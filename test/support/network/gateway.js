// The proxy that a provider puts before its shards: one address, which reads each command and routes it.
const net = require('node:net');
const clusterSlotOf = require('cluster-key-slot');
const { host, Listener } = require('./ports');
const { bulk, readValues, writeValue } = require('./resp');

/** Clients' commands, and so their scripts, run as this ACL user. */
const TENANT = 'tenant';

const SCRIPTS = new Set(['eval', 'evalsha', 'eval_ro', 'evalsha_ro']);
const MANY_KEYS = new Set(['del', 'exists', 'touch', 'unlink', 'mget']);
const ON_EVERY_SHARD = new Set(['dbsize', 'flushall', 'flushdb', 'keys', 'script', 'select', 'wait']);
const KEYLESS = new Set([
  'acl',
  'auth',
  'client',
  'cluster',
  'config',
  'echo',
  'ping',
  'publish',
  'quit',
  'role',
  'time',
]);

const nameOf = (command) => String(command[0]).toLowerCase();
const isError = (reply) => reply instanceof Error;

function keysOf(command) {
  const name = nameOf(command);
  if (SCRIPTS.has(name)) return command.slice(3, 3 + Number(command[2]));
  if (MANY_KEYS.has(name)) return command.slice(1);
  return KEYLESS.has(name) ? [] : command.slice(1, 2);
}

/** One reply for the replies of several shards. */
function merge(command, replies) {
  const [name, first] = [nameOf(command), replies[0]];
  if (replies.some(isError)) return replies.find(isError);
  if (name === 'wait') return Math.min(...replies);
  if (name === 'keys' || name === 'mget') return replies.flat();
  if (name === 'script' && /^exists$/i.test(command[1]))
    return first.map((_, index) => Math.min(...replies.map((reply) => reply[index])));
  return typeof first === 'number' ? replies.reduce((sum, count) => sum + count) : first;
}

/** One client's connection to one shard's primary. */
class Backend {
  pending = [];
  #socket;

  constructor(port, { message, broken }) {
    this.#socket = net.connect({ host, port, noDelay: true });
    this.#socket.on('error', () => {}).on('close', broken);
    let subscribed = false;
    readValues(this.#socket, (reply) => {
      const kind = Array.isArray(reply) && Buffer.isBuffer(reply[0]) && reply[0].toString('latin1', 0, 10);
      if (subscribed && kind === 'message') return message(reply);
      subscribed ||= kind === 'subscribe';
      this.pending.shift()(reply);
    });
    this.send(['AUTH', TENANT, '-']);
  }

  send(command) {
    writeValue(this.#socket, command.map(bulk));
    return new Promise((resolve) => this.pending.push(resolve));
  }

  /** Runs a command that the tenant's scripts may not, in its place among the others. */
  sendAsProvider(command) {
    this.send(['AUTH', 'default', '-']);
    const reply = this.send(command);
    this.send(['AUTH', TENANT, '-']);
    return reply;
  }

  close() {
    this.#socket.removeAllListeners('close').destroy();
  }
}

/** One client's connection to the gateway. */
class Session {
  backends = new Map();
  #channels = new Set();
  #held = [];
  #replied = Promise.resolve();
  #transaction;
  #gateway;
  #socket;

  constructor(gateway, socket) {
    this.#gateway = gateway;
    this.#socket = socket;
    socket.on('error', () => {}).on('close', () => this.close());
    readValues(socket, (command) => {
      this.#held.push(command);
      this.flush();
    });
  }

  flush() {
    if (this.#gateway.paused) return;
    for (const command of this.#held.splice(0)) {
      for (const reply of this.#answers(command)) this.#reply(reply);
    }
  }

  /** Moves to a shard's new primary, and subscribes there, without the client noticing. */
  move(shard) {
    this.backends.get(shard)?.close();
    this.backends.delete(shard);
    for (const channel of this.#channels) this.#on(shard).send(['SUBSCRIBE', channel]);
  }

  close() {
    this.#gateway.sessions.delete(this);
    this.#socket.destroy();
    for (const backend of this.backends.values()) backend.close();
  }

  #reply(reply) {
    this.#replied = this.#replied.then(() => reply).then((value) => writeValue(this.#socket, value));
  }

  #on(shard) {
    if (!this.backends.has(shard)) {
      const events = { message: (message) => this.#reply(message), broken: () => this.close() };
      this.backends.set(shard, new Backend(shard.primary.port, events));
    }
    return this.backends.get(shard);
  }

  /** A command has one reply, but a subscription has one for each channel. */
  #answers(command) {
    const name = nameOf(command);
    if (name !== 'subscribe' && name !== 'unsubscribe') return [this.#answer(name, command)];
    const channels = command.length > 1 ? command.slice(1).map(String) : [...this.#channels];
    return channels.map(async (channel) => {
      this.#channels[name === 'subscribe' ? 'add' : 'delete'](channel);
      // A script publishes on its own shard.
      return (await this.#everywhere([name, channel]))[0];
    });
  }

  async #answer(name, command) {
    const { profile, shards } = this.#gateway;
    const own = profile.answer?.(name, command, this.#gateway);
    if (own !== undefined) return own;
    if (name === 'multi' || this.#transaction) return this.#transact(name, command);
    if (name === 'info') return this.#info(command);
    if (name === 'scan') return this.#scan(command);
    if (name === 'publish') return this.#on(shards[0]).sendAsProvider(command);
    // From Redis 7.2, WAIT covers only the connection's own writes.
    if (name === 'wait' && profile.waitsForAllWrites)
      this.#on(shards[0]).sendAsProvider(['PUBLISH', 'wait', '']);
    if (ON_EVERY_SHARD.has(name)) return merge(command, await this.#everywhere(command));

    const keys = keysOf(command);
    const shard = this.#shardOf(keys);
    if (shard) return this.#on(shard).send(command);
    if (!MANY_KEYS.has(name) || !profile.splitsCommands) return new Error(profile.crossSlot);
    return merge(
      command,
      await Promise.all(keys.map((key) => this.#on(this.#shardOf([key])).send([name, key]))),
    );
  }

  /** Nothing if the keys are in several slots, even where those are on one shard. */
  #shardOf(keys) {
    const { shards } = this.#gateway;
    if (keys.length === 0 || shards.length === 1) return shards[0];
    const { slotOf } = this.#gateway;
    const slot = slotOf(keys[0]);
    return keys.every((key) => slotOf(key) === slot) ? this.#gateway.shardOf(keys[0]) : undefined;
  }

  #everywhere(command) {
    return Promise.all(this.#gateway.shards.map((shard) => this.#on(shard).send(command)));
  }

  #transact(name, command) {
    const commands = (this.#transaction ??= []);
    commands.push(command);
    if (name !== 'exec' && name !== 'discard') return name === 'multi' ? 'OK' : 'QUEUED';
    this.#transaction = undefined;
    const shard = this.#shardOf(commands.flatMap(keysOf));
    if (!shard) return new Error(this.#gateway.profile.crossSlot);
    return commands.map((each) => this.#on(shard).send(each)).at(-1);
  }

  /** The first shard's INFO, cut down to the profile's `info`: the fields to keep, and values to give instead. */
  async #info(command) {
    const { profile, shards } = this.#gateway;
    if (profile.refusesInfo)
      return new Error("NOPERM this user has no permissions to run the 'info' command");
    if (profile.info && command.length > 2) return new Error('ERR syntax error');
    const reply = await this.#on(shards[0]).sendAsProvider(command);
    if (!profile.info || isError(reply)) return reply;
    const lines = String(reply)
      .split('\r\n')
      .flatMap((line) => {
        const [field] = line.split(':');
        if (line.startsWith('#') || profile.info[field] === true) return line;
        return profile.info[field] ? `${field}:${profile.info[field]}` : [];
      });
    return bulk(`${lines.join('\r\n')}\r\n`);
  }

  /** Goes through the shards in turn. The cursor's remainder says which one it is on. */
  async #scan([name, cursor, ...options]) {
    const { shards } = this.#gateway;
    const [given, count] = [BigInt(String(cursor)), BigInt(shards.length)];
    const index = given % count;
    const reply = await this.#on(shards[index]).send([name, given / count, ...options]);
    if (isError(reply)) return reply;
    const next = BigInt(String(reply[0]));
    return [bulk(next > 0n ? next * count + index : (index + 1n) % count), reply[1]];
  }
}

class Gateway extends Listener {
  sessions = new Set();
  paused = false;

  constructor(shards, profile) {
    super();
    this.shards = shards;
    this.profile = profile;
    this.slotOf = (key) => clusterSlotOf(profile.hashed?.(String(key)) ?? key);
  }

  accept(socket) {
    this.sessions.add(new Session(this, socket));
  }

  /** Not by Cluster's ranges, since a client cannot know how a provider deals out its slots. */
  shardOf(key) {
    return this.shards[this.slotOf(key) % this.shards.length];
  }

  /** Whether a shard has answered all that it was sent. */
  idle(shard) {
    return [...this.sessions].every(({ backends }) => !backends.get(shard)?.pending.length);
  }

  /** Keeps new commands back until `resume()`. */
  pause() {
    this.paused = true;
  }

  resume() {
    this.paused = false;
    for (const session of this.sessions) session.flush();
  }

  /** Takes every client to the shard's present primary. */
  move(shard) {
    for (const session of this.sessions) session.move(shard);
  }

  /** Closes every client's connection. */
  cut() {
    for (const session of this.sessions) session.close();
  }
}

/** Each of `shards` has a `primary`. providers.js says what a `profile` holds. */
const startGateway = (shards, profile) => new Gateway(shards, profile).listen();

module.exports = { SCRIPTS, startGateway, TENANT };

const net = require('node:net');
const { host, Listener } = require('./ports');
const { now } = require('../wait');

const both = ['requests', 'replies'];

/** A limited link passes data on in pieces of this many bytes, and stops reading while this many are waiting. */
const PIECE = 4096;
const BUFFER = 65_536;
/** How much of a timer's lateness a limited link makes up for, in milliseconds. */
const TIMER_SLACK = 20;

/** The bandwidth of one direction, which all connections through a proxy share. */
class Wire {
  bitsPerSecond = Infinity;
  #freeAt = 0;

  /** Takes the wire for that many bytes, behind those already on it, and gives the time at which they are through. */
  reserve(bytes, readyAt) {
    this.#freeAt = Math.max(this.#freeAt, readyAt) + (bytes * 8000) / this.bitsPerSecond;
    return this.#freeAt;
  }
}

/** One direction of a connection. Like TCP it may be late, but keeps its order; `null` is the close. */
class Lane {
  held = false;
  delay = 0;
  #queue = [];
  #waiting = 0;
  /** When the last piece was through. A late timer must not leave the wire idle, so the next counts from then. */
  #sentAt = 0;
  #timer;
  #source;
  #target;
  #wire;

  constructor(source, target, wire) {
    this.#source = source;
    this.#target = target;
    this.#wire = wire;
  }

  get #limited() {
    return this.#wire.bitsPerSecond < Infinity;
  }

  push(data) {
    const due = now() + this.delay;
    if (data && this.#limited) {
      for (let at = 0; at < data.length; at += PIECE)
        this.#queue.push({ data: data.subarray(at, at + PIECE), due });
    } else this.#queue.push({ data, due });
    this.#waiting += data?.length ?? 0;
    this.flush();
  }

  flush() {
    clearTimeout(this.#timer);
    while (!this.held && this.#queue.length > 0) {
      const [next] = this.#queue;
      // Each connection has one piece on the wire at a time, so they share it evenly.
      if (this.#limited && next.data && next.due <= now()) {
        next.throughAt ??= this.#wire.reserve(
          next.data.length,
          Math.max(next.due, this.#sentAt, now() - TIMER_SLACK),
        );
      }
      const early = (next.throughAt ?? next.due) - now();
      if (early > 0) {
        this.#timer = setTimeout(() => this.flush(), early).unref();
        break;
      }
      this.#queue.shift();
      this.#sentAt = next.throughAt ?? 0;
      this.#waiting -= next.data?.length ?? 0;
      if (next.data) this.#target.write(next.data);
      else this.#target.end(() => this.#target.destroy());
    }
    if (this.#limited && this.#waiting > BUFFER) this.#source.pause();
    else this.#source.resume();
  }
}

/** One connection through the proxy. `greeting` is the first thing that its client sent. */
class Link {
  constructor(client, server, wires) {
    this.sockets = { requests: client, replies: server };
    this.requests = new Lane(client, server, wires.requests);
    this.replies = new Lane(server, client, wires.replies);
  }

  hold(direction) {
    for (const name of direction ? [direction] : both) this[name].held = true;
  }

  cut() {
    for (const socket of Object.values(this.sockets)) socket.destroy();
  }

  /** Cuts the connection when the server next answers, so the request was applied and its reply is lost. */
  cutAtReply() {
    this.hold('replies');
    this.sockets.replies.once('data', () => this.cut());
  }
}

/** A TCP proxy in front of a loopback port. A `direction` is 'requests' or 'replies'; none means both. */
class Proxy extends Listener {
  links = new Set();
  /** How many connections it has accepted. */
  accepted = 0;
  #wires = { requests: new Wire(), replies: new Wire() };
  #faults = [];
  #taps = new Set();
  #refusing = false;

  constructor(target) {
    super();
    this.target = target;
  }

  /** Closes every connection now; what was held is lost. New connections are served. */
  cut() {
    for (const link of this.links) link.cut();
  }

  /** Closes every connection, and each new one, until `heal()`. */
  refuse() {
    this.#refusing = true;
    this.cut();
  }

  /** Lets nothing through, not even a close. `heal()` delivers it late; `cut()` before that drops it. */
  hold(direction) {
    this.#apply((link) => link.hold(direction));
  }

  blackhole() {
    this.hold();
  }

  delay(ms, direction) {
    this.#apply((link) => {
      for (const name of direction ? [direction] : both) link[name].delay = ms;
    });
  }

  /** Limits the bandwidth of a direction, or of each, until `heal()`. All connections share it. */
  limit(bitsPerSecond, direction) {
    for (const name of direction ? [direction] : both) this.#wires[name].bitsPerSecond = bitsPerSecond;
  }

  /** Throws away each chunk that contains `text`. Only pushed messages can go without derailing the protocol. */
  drop(direction, text) {
    return this.tap((chunk) => chunk.direction === direction && chunk.data.includes(text));
  }

  /** Shows `{ direction, data, link }` to `see` before it is passed on; `true` drops it. Gives the undo. */
  tap(see) {
    this.#taps.add(see);
    return () => void this.#taps.delete(see);
  }

  /** Calls `act(link)` just before the next chunk that contains `text` is passed on, and resolves then. */
  when(direction, text, act = () => {}) {
    return new Promise((resolve) => {
      const untap = this.tap((chunk) => {
        if (chunk.direction !== direction || !chunk.data.includes(text)) return;
        untap();
        act(chunk.link);
        resolve();
      });
    });
  }

  /** Ends every fault and tap. */
  heal() {
    this.#refusing = false;
    this.#faults = [];
    this.#taps.clear();
    this.limit(Infinity);
    for (const link of this.links) {
      for (const name of both) Object.assign(link[name], { held: false, delay: 0 }).flush();
    }
  }

  #apply(fault) {
    this.#faults.push(fault);
    this.links.forEach(fault);
  }

  accept(client) {
    if (this.#refusing) return void client.destroy();
    const link = new Link(client, net.connect({ host, port: this.target, noDelay: true }), this.#wires);
    this.accepted++;
    this.links.add(link);
    for (const fault of this.#faults) fault(link);
    let open = 2;
    for (const direction of both) {
      const socket = link.sockets[direction];
      socket.on('error', () => {});
      socket.on('data', (data) => {
        if (direction === 'requests') link.greeting ??= data;
        const verdicts = [...this.#taps].map((see) => see({ direction, data, link }));
        if (!verdicts.includes(true)) link[direction].push(data);
      });
      socket.on('close', () => {
        link[direction].push(null);
        if (--open === 0) this.links.delete(link);
      });
    }
  }
}

/** `target` is a server or a port. It may be set later, as `proxy.target = port`. */
const startProxy = (target) => new Proxy(target?.port ?? target).listen();

module.exports = { startProxy };

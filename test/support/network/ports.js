const { randomInt } = require('node:crypto');
const { once } = require('node:events');
const net = require('node:net');

const host = '127.0.0.1';

function listen(port) {
  return new Promise((resolve, reject) => {
    const server = net.createServer((socket) => socket.destroy()).unref();
    server.once('error', (error) => (error.code === 'EADDRINUSE' ? resolve(null) : reject(error)));
    server.listen(port, host, () => resolve(server));
  });
}

/**
 * Reserves a loopback port until `release()` or the end of this process, also while nothing listens on it.
 * Listening on the even port below is what keeps other test processes off it. The range lies below
 * the one from which the kernel serves outgoing connections.
 */
async function reservePort() {
  for (;;) {
    const port = randomInt(6000, 13_000) * 2 + 1;
    const marker = await listen(port - 1);
    const probe = marker && (await listen(port));
    if (probe) {
      await new Promise((resolve) => probe.close(resolve));
      return { port, release: () => void marker.close() };
    }
    marker?.close();
  }
}

/** A TCP server on a reserved port. A subclass has `accept(socket)` and `cut()`. */
class Listener {
  host = host;
  #server = net.createServer({ noDelay: true }, (socket) => this.accept(socket));
  #reservation;

  async listen() {
    this.#reservation = await reservePort();
    this.port = this.#reservation.port;
    this.url = `redis://${host}:${this.port}`;
    await once(this.#server.listen(this.port, host), 'listening');
    return this;
  }

  async stop() {
    const closed = new Promise((resolve) => this.#server.close(resolve));
    this.cut();
    await closed;
    this.#reservation.release();
  }
}

module.exports = { host, Listener, reservePort };

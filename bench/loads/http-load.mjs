// Keep-alive connections, each with one request in flight.
// It shares the machine with the application and Redis, so it does far less than an HTTP client would.
import { once } from 'node:events';
import { connect } from 'node:net';

let nextId = 0;

const post = (id) => {
  const body = `{"id":"${id}"}`;
  const headers = `Content-Type: application/json\r\nContent-Length: ${body.length}\r\nIdempotency-Key: ${id}`;
  return `POST /orders/${id} HTTP/1.1\r\nHost: localhost\r\n${headers}\r\n\r\n${body}`;
};

/** The kinds of request. Each has a new key, but replays go round a few that the warm-up has stored. */
const KINDS = {
  get: { status: 200, request: (id) => `GET /orders/${id} HTTP/1.1\r\nHost: localhost\r\n\r\n` },
  first: { status: 201, request: post },
  replay: { status: 201, request: post, keysEach: 4 },
};

function drive(socket, end, result, { status, request }, keys) {
  return new Promise((resolve, reject) => {
    let id;
    let received;
    const ask = () => {
      if (performance.now() >= end) return resolve();
      id = nextId++ % keys;
      received = '';
      socket.write(request(id), 'latin1');
    };
    socket.on('error', reject).on('end', () => reject(new Error('The application closed a connection')));
    socket.on('data', (chunk) => {
      received += chunk.toString('latin1');
      const body = received.indexOf('\r\n\r\n') + 4;
      if (body < 4 || received.length < body + Number(/content-length: (\d+)/i.exec(received)[1])) return;
      const right = received.startsWith(`HTTP/1.1 ${status}`) && received.endsWith(`{"id":"${id}"}`);
      if (right && /idempotent-replayed/i.test(received) === keys < Infinity) {
        result.done++;
      } else {
        result.gaveUp++;
        result.reason = received.slice(body);
      }
      ask();
    });
    ask();
  });
}

export async function requestFor(seconds, port, connections, kind) {
  const sockets = Array.from({ length: connections }, () =>
    connect({ host: '127.0.0.1', port, noDelay: true }),
  );
  try {
    await Promise.all(sockets.map((socket) => once(socket, 'connect')));
    const result = { done: 0, gaveUp: 0 };
    const began = performance.now();
    const keys = connections * (KINDS[kind].keysEach ?? Infinity);
    await Promise.all(
      sockets.map((socket) => drive(socket, began + seconds * 1000, result, KINDS[kind], keys)),
    );
    return { ...result, seconds: (performance.now() - began) / 1000 };
  } finally {
    for (const socket of sockets) socket.destroy();
  }
}

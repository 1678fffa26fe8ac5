// Counts how often a call in this process waits for Redis. The replies are held back, and passed on all together once
// nothing more happens without them, so the count does not depend on how fast anything is.
const { EventEmitter } = require('node:events');
const { setImmediate: nextTurn } = require('node:timers/promises');
const { readValues } = require('./resp');

/** Turns of the event loop without traffic. Whatever the client sends without a reply reaches the proxy in fewer. */
const IDLE_TURNS = 20;

/**
 * Gives `count(call)`. Make it before the client connects through `route`.
 * Only requests that contain `mark` count, so heartbeats do not.
 */
function roundTripCounter(route, mark) {
  const traffic = new Map();
  let idleTurns = 0;
  let asked = false;

  function watch(link) {
    const seen = { unanswered: 0, requests: new EventEmitter(), replies: new EventEmitter() };
    readValues(seen.requests, (command) => {
      seen.unanswered++;
      asked ||= command.some((word) => word.includes(mark));
    });
    readValues(seen.replies, () => seen.unanswered--);
    traffic.set(link, seen);
    return seen;
  }

  route.tap(({ direction, data, link }) => {
    idleTurns = 0;
    (traffic.get(link) ?? watch(link))[direction].emit('data', data);
  });

  const links = () => route.proxies.flatMap((proxy) => [...proxy.links]);
  const answered = () => links().every((link) => !(traffic.get(link)?.unanswered > 0));

  function passReplies(thenHold) {
    for (const { replies } of links()) {
      replies.held = false;
      replies.flush();
      replies.held = thenHold;
    }
  }

  return async function count(call) {
    let trips = 0;
    let ended = false;
    asked = false;
    passReplies(true);
    const ending = call().finally(() => (ended = true));
    ending.catch(() => {});
    for (;;) {
      for (idleTurns = 0; idleTurns < IDLE_TURNS || !answered(); idleTurns++) await nextTurn();
      if (ended) break;
      if (asked) trips++;
      asked = false;
      passReplies(true);
    }
    passReplies(false);
    await ending;
    return trips;
  };
}

module.exports = { roundTripCounter };

const { CLIENT_FAULTS } = require('./client-faults');
const { seeded } = require('../random');
const { ALONE, SERVER_FAULTS } = require('./server-faults');
const { KEYS, TTL } = require('../workload');

/** Deals every item once, in a new order each time, so that a short run meets as many as it can. */
function* deal(items, random) {
  for (;;) yield* random.shuffle(items);
}

/**
 * The endless rounds of a seed: `{ server, client, keys, length }`. `server` and `client` name the faults, of
 * which one may be missing. The holders of `keys` are kept at work, and the faults aim at the first.
 * Other `kinds` give other keys, but the same faults.
 */
function* schedule(seed, topology, kinds) {
  const servers = deal(Object.keys(SERVER_FAULTS[topology]), seeded(`${seed}/servers`));
  const clients = deal(Object.keys(CLIENT_FAULTS), seeded(`${seed}/clients`));
  const random = seeded(`${seed}/rounds`);
  const aim = seeded(`${seed}/keys`);
  const held = kinds.filter((kind) => kind !== 'rate limit' && kind !== 'short holds');
  const round = (faults) => ({
    ...faults,
    keys: aim
      .shuffle(held)
      .slice(0, 2)
      .map((kind) => aim.pick(KEYS[kind])),
    length: random.between(1.75 * TTL, 2.25 * TTL),
  });

  // Every run opens with the fault that an ordinary lock cannot survive.
  yield { ...round({ client: 'partition a holder' }), keys: KEYS.mutex };
  for (;;) {
    for (let count = 0; count < 2; count++) {
      const server = servers.next().value;
      const together = random.chance(0.5) && !ALONE.includes(server);
      yield round({ server, client: together ? clients.next().value : undefined });
    }
    yield round({ client: clients.next().value });
  }
}

module.exports = { schedule };

// Faults of Redis, each aimed at the server that has the round's lock. Each fault takes the round's scene,
// resolves when it is over, and writes into the history what it did that the promises leave out.
const { now, sleep } = require('../../support/wait');
const { CLUSTER, FAILOVER, HAPROXY, SENTINEL, SPLIT } = require('./failovers');
const { AFTER_RESTART, each, HEAD_START, losing, pause, restart, takeDown, target } = require('./steps');
const { KEYS, lockKey, STATE_KEYS, TTL } = require('../workload');

/** As its other users would: through the one address if there is one, or else on each primary. */
async function flush(scene, ...command) {
  const { topology } = scene;
  const primaries = topology.primaries?.() ?? (topology.primaryOf ? [await target(scene)] : topology.servers);
  const lost = await losing(scene);
  await each(topology.client ? [topology] : await primaries, ({ client }) => client.call(...command));
  lost();
}

const EVERYWHERE = {
  async 'flush all data'(scene) {
    await flush(scene, 'FLUSHALL');
    await sleep(AFTER_RESTART);
  },

  /** The second may come while leases are being put back, or long after. */
  async 'flush twice'(scene) {
    await flush(scene, 'FLUSHDB', 'ASYNC');
    await sleep(scene.random.pick([5, 20, 100, 500, 1500]));
    await flush(scene, 'FLUSHDB', 'ASYNC');
    await sleep(AFTER_RESTART);
  },

  /** The holder cannot put its lease back, so only the others' memory of it keeps them out. */
  async 'flush behind the back of a holder'(scene) {
    const { route } = scene.worker;
    route.blackhole();
    await flush(scene, 'FLUSHALL');
    await sleep(AFTER_RESTART);
    route.heal();
  },

  async 'delete a held key'(scene) {
    const { topology, history, key } = scene;
    const servers = topology.primaryOf ? [await target(scene)] : topology.servers;
    const from = now();
    await each(servers, ({ client }) => client.del(lockKey(key)));
    history.deleted.push({ key, from, to: now() });
    await sleep(scene.length);
  },

  async 'flush scripts'({ topology }) {
    for (let times = 0; times < 3; times++) {
      await each(topology.servers, ({ client }) => client.script('FLUSH'));
      await sleep(500);
    }
  },
};

const ONE_PRIMARY = {
  'restart empty': async (scene) => restart(scene, [await target(scene)]),

  'restart from an old snapshot': async (scene) => restart(scene, [await target(scene)], { snapshot: true }),
};

const SINGLE = {
  /** The other server is no replica. Locks are taken there, and are still held when the address comes back. */
  async 'switch to another server and back'(scene) {
    const { topology, fleet, worker } = scene;
    const [server] = topology.servers;
    const moveTo = ({ port }, { route }) => {
      route.to(server).target = port;
      route.heal();
      route.cut();
    };
    const lost = await losing(scene);
    for (const member of fleet.workers) moveTo(topology.spare, member);
    await sleep(AFTER_RESTART);
    const holders = await each([KEYS.mutex[0], KEYS['several keys'][0]], (key) => fleet.pin(key, TTL));
    // The holder is the last to get back, so that the others have the chance to overtake it.
    const last = holders.find(Boolean) ?? worker;
    last.route.refuse();
    for (const member of fleet.workers) if (member !== last) moveTo(server, member);
    await sleep(HEAD_START);
    moveTo(server, last);
    lost();
    await sleep(AFTER_RESTART);
  },

  'stop for a while': (scene) => restart(scene, scene.topology.servers, { downFor: scene.length }),

  'pause the server': ({ topology, length }) => pause(topology.servers, length),

  async 'run out of memory'(scene) {
    const { history } = scene;
    const server = await target(scene);
    const evictions = async () => (await server.info('stats')).evicted_keys;
    const [before, from] = [await evictions(), now()];
    await server.client.config('SET', 'maxmemory', 1);
    await sleep(scene.length);
    await server.client.config('SET', 'maxmemory', '64mb');
    if ((await evictions()) !== before)
      history.losses.push({ keys: Object.values(STATE_KEYS), from, to: now() });
  },
};

const some = ({ topology, random }, count) => random.shuffle(topology.servers).slice(0, count);

const QUORUM = {
  'kill a minority': (scene) => takeDown(some(scene, 2), scene.length),
  'pause a minority': (scene) => pause(some(scene, 2), scene.length),
  'pause a majority': (scene) => pause(some(scene, 3), scene.length),
  'restart a majority empty': (scene) => restart(scene, some(scene, 3)),
  'restart all from old snapshots': (scene) => restart(scene, scene.topology.servers, { snapshot: true }),

  /** The holder has three servers, the others have three, and the one that they share forgets the holder. */
  async 'restart the server between two majorities'(scene) {
    const { topology, fleet, worker } = scene;
    const [a, b, middle, c, d] = topology.servers;
    for (const { route } of fleet.workers) {
      for (const server of route === worker.route ? [c, d] : [a, b]) route.to(server).refuse();
    }
    // A lease passes, so that only the holder's own three servers still know of it.
    await sleep(TTL);
    await restart(scene, [middle]);
    for (const { route } of fleet.workers) route.heal();
  },
};

/** With a Redis key, on its shard only. */
async function failOver(scene, key) {
  const lost = await losing(scene, key && scene.topology.primaryOf(key));
  await scene.topology.failover(key);
  lost();
  await sleep(AFTER_RESTART);
}

const PROXY = {
  'fail over a shard whose replica lags': (scene) => failOver(scene, lockKey(scene.key)),
  'fail over every shard while replicas lag': (scene) => failOver(scene),

  /** Nothing is lost, so nothing is excused. */
  async 'fail over to replicas that have everything'({ topology }) {
    await topology.failover();
    await sleep(AFTER_RESTART);
  },

  'pause the proxy': ({ topology, length }) => pause([topology.endpoint], length),

  'pause a shard': async (scene) => pause([await target(scene)], scene.length),
};

const SERVER_FAULTS = {
  single: { ...EVERYWHERE, ...ONE_PRIMARY, ...SINGLE },
  sentinel: { ...EVERYWHERE, ...ONE_PRIMARY, ...FAILOVER, ...SPLIT, ...SENTINEL },
  haproxy: { ...EVERYWHERE, ...ONE_PRIMARY, ...FAILOVER, ...SENTINEL, ...HAPROXY },
  cluster: { ...EVERYWHERE, ...ONE_PRIMARY, ...FAILOVER, ...SPLIT, ...CLUSTER },
  quorum: { ...EVERYWHERE, ...QUORUM },
  proxy: { ...EVERYWHERE, ...PROXY },
};

async function snapshot({ topology }) {
  await each(topology.servers, ({ client }) => client.save());
  await sleep(500);
}

async function lag({ topology }, key) {
  await topology.lag(key);
  await sleep(300);
}

/** What comes before the round's holders take their locks, so that the data which survives has never seen them. */
const PRELUDES = {
  'restart from an old snapshot': snapshot,
  'restart all from old snapshots': snapshot,
  'fail over a shard whose replica lags': (scene) => lag(scene, lockKey(scene.key)),
  'fail over every shard while replicas lag': (scene) => lag(scene),
  async 'kill a primary whose replica lags'(scene) {
    // Sentinels come through the same proxy; only a replica acknowledges with REPLCONF, once a second.
    const { peerProxy } = await target(scene);
    await peerProxy.when('requests', 'REPLCONF', (link) => link.hold('replies'));
    await sleep(300);
  },
};

/** These use the workers' own proxies, so no fault of a client goes with them. */
const ALONE = [
  'flush behind the back of a holder',
  'isolate a primary with its holder',
  'restart the server between two majorities',
  'switch to another server and back',
];

module.exports = { ALONE, PRELUDES, SERVER_FAULTS };

// Faults of Redis, each aimed at the server that has the round's lock. Each fault takes the round's scene,
// resolves when it is over, and writes into the history what it did that the promises leave out.
const { now, sleep, until } = require('../support/wait');
const { hasRole } = require('./topologies');
const { KEYS, lockKey, STATE_KEYS, TTL } = require('./workload');

const REDIS_KEYS = Object.values(STATE_KEYS);

/** Holders stay at work until the quiet period is over, so that one whom Redis forgot would be overlapped. */
const AFTER_RESTART = TTL + 1000;
const AFTER_FAILOVER = TTL + 3500;
const HEAD_START = 600;

const each = (items, act) => Promise.all(items.map(act));
const target = ({ topology, key }) => topology.primaryOf(lockKey(key));

/** Records that `server`, or else every one, is about to lose its counts and marks. Gives a function that ends the span. */
async function losing({ topology, history }, server) {
  const homes = server && topology.primaryOf && (await each(REDIS_KEYS, (key) => topology.primaryOf(key)));
  const keys = REDIS_KEYS.filter((_, index) => !homes || homes[index] === server);
  const loss = { keys, from: now(), to: Infinity };
  history.losses.push(loss);
  return () => void (loss.to = now());
}

async function restart(scene, servers, { snapshot = false, downFor = 0 } = {}) {
  const lost = await losing(scene, servers[0]);
  await each(servers, (server) => server.kill());
  // The holder is the last to get back in, so that the others have the chance to overtake it.
  const barriers = servers.map((server) =>
    scene.worker.route.to(scene.topology.endpoint ?? server).tap(({ link }) => link.cut()),
  );
  await sleep(downFor);
  await each(servers, (server) => server.start({ snapshot }));
  lost();
  await sleep(HEAD_START);
  for (const lift of barriers) lift();
  await sleep(AFTER_RESTART - HEAD_START);
}

async function pause(servers, length) {
  for (const server of servers) server.pause();
  await sleep(length);
  for (const server of servers) server.resume();
}

async function takeDown(servers, length) {
  await each(servers, (server) => server.kill());
  await sleep(length);
  await each(servers, (server) => server.start());
}

/** It starts as a primary, and the Sentinels may still name it. Counts and marks that it takes then are lost too. */
async function comeBack({ history }, primary) {
  await primary.start();
  const from = now();
  let loss;
  for (; now() < from + AFTER_FAILOVER; await sleep(50)) {
    const names = await primary.client.keys('lock:~locked:*').catch(() => []);
    const keys = REDIS_KEYS.filter((key) => names.includes(key));
    if (keys.length === 0 || (await primary.info('replication')).role !== 'master') continue;
    if (!loss) history.losses.push((loss = { keys: [], from }));
    Object.assign(loss, { keys: [...new Set([...loss.keys, ...keys])], to: now() });
  }
}

async function shard(scene) {
  const primary = await target(scene);
  return { primary, replica: await scene.topology.replicaOf(primary) };
}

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

const FAILOVER = {
  async 'kill a primary whose replica has everything'(scene) {
    const { primary, replica } = await shard(scene);
    await primary.client.client('PAUSE', 10_000, 'WRITE');
    const { master_repl_offset: offset } = await primary.info('replication');
    await until(async () => +(await replica.info('replication')).slave_repl_offset >= +offset);
    await primary.kill();
    await hasRole(replica, 'master');
    await comeBack(scene, primary);
  },

  async 'kill a primary whose replica lags'(scene) {
    const { primary, replica } = await shard(scene);
    const lost = await losing(scene, primary);
    await primary.kill();
    primary.peerProxy.cut();
    primary.peerProxy.heal();
    await hasRole(replica, 'master');
    lost();
    await comeBack(scene, primary);
  },

  async 'pause a primary until it is deposed'(scene) {
    const { primary, replica } = await shard(scene);
    const lost = await losing(scene, primary);
    primary.pause();
    await hasRole(replica, 'master');
    await sleep(scene.length);
    primary.resume();
    scene.aftermath.push(hasRole(primary, 'slave').then(lost));
    await sleep(AFTER_FAILOVER - scene.length);
  },

  'kill a replica': async (scene) => takeDown([(await shard(scene)).replica], scene.length),

  'pause a replica': async (scene) => pause([(await shard(scene)).replica], scene.length),
};

const SPLIT = {
  /** The holder and one more worker reach only the old primary, which goes on answering; the rest lose it. */
  async 'isolate a primary with its holder'(scene) {
    const { topology, fleet, worker } = scene;
    const { primary, replica } = await shard(scene);
    const lost = await losing(scene, primary);
    const companion = fleet.workers.find((other) => other !== worker);
    topology.isolate(primary);
    for (const member of fleet.workers) {
      const inside = member === worker || member === companion;
      const path = member.route.to(primary);
      for (const proxy of member.route.proxies) if (inside !== (proxy === path)) proxy.blackhole();
    }
    await hasRole(replica, 'master');
    await sleep(AFTER_FAILOVER + TTL);
    topology.heal();
    for (const { route } of fleet.workers) route.heal();
    scene.aftermath.push(hasRole(primary, 'slave').then(lost));
  },
};

/** Once `replica` has been promoted, one worker's connections break, so its new ones lead there. */
async function reconnectBystander({ fleet, worker }, replica) {
  await hasRole(replica, 'master');
  await sleep(HEAD_START);
  fleet.workers.find((other) => other !== worker).route.cut();
  await sleep(AFTER_FAILOVER + TTL);
}

const HAPROXY = {
  /** The workers' connections stay on the old primary, which goes on answering. */
  async 'cut a primary off from its replica and the Sentinels'(scene) {
    const { topology } = scene;
    const { primary, replica } = await shard(scene);
    const lost = await losing(scene, primary);
    topology.isolate(primary);
    await reconnectBystander(scene, replica);
    topology.heal();
    scene.aftermath.push(hasRole(primary, 'slave').then(lost));
  },

  async 'fail over by hand, and reconnect a bystander'(scene) {
    const { replica } = await shard(scene);
    await Promise.all([SENTINEL['fail over by hand'](scene), reconnectBystander(scene, replica)]);
  },
};

const SENTINEL = {
  'kill a Sentinel': ({ topology, random, length }) => takeDown([random.pick(topology.sentinels)], length),

  async 'fail over by hand'(scene) {
    const primary = await target(scene);
    const lost = await losing(scene, primary);
    await scene.topology.failover();
    scene.aftermath.push(hasRole(primary, 'slave').then(lost));
    await sleep(AFTER_FAILOVER);
  },
};

const CLUSTER = {
  async 'move a held slot'(scene) {
    const { topology, random, key, length } = scene;
    const from = await target(scene);
    const to = random.pick((await topology.primaries()).filter((primary) => primary !== from));
    await topology.moveSlot(lockKey(key), to, () => sleep(length / 2));
  },

  /** The primary stops taking writes first, so nothing is lost and nothing is excused. */
  async 'hand a shard to its replica'(scene) {
    const { replica } = await shard(scene);
    await replica.client.cluster('FAILOVER');
    await hasRole(replica, 'master');
    await sleep(AFTER_FAILOVER);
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

// Faults of a primary that has replicas, under Sentinel or in a Cluster.
const { now, sleep, until } = require('../../support/wait');
const { AFTER_FAILOVER, HEAD_START, losing, pause, REDIS_KEYS, takeDown, target } = require('./steps');
const { hasRole } = require('../topologies');
const { lockKey, TTL } = require('../workload');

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

module.exports = { CLUSTER, FAILOVER, HAPROXY, SENTINEL, SPLIT };

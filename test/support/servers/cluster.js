const slotOf = require('cluster-key-slot');
const { Cluster } = require('ioredis');
const { host, reservePort } = require('../network/ports');
const { startProxy } = require('../network/proxy');
const { natMap, startMember, stopAll, synced, times } = require('./replication');
const { until } = require('../wait');

const SLOTS = 16384;
const SHARDS = 3;

async function startNode({ nodeTimeout = 2000, config, ...options }) {
  const bus = await reservePort();
  const busProxy = options.partitionable ? await startProxy(bus.port) : undefined;
  const busPort = (busProxy ?? bus).port;
  const clusterConfig = {
    'cluster-enabled': 'yes',
    'cluster-port': bus.port,
    'cluster-announce-ip': host,
    'cluster-announce-bus-port': busPort,
    'cluster-node-timeout': nodeTimeout,
    'cluster-require-full-coverage': 'no',
    'cluster-allow-replica-migration': 'no',
    'cluster-replica-validity-factor': 0,
  };
  const node = await startMember(
    { ...options, config: { ...clusterConfig, ...config } },
    'cluster-announce-port',
  );
  return Object.assign(node, { bus, busProxy, busPort, id: await node.client.cluster('MYID') });
}

async function form(servers) {
  const primaries = servers.slice(0, SHARDS);
  const edge = (shard) => Math.floor((shard * SLOTS) / SHARDS);
  for (const [index, { client }] of servers.entries()) {
    await client.cluster('SET-CONFIG-EPOCH', index + 1);
    if (index < SHARDS) await client.cluster('ADDSLOTSRANGE', edge(index), edge(index + 1) - 1);
  }
  for (const [index, { client }] of servers.entries()) {
    for (const peer of servers.slice(0, index))
      await client.cluster('MEET', host, peer.peerPort, peer.busPort);
  }
  await Promise.all(
    servers.slice(SHARDS).map(async (replica, index) => {
      const primary = primaries[index % SHARDS];
      await until(() => replica.client.cluster('REPLICATE', primary.id), 'the replica to meet its primary');
      // A node pings one peer a second, so gossip would take seconds to spread the new role. A MEET carries it now.
      for (const peer of servers.filter((server) => server !== replica))
        await replica.client.cluster('MEET', host, peer.peerPort, peer.busPort);
      await synced(replica, primary);
    }),
  );
}

/**
 * Three shards with `replicas` (1) replicas each. Takes the options of `startRedis`, `nodeTimeout` and
 * `partitionable`. A Cluster is given as a client, so pass `connect()` as `redis`, or `lockOptions` to `startInstance`.
 */
async function startCluster({ replicas = 1, ...options } = {}) {
  const servers = await times(SHARDS * (replicas + 1), () => startNode(options));
  const proxies = servers.flatMap((server) => [server.peerProxy, server.busProxy]).filter(Boolean);
  const nodes = servers.map(({ port }) => ({ host, port }));
  const clientOptions = {
    ...(options.partitionable && { natMap: natMap(servers) }),
    ...(options.password && { redisOptions: { password: options.password } }),
  };
  const clients = [];
  const isolated = new Set();
  const reachable = () => servers.filter((server) => server.running && !isolated.has(server));

  /** Resolves when every running node is up and sees every other in its role. */
  const settled = () =>
    until(async () => {
      const views = new Set();
      for (const { client } of reachable()) {
        if (!(await client.cluster('INFO')).includes('cluster_state:ok')) return false;
        const lines = (await client.cluster('NODES')).trim().split('\n');
        const rows = lines.map((line) => line.split(' '));
        views.add(String(rows.map(([id, , , primary, , , , , ...slots]) => [id, primary, slots]).sort()));
      }
      return views.size === 1;
    }, 'the Cluster to agree');

  /** The primary of a Redis key (with its prefix), as `witness` sees it. */
  async function primaryOf(key, witness = reachable()[0]) {
    const slot = slotOf(key);
    const ranges = await witness.client.cluster('SLOTS');
    const [, , [, , id]] = ranges.find(([from, to]) => from <= slot && slot <= to);
    return servers.find((server) => server.id === id);
  }

  async function replicaOf(primary) {
    const [line] = await reachable()[0].client.cluster('REPLICAS', primary.id);
    return servers.find((server) => line?.startsWith(server.id));
  }

  /** Moves the slot of a Redis key to the primary `to`. `pause` is awaited before and after the keys move. */
  async function moveSlot(key, to, pause = () => {}) {
    const slot = slotOf(key);
    const from = await primaryOf(key);
    await to.client.cluster('SETSLOT', slot, 'IMPORTING', from.id);
    await from.client.cluster('SETSLOT', slot, 'MIGRATING', to.id);
    await pause();
    for (let keys; (keys = await from.client.cluster('GETKEYSINSLOT', slot, 100)).length > 0;) {
      await from.client.call('MIGRATE', host, to.port, '', 0, 5000, 'KEYS', ...keys);
    }
    await pause();
    for (const { client } of [to, from]) await client.cluster('SETSLOT', slot, 'NODE', to.id);
    await settled();
  }

  await form(servers);
  await settled();
  return {
    servers,
    lockOptions: { redis: { cluster: nodes, options: clientOptions } },
    settled,
    primaryOf,
    replicaOf,
    moveSlot,
    /** Adds a primary that has no slots yet. */
    async addShard() {
      const node = await startNode({ ...options, partitionable: false });
      for (const peer of servers) await node.client.cluster('MEET', host, peer.peerPort, peer.busPort);
      servers.push(node);
      await until(
        async () => (await node.client.cluster('INFO')).includes('cluster_state:ok'),
        'the new node',
      );
      await settled();
      return node;
    },
    /** A new client, which `stop()` closes. */
    connect(extra) {
      const client = new Cluster(nodes, { ...clientOptions, ...extra }).on('error', () => {});
      clients.push(client);
      return client;
    },
    /** Cuts a node off from all other nodes; clients still reach it. Needs `partitionable`. */
    isolate(node) {
      isolated.add(node);
      node.peerProxy.blackhole();
      node.busProxy.blackhole();
      // Its own calls to the others are told apart by the sender's id, at byte 40 of a bus message.
      for (const { busProxy } of servers) {
        busProxy.tap(({ link }) => {
          if (link.greeting?.toString('latin1', 40, 80) === node.id) link.hold();
        });
      }
    },
    heal() {
      isolated.clear();
      for (const proxy of proxies) proxy.heal();
    },
    async stop() {
      for (const client of clients) client.disconnect();
      await stopAll([...servers, ...proxies]);
      for (const { bus } of servers) bus.release();
    },
  };
}

module.exports = { startCluster };

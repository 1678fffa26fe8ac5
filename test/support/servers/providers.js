// Imitations of rented Redis: real servers, with ACL rules, behind a gateway. Where a provider's documentation is
// silent, a profile takes the case that is harder for a lock, and says so.
const { Redis } = require('ioredis');
const { SCRIPTS, startGateway, TENANT } = require('../network/gateway');
const { startRedis } = require('./redis-server');
const { follow, startReplicated, stopAll, synced, times } = require('./replication');
const { bulk } = require('../network/resp');
const { until } = require('../wait');

const ADMINISTRATION = '-acl -bgsave -config -debug -migrate -replicaof -save -shutdown -slaveof';
const CROSS_SLOT = "CROSSSLOT Keys in request don't hash to the same slot";
const GATEWAY_ID = 'c0ffee'.padEnd(40, '0');
const COMMON_INFO = { redis_version: true, redis_mode: true, connected_clients: true, cluster_enabled: true };

const unknown = (name) => new Error(`ERR unknown command '${name}'`);

/**
 * Starts `shards` (1) primaries, each with `replicas` (1), behind one address. The rest of a profile, all optional:
 *
 * - `denied`: ACL rules for what neither a client nor its scripts may run. The gateway still serves INFO and PUBLISH.
 * - `info`: the fields of INFO, each `true` for the server's own value, or the text to give instead.
 * - `refusesInfo`: the client may not run INFO either.
 * - `answer(name, command, gateway)`: a reply that the gateway gives by itself, or undefined.
 * - `crossSlot`: the error for keys in several slots. With `splitsCommands`, DEL and its kin may have such keys.
 * - `hashed(key)`: what is hashed to find a key's slot, where that is not the key.
 * - `waitsForAllWrites`: WAIT covers the writes of other connections too.
 * - `closesConnections`, `promoted(server)`: what else happens at a failover.
 * - `binary`, `config`: as for `startRedis`.
 */
async function startProvider({
  shards: count = 1,
  replicas = 1,
  denied = '',
  binary,
  config,
  ...profile
} = {}) {
  const user = `${TENANT} on nopass ~* +@all ${ADMINISTRATION} ${denied}`;
  const shards = await times(count, () =>
    startReplicated({
      binary,
      replicas,
      partitionable: true,
      config: { maxmemory: '256mb', 'maxmemory-policy': 'volatile-lru', user, ...config },
    }),
  );
  const servers = shards.flatMap((shard) => shard.servers);
  const openChannels = async (server) => {
    // Redis 6.0 has no rules for channels.
    if ((await server.info()).redis_version.startsWith('6.0.')) return;
    await server.client.acl('SETUSER', TENANT, 'allchannels');
  };
  await Promise.all(servers.map(openChannels));
  const gateway = await startGateway(shards, { crossSlot: CROSS_SLOT, ...profile });
  const client = new Redis(gateway.url, { lazyConnect: true, enableReadyCheck: false }).on('error', () => {});
  const lagging = new Set();
  const chosen = (key) => (key === undefined ? shards : [gateway.shardOf(key)]);

  /** Ends any WAIT, which on a primary that has lost its replica would hold up the commands behind it. */
  const drained = (shard) =>
    until(async () => {
      const clients = await shard.primary.client.client('LIST');
      for (const [, id] of clients.matchAll(/^id=(\d+) .* flags=b /gm))
        await shard.primary.client.client('UNBLOCK', id);
      return gateway.idle(shard);
    }, 'the primary to answer what it was sent');

  async function promote(shard) {
    const { primary: old, replica } = shard;
    await drained(shard);
    if (!lagging.delete(shard)) await synced(replica, old);
    await replica.client.replicaof('NO', 'ONE');
    await profile.promoted?.(replica);
    Object.assign(shard, { primary: replica, replica: old });
    gateway.move(shard);
  }

  async function replaceReplica({ primary, replica }) {
    await replica.kill();
    replica.peerProxy.cut();
    replica.peerProxy.heal();
    await replica.start();
    await openChannels(replica);
    await follow(replica, primary);
  }

  return {
    servers,
    /** The gateway. `startRoute` puts its proxy before this. */
    endpoint: gateway,
    url: gateway.url,
    lockOptions: { redis: gateway.url },
    /** Another program's connection to the address. */
    client,
    /** The server that now has a Redis key (with its prefix). */
    primaryOf: (key) => gateway.shardOf(key).primary,
    /** From now on replicas get no writes, so the next `failover()` loses them. With a Redis key, on its shard only. */
    async lag(key) {
      for (const shard of chosen(key).filter((each) => !lagging.has(each))) {
        await synced(shard.replica, shard.primary);
        shard.primary.peerProxy.blackhole();
        lagging.add(shard);
      }
    },
    /** Replicas take over, and then get replicas of their own. With a Redis key, on its shard only. One at a time. */
    async failover(key) {
      gateway.pause();
      try {
        await Promise.all(chosen(key).map(promote));
        if (profile.closesConnections) gateway.cut();
      } finally {
        gateway.resume();
      }
      await Promise.all(chosen(key).map(replaceReplica));
    },
    async stop() {
      client.disconnect();
      await stopAll([gateway, ...shards]);
    },
  };
}

/**
 * Redis Enterprise, Redis Cloud and Azure Managed Redis: INFO has other fields and is refused in scripts, and a
 * failover happens behind open connections. Assumed: `run_id` outlasts a failover, and scripts do not.
 */
function startEnterprise(options) {
  return startProvider({
    denied: '-info -role',
    info: { ...COMMON_INFO, run_id: GATEWAY_ID, role: true, used_memory: true, maxmemory_policy: true },
    crossSlot: `ERR ${CROSS_SLOT}`,
    splitsCommands: true,
    ...options,
  });
}

/** What a Cluster of one node, which has every slot, says about itself. */
function describeCluster([, subcommand], { host, port }) {
  const answers = {
    slots: [[0, 16383, [bulk(host), port, bulk(GATEWAY_ID)]]],
    nodes: bulk(`${GATEWAY_ID} ${host}:${port}@0 myself,master - 0 0 0 connected 0-16383\n`),
    info: bulk(
      'cluster_state:ok\r\ncluster_slots_assigned:16384\r\ncluster_known_nodes:1\r\ncluster_size:1\r\n',
    ),
    myid: bulk(GATEWAY_ID),
  };
  return answers[String(subcommand).toLowerCase()] ?? unknown(`cluster ${subcommand}`);
}

/**
 * ElastiCache Serverless: shards that look like a Cluster of one node, with no WAIT or KEYS, no script without a key,
 * and at most 3,999 arguments. Assumed: scripts may not run INFO or PUBLISH and are lost in a failover, and INFO has no
 * memory section and a `run_id` that never changes, or with `runId: false` none.
 * `clusterOptions` are the `lockOptions` that reach it through a `Cluster`.
 */
async function startElastiCache({ runId = true, ...options } = {}) {
  const provider = await startProvider({
    shards: 2,
    denied: '-info -publish',
    info: {
      ...COMMON_INFO,
      redis_mode: 'cluster',
      cluster_enabled: '1',
      role: true,
      run_id: runId && GATEWAY_ID,
    },
    answer(name, command, gateway) {
      if (command.length > 4000) return new Error('ERR too many arguments');
      if (['wait', 'keys', 'memory', 'object', 'psubscribe', 'function', 'fcall'].includes(name))
        return unknown(name);
      if (name === 'client' && /^(id|info|list|kill|pause)$/i.test(command[1])) return unknown(name);
      if (SCRIPTS.has(name) && Number(command[2]) === 0)
        return new Error('ERR Lua scripts without any input keys are not supported.');
      return name === 'cluster' ? describeCluster(command, gateway) : undefined;
    },
    ...options,
  });
  const { host, port } = provider.endpoint;
  const stated = { evictionPolicy: 'volatile-lru' };
  return {
    ...provider,
    lockOptions: { ...provider.lockOptions, ...stated },
    clusterOptions: { redis: { cluster: [{ host, port }] }, ...stated },
  };
}

/**
 * Upstash: INFO has no `run_id` and no replication, and WAIT covers every connection's writes. With eviction on,
 * `policy` is 'optimistic-volatile'. A free database has `replicas: 0`. Assumed: scripts may not run INFO, and
 * both they and connections outlast a failover, so that nothing shows it.
 */
function startUpstash({ policy = 'noeviction', ...options } = {}) {
  const scripts = new Set();
  return startProvider({
    denied: '-info -role',
    config: { 'maxmemory-policy': 'noeviction' },
    info: { ...COMMON_INFO, used_memory: true, maxmemory: true, maxmemory_policy: policy },
    waitsForAllWrites: true,
    answer(name, [, first, second]) {
      if (name === 'eval') scripts.add(String(first));
      if (name === 'script' && /^load$/i.test(first)) scripts.add(String(second));
      if (name === 'script' && /^flush$/i.test(first)) scripts.clear();
    },
    promoted: ({ client }) => Promise.allSettled([...scripts].map((text) => client.script('LOAD', text))),
    ...options,
  });
}

/** Azure Cache for Redis: Redis 6.0 without CONFIG, behind a load balancer that drops connections at a failover. */
function startAzureCache(options) {
  return startProvider({ binary: process.env.REDIS_6_SERVER, closesConnections: true, ...options });
}

/** How to start each server of `npm run test:providers`. */
const PROVIDERS = {
  enterprise: startEnterprise,
  'sharded enterprise': (options) => startEnterprise({ shards: 2, ...options }),
  elasticache: startElastiCache,
  upstash: startUpstash,
  azure: startAzureCache,
  'redis 6.0': (options) => startRedis({ binary: process.env.REDIS_6_SERVER, ...options }),
  'redis 8': (options) => startRedis({ binary: process.env.REDIS_8_SERVER, ...options }),
};

const PROGRAMS = {
  valkey: 'VALKEY_SERVER',
  azure: 'REDIS_6_SERVER',
  'redis 6.0': 'REDIS_6_SERVER',
  'redis 8': 'REDIS_8_SERVER',
};

/** Whether the program for a kind of server was found. Where it was not the test command says so, and in CI it fails. */
const isAvailable = (kind) => !(kind in PROGRAMS) || Boolean(process.env[PROGRAMS[kind]]);

module.exports = {
  isAvailable,
  PROVIDERS,
  startAzureCache,
  startElastiCache,
  startEnterprise,
  startProvider,
  startUpstash,
};

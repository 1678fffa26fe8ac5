// The topologies behind one face: `primaryOf(redisKey)` gives the server that decides on a key, and
// `recovered()` resolves when the topology could stand the next fault.
const { startHaproxy } = require('../support/servers/haproxy');
const { startEnterprise } = require('../support/servers/providers');
const {
  follow,
  startCluster,
  startQuorum,
  startRedis,
  startSentinel,
  synced,
} = require('../support/servers');
const { until } = require('../support/wait');

const hasRole = (server, role) =>
  until(
    async () => (await server.info('replication')).role === role,
    `port ${server.port} to be a ${role}`,
    60_000,
  );

function underSentinel(group) {
  const replicaOf = (primary) => group.servers.find((server) => server !== primary);
  async function recovered() {
    const primary = await group.currentPrimary();
    // Left alone, the Sentinels take some 15 s to demote a former primary and to see that they have.
    for (const { client } of group.sentinels) await client.call('SENTINEL', 'DEBUG', 'info-period', 1000);
    await follow(replicaOf(primary), primary);
    await replicaOf(primary).client.config('REWRITE');
    await group.settled();
  }
  return { ...group, primaryOf: group.currentPrimary, replicaOf, recovered };
}

const TOPOLOGIES = {
  async single() {
    // As most managed Redis is set up.
    const config = { maxmemory: '64mb', 'maxmemory-policy': 'volatile-lru' };
    const [server, spare] = await Promise.all([startRedis({ config }), startRedis({ config })]);
    const { servers, lockOptions } = server;
    const stop = () => Promise.all([server.stop(), spare.stop()]);
    return { servers, spare, lockOptions, primaryOf: () => server, recovered() {}, stop };
  },

  sentinel: async () => underSentinel(await startSentinel({ partitionable: true })),

  /** The workers know only HAProxy's address, and it moves only their new connections. */
  haproxy: async () => underSentinel(await startHaproxy({ partitionable: true })),

  async cluster() {
    const cluster = await startCluster({ partitionable: true });
    async function primaries() {
      const roles = await Promise.all(cluster.servers.map((server) => server.info('replication')));
      return cluster.servers.filter((_, index) => roles[index].role === 'master');
    }
    async function recovered() {
      await cluster.settled();
      for (const primary of await primaries()) await synced(await cluster.replicaOf(primary), primary);
    }
    return { ...cluster, primaries, recovered };
  },

  async quorum() {
    return { ...(await startQuorum()), recovered() {} };
  },

  /** With two shards, one can lose its locks while the other keeps the record of the server's epoch. */
  async proxy() {
    return { ...(await startEnterprise({ shards: 2 })), recovered() {} };
  },
};

module.exports = { hasRole, TOPOLOGIES };

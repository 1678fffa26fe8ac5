const { host } = require('../network/ports');
const { startRedis } = require('./redis-server');
const { natMap, startReplicated, stopAll, times } = require('./replication');
const { until } = require('../wait');

const name = 'locks';

/** A primary and its replica under three Sentinels. Takes the options of `startReplicated`, and `downAfter`. */
async function startSentinel({ downAfter = 2000, ...options } = {}) {
  const group = await startReplicated(options);
  const { servers } = group;
  const sentinels = await times(3, () =>
    startRedis({
      binary: options.binary,
      password: options.password,
      sentinel: true,
      config: {
        'sentinel monitor': `${name} ${host} ${group.primary.peerPort} 2`,
        'sentinel down-after-milliseconds': `${name} ${downAfter}`,
        'sentinel failover-timeout': `${name} 3000`,
        ...(options.password && { 'sentinel auth-pass': `${name} ${JSON.stringify(options.password)}` }),
      },
    }),
  );
  const running = () => sentinels.filter((sentinel) => sentinel.running);

  /** The server that most Sentinels call the primary. */
  const currentPrimary = () =>
    until(async () => {
      const answers = await Promise.all(
        running().map(({ client }) => client.call('SENTINEL', 'GET-MASTER-ADDR-BY-NAME', name)),
      );
      const votes = (server) => answers.filter(([, port]) => +port === server.peerPort).length;
      return servers.find((server) => votes(server) > answers.length / 2);
    }, 'the Sentinels to agree');

  /** Resolves when every Sentinel knows its peers and a healthy replica, so a failover can happen. */
  const settled = () =>
    until(async () => {
      for (const { client } of running()) {
        const peers = await client.call('SENTINEL', 'SENTINELS', name);
        const replicas = await client.call('SENTINEL', 'REPLICAS', name);
        const healthy = replicas.filter((fields) => fields.includes('slave') && fields.includes('ok'));
        if (peers.length < 2 || healthy.length < servers.length - 1) return false;
      }
      return true;
    }, 'the Sentinels to find each other and the replica');

  await settled();
  const redis = {
    name,
    sentinels: sentinels.map(({ port }) => ({ host, port })),
    ...(options.password && { password: options.password, sentinelPassword: options.password }),
    ...(options.partitionable && { natMap: natMap(servers) }),
  };
  return {
    servers,
    sentinels,
    lockOptions: { redis },
    currentPrimary,
    settled,
    /** Asks for a failover, and gives the new primary. */
    async failover() {
      const old = await currentPrimary();
      await until(() => running()[0].client.call('SENTINEL', 'FAILOVER', name), 'a failover to start');
      await until(async () => (await currentPrimary()) !== old, 'a new primary');
      return currentPrimary();
    },
    /** Cuts a primary off from Sentinels and replicas; clients still reach it. Needs `partitionable`. */
    isolate: (server) => server.peerProxy.blackhole(),
    heal() {
      for (const { peerProxy } of servers) peerProxy?.heal();
    },
    stop: () => stopAll([group, ...sentinels]),
  };
}

module.exports = { startSentinel };

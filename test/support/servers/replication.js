const { host } = require('../network/ports');
const { startProxy } = require('../network/proxy');
const { startRedis } = require('./redis-server');
const { until } = require('../wait');

const times = (count, make) => Promise.all(Array.from({ length: count }, (_, index) => make(index)));
const stopAll = async (parts) => void (await Promise.all(parts.map((part) => part?.stop())));

/**
 * Starts a member of a group. With `partitionable`, it announces a proxy, `peerProxy`, as its address: peers
 * come through that, while clients go round it by `natMap`. `announce` names the setting for that.
 */
async function startMember({ partitionable, config, ...options }, announce) {
  const peerProxy = partitionable ? await startProxy() : undefined;
  const server = await startRedis({
    ...options,
    config: { ...(peerProxy && { [announce]: peerProxy.port }), ...config },
  });
  if (peerProxy) peerProxy.target = server.port;
  return Object.assign(server, { peerProxy, peerPort: (peerProxy ?? server).port });
}

/** The `natMap` that sends a client to `portOf(server)` for each announced address. */
function natMap(servers, portOf = (server) => server.port) {
  return Object.fromEntries(
    servers.map((server) => [`${host}:${server.peerPort ?? server.port}`, { host, port: portOf(server) }]),
  );
}

/** Resolves once `replica` has all that `primary` has now, and gets new writes as they happen. */
async function synced(replica, primary) {
  await until(async () => (await replica.info()).master_link_status === 'up', 'the replica to connect');
  await primary.client.publish('synced', '');
  const { master_repl_offset: offset } = await primary.info();
  await until(async () => +(await replica.info()).slave_repl_offset >= +offset, 'the replica to catch up');
}

async function follow(replica, primary) {
  await replica.client.replicaof(host, primary.peerPort ?? primary.port);
  await synced(replica, primary);
}

/** A primary and `replicas` (1) replicas. Takes the options of `startRedis`, and `partitionable`. */
async function startReplicated({ replicas: count = 1, ...options } = {}) {
  const servers = await times(count + 1, () => startMember(options, 'replica-announce-port'));
  const [primary, ...replicas] = servers;
  await Promise.all(replicas.map((replica) => follow(replica, primary)));
  return {
    servers,
    primary,
    replica: replicas[0],
    lockOptions: primary.lockOptions,
    stop: () => stopAll(servers.flatMap((server) => [server, server.peerProxy])),
  };
}

module.exports = { follow, natMap, startMember, startReplicated, stopAll, synced, times };

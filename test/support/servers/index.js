// Real servers for tests, chaos runs and benchmarks. Every topology has `servers`, `stop()` and `lockOptions`:
// the module options that reach it, as plain data. None outlives this process.
const { Cluster } = require('ioredis');
const { startCluster } = require('./cluster');
const { host } = require('../network/ports');
const { startProxy } = require('../network/proxy');
const { startRedis } = require('./redis-server');
const { follow, natMap, startReplicated, stopAll, synced, times } = require('./replication');
const { startSentinel } = require('./sentinel');

/** `size` (5) independent servers. Takes the options of `startRedis`. */
async function startQuorum({ size = 5, ...options } = {}) {
  const servers = await times(size, () => startRedis(options));
  return { servers, lockOptions: { quorum: servers.map(({ url }) => url) }, stop: () => stopAll(servers) };
}

/** Turns `lockOptions` into module options. For a Cluster that makes a client, which `disconnect()` closes. */
function toModuleOptions(lockOptions) {
  const { cluster, options } = lockOptions.redis ?? {};
  if (!Array.isArray(cluster)) return { options: lockOptions, disconnect() {} };
  const redis = new Cluster(cluster, { lazyConnect: true, ...options }).on('error', () => {});
  return { options: { ...lockOptions, redis }, disconnect: () => redis.disconnect() };
}

/**
 * One client's own network path to a topology: a proxy before each server and Sentinel, or before a provider's one
 * address, and the `lockOptions` that use them.
 * The faults of a proxy apply to all of them; `to(server)` gives one.
 */
async function startRoute({ servers, sentinels = [], endpoint, lockOptions: { redis, quorum, ...rest } }) {
  const targets = endpoint ? [endpoint] : [...servers, ...sentinels];
  const proxies = await Promise.all(targets.map((target) => startProxy(target)));
  const to = (server) => proxies[targets.indexOf(server)];
  const address = (server) => ({ host, port: to(server).port });
  // Sentinels too, since each names the others.
  const nat = { natMap: natMap(targets, (server) => to(server).port) };

  function lockOptions() {
    if (quorum) return { quorum: proxies.map(({ url }) => url) };
    if (redis.cluster)
      return { redis: { cluster: servers.map(address), options: { ...redis.options, ...nat } } };
    if (redis.sentinels) return { redis: { ...redis, sentinels: sentinels.map(address), ...nat } };
    return { redis: proxies[0].url };
  }

  const route = { proxies, to, lockOptions: { ...rest, ...lockOptions() }, stop: () => stopAll(proxies) };
  for (const fault of ['cut', 'refuse', 'hold', 'blackhole', 'delay', 'limit', 'drop', 'tap', 'heal']) {
    route[fault] = (...args) => proxies.forEach((proxy) => proxy[fault](...args));
  }
  route.when = (...args) => Promise.race(proxies.map((proxy) => proxy.when(...args)));
  return route;
}

module.exports = {
  follow,
  startCluster,
  startQuorum,
  startRedis,
  startReplicated,
  startRoute,
  startSentinel,
  synced,
  toModuleOptions,
};

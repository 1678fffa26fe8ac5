// The servers that a load runs against, and what they say that it cost them.
import { Redis } from 'ioredis';
import { startCluster, startRedis, startReplicated } from '../test/support/servers/index.js';
import { startWorker } from './child.mjs';
import { median, quantile, sum } from './report/stats.mjs';

const config = { 'latency-tracking-info-percentiles': '99 100' };

/** With the proxy's own work, a round trip then takes about 1 ms more than on loopback. */
const DELAY = 0.95;
const PINGS = 500;

const starters = {
  single: () => startRedis({ config }),
  replica: () => startReplicated({ config }),
  cluster: () => startCluster({ config, replicas: 0 }),
  async delay() {
    const server = await startRedis({ config });
    const proxy = startWorker('delay');
    const port = await proxy.call('listen', { port: server.port });
    const delayed = (on) => proxy.call('setDelay', on ? DELAY : 0);
    await delayed(true);
    return { servers: [server], port, delayed, stop: () => Promise.all([proxy.stop(), server.stop()]) };
  },
};

async function roundTrips(port) {
  const redis = new Redis({ host: '127.0.0.1', port });
  const times = [];
  while (times.length < 2 * PINGS) {
    const began = performance.now();
    await redis.ping();
    times.push(performance.now() - began);
  }
  redis.disconnect();
  // The first half warms up.
  return { ping: median(times.slice(PINGS)), pingP99: quantile(times.slice(PINGS), 0.99) };
}

export async function startTopology(name) {
  const topology = await starters[name]();
  const { servers, port = servers[0].port } = topology;
  const info = (section) => Promise.all(servers.map((server) => server.info(section)));
  const cpu = async () => 1e6 * sum((await info('cpu')).map((i) => +i.used_cpu_sys + +i.used_cpu_user));

  async function scriptTime(percentile) {
    const fields = (await info('latencystats')).flatMap(Object.entries);
    const lines = fields.filter(([field]) => /_eval/.test(field)).map(([, line]) => line);
    return Math.max(0, ...lines.map((line) => new RegExp(`${percentile}=([\\d.]+)`).exec(line)[1] / 1000));
  }

  return {
    name,
    address: { port, cluster: name === 'cluster' },
    ...(await roundTrips(port)),
    version: (await servers[0].info('server')).redis_version,
    restart: () => Promise.all(servers.map((server) => server.restart())),
    stop: () => topology.stop(),
    delayed: topology.delayed,

    /** Adds to the result of `run` the CPU of all servers (µs) and the times of their scripts (ms). */
    async watch(run) {
      await Promise.all(servers.map(({ client }) => client.config('RESETSTAT')));
      const before = await cpu();
      const result = await run();
      const redisCpu = (await cpu()) - before;
      return { ...result, redisCpu, scriptP99: await scriptTime('p99'), scriptMax: await scriptTime('p100') };
    },
  };
}

// The servers that a load runs against, and what they say that it cost them.
import { Redis } from 'ioredis';
import { startProxy } from '../test/support/proxy.js';
import { startCluster, startRedis, startReplicated } from '../test/support/servers.js';
import { median, sum } from './stats.mjs';

const config = { 'latency-tracking-info-percentiles': '99 100' };

const starters = {
  single: () => startRedis({ config }),
  replica: () => startReplicated({ config }),
  cluster: () => startCluster({ config, replicas: 0 }),
  async delay() {
    const server = await startRedis({ config });
    const proxy = await startProxy(server);
    // A timer is the finest delay there is: this asks for one turn of it, about 1 ms.
    proxy.delay(0.5, 'replies');
    return { servers: [server], port: proxy.port, stop: () => Promise.all([proxy.stop(), server.stop()]) };
  },
};

async function roundTrip(port) {
  const redis = new Redis({ host: '127.0.0.1', port });
  const times = [];
  while (times.length < 100) {
    const began = performance.now();
    await redis.ping();
    times.push(performance.now() - began);
  }
  redis.disconnect();
  return median(times);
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
    ping: await roundTrip(port),
    version: (await servers[0].info('server')).redis_version,
    stop: () => topology.stop(),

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

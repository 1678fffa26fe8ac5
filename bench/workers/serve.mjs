// What every measured process shares: its link to the runner, its Redis client and its meters.
import { Session } from 'node:inspector/promises';
import { Cluster, Command, Redis } from 'ioredis';

// Redis's own counters include the commands that scripts run, so requests are counted on this side.
let requests = 0;
let lastPromise;
const { toWritable } = Command.prototype;
Command.prototype.toWritable = function (socket) {
  requests++;
  lastPromise = this.promise;
  return toWritable.call(this, socket);
};

/** Settles when Redis has answered the latest request of this process. */
export const lastReply = () => lastPromise;

export async function connect({ port, cluster }) {
  const address = { host: '127.0.0.1', port };
  const redis = cluster ? new Cluster([address]) : new Redis(address);
  await redis.ping();
  return redis;
}

/** Gives a function that tells what this process has used since. */
export function meter() {
  const [cpu, sent, began] = [process.cpuUsage(), requests, performance.now()];
  return () => {
    const { user, system } = process.cpuUsage(cpu);
    return { nodeCpu: user + system, requests: requests - sent, seconds: (performance.now() - began) / 1000 };
  };
}

const inspector = new Session();
const profiler = {
  async startProfile() {
    inspector.connect();
    await inspector.post('Profiler.enable');
    await inspector.post('Profiler.setSamplingInterval', { interval: 250 });
    await inspector.post('Profiler.start');
  },
  async stopProfile() {
    const { profile } = await inspector.post('Profiler.stop');
    inspector.disconnect();
    return profile;
  },
};

/** Answers the runner's calls. An error ends the process, and with it the run. */
export function serve(functions) {
  const served = { ...profiler, ...functions };
  process.on('message', async ({ name, argument }) => process.send((await served[name](argument)) ?? null));
  process.on('disconnect', () => process.exit());
  process.send('ready');
}

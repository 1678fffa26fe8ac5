// The stores themselves, on a clock that the test sets. Import this before anything from the library.
import { Log } from '../../../libs/lock/src/core/log';
import { Scheduler } from '../../../libs/lock/src/core/time/scheduler';
import type { Instance } from '../../../libs/lock/src/core/contract/store';
import { RedisStore } from '../../../libs/lock/src/stores/redis/redis-store';
import { Sweeper } from '../../../libs/lock/src/stores/redis/cleanup/sweeper';
import { resolveTarget } from '../../../libs/lock/src/stores/redis/connection/target';
import { startRedis } from '../../support/servers';

// The scripts read the time from a key. Nothing else in them changes.
jest.mock('../../../libs/lock/src/stores/redis/scripts/script', () => {
  const real = jest.requireActual('../../../libs/lock/src/stores/redis/scripts/script');
  const [before, after, ...more] = real.OPEN_BATCH.split("call('TIME')");
  if (!after || more.length > 0) throw new Error("Expected one call('TIME') in OPEN_BATCH");
  return { ...real, OPEN_BATCH: `${before}call('HMGET', 'clock', 'seconds', 'micros')${after}` };
});

// It comes by the real clock, and would disturb a run. Tests sweep for themselves.
Object.assign(Sweeper.prototype, { run() {}, note() {} });

export const START = 1_700_000_000_000;

/** A process, as a store sees it. It notes what it is told. */
export class Host implements Instance {
  readonly owner: string;
  readonly log = new Log(console);
  readonly scheduler = new Scheduler();
  news: string[] = [];
  heard = () => {};

  constructor(readonly id: string) {
    this.owner = `${id}-host:1`;
  }

  longestLease = () => 30_000;
  granted = (key: string, id: string) => void this.news.push(`granted ${key} ${id}`);
  revoked = (id: string) => (id === 'that is all' ? this.heard() : void this.news.push(`revoked ${id}`));
  leases = () => [];
  recheck() {}
  dataLost() {}
  recovered() {}
  withdraw() {}
}

export function connect(host: Host, url: string, prefix = 'lock:') {
  const settings = { prefix, allowEviction: false, name: 'Redis', role: 'alone' } as const;
  return new RedisStore(host, resolveTarget('redis', url), settings);
}

/** Calls a method of a store, or of its recipes. */
export function ask(store, method: string, ...args: unknown[]): Promise<any> {
  if (method === 'renew') return store.renew(args[0], args[1], true);
  if (method === 'release') return store.release(args[0]);
  const expiresAt = performance.now() + 60_000;
  const { rates, jobs } = store.recipes;
  if (method === 'rate') return rates.count({ cost: 1, ...(args[0] as object) }, expiresAt);
  if (method === 'uncount') return rates.uncount(args[0]);
  if (method === 'turn') return jobs.turn({ age: 0, ...(args[0] as object) }, true, expiresAt);
  if (method === 'giveBack' || method === 'confirm') return jobs[method](...args);
  return store[method](...args, expiresAt);
}

/** A real Redis and a store for each client. Under a volatile policy keys get no expiry by the real clock. */
export async function startRig(clients: string[]) {
  const server = await startRedis({ config: { 'maxmemory-policy': 'volatile-lru' } });
  const setClock = (time: number) =>
    server.client.hset('clock', { seconds: Math.floor(time / 1000), micros: (time % 1000) * 1000 });
  await setClock(START);
  const hosts = clients.map((client) => new Host(client));
  const sessions = hosts.map((host) => connect(host, server.url));
  await Promise.all(sessions.map((session) => session.open()));
  const channels = clients.map((client) => `lock:~locked:${client}.1`);

  /** Resolves when the hosts have heard all that was published. */
  const heardAll = () =>
    Promise.all([
      ...hosts.map((host) => new Promise<void>((resolve) => (host.heard = resolve))),
      ...channels.map((channel) => server.client.publish(channel, '[["that is all"]]')),
    ]);
  const names = async (): Promise<string[]> =>
    (await server.client.keys('lock:*')).filter((name) => !/^lock:~locked:(record|server):/.test(name));

  return {
    server,
    hosts,
    sessions,
    heardAll,
    setClock,
    names,
    async reset() {
      const [left] = await Promise.all([names(), heardAll(), setClock(START)]);
      if (left.length > 0) await server.client.del(left);
      for (const host of hosts) host.news = [];
    },
    async sweep() {
      const sweeper: any = new Sweeper(sessions[0], () => true);
      await Promise.all((await names()).map((name) => sweeper.expire(name)));
    },
    async stop() {
      await Promise.all(sessions.map((session) => session.close()));
      await server.stop();
    },
  };
}

export type Rig = Awaited<ReturnType<typeof startRig>>;

/** A copy of the memory store that reads `clock`, while the Redis sessions keep real time for their sockets. */
export function memoryStoreOn(clock: () => number) {
  let Store;
  jest.isolateModules(() => {
    jest.requireActual<any>('../../../libs/lock/src/core/time/clock').now = clock;
    Store = jest.requireActual<any>('../../../libs/lock/src/stores/memory/memory-store').MemoryLockStore;
  });
  return Store;
}

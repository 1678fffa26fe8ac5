// The stores' own sessions, on a clock that the test sets. Import this before anything from the library.
import { Log } from '../../../libs/lock/src/core/log';
import type { StoreHost, StoreSession } from '../../../libs/lock/src/core/store';
import { RedisSession } from '../../../libs/lock/src/stores/redis/redis-session';
import { resolveTarget } from '../../../libs/lock/src/stores/redis/target';
import { startRedis } from '../../support/servers';

// The scripts read the time from a key. Nothing else in them changes.
jest.mock('../../../libs/lock/src/stores/redis/scripts/script', () => {
  const real = jest.requireActual('../../../libs/lock/src/stores/redis/scripts/script');
  const [before, after, ...more] = real.PRELUDE.split("call('TIME')");
  if (!after || more.length > 0) throw new Error("Expected one call('TIME') in PRELUDE");
  return { ...real, PRELUDE: `${before}call('HMGET', 'clock', 'seconds', 'micros')${after}` };
});

// It comes by the real clock, and would disturb a run. Tests call the real one themselves.
jest.mock('../../../libs/lock/src/stores/redis/sweep', () => ({
  ...jest.requireActual('../../../libs/lock/src/stores/redis/sweep'),
  sweep: async () => {},
}));

export const START = 1_700_000_000_000;

/** A process, as a store sees it. It notes what it is told. */
export class Host implements StoreHost {
  readonly owner: string;
  readonly log = new Log(console);
  news: string[] = [];
  heard = () => {};

  constructor(readonly client: string) {
    this.owner = `${client}-host:1`;
  }

  longestLease = () => 1000;
  granted = (key: string, id: string) => void this.news.push(`granted ${key} ${id}`);
  revoked = (id: string) => (id === 'that is all' ? this.heard() : void this.news.push(`revoked ${id}`));
  poll() {}
  reassert() {}
}

/** Calls a method of a session, and gives its reply. */
export function ask(session: StoreSession, method: string, ...args: unknown[]): Promise<any> {
  return new Promise((resolve) => session[method](...args, resolve));
}

/** A real Redis and a session for each client. Under a volatile policy keys get no expiry by the real clock. */
export async function startRig(clients: string[]) {
  const server = await startRedis({ config: { 'maxmemory-policy': 'volatile-lru' } });
  const hosts = clients.map((client) => new Host(client));
  const settings = { prefix: 'lock:', allowEviction: false, name: 'Redis' };
  const sessions = hosts.map((host) => new RedisSession(host, resolveTarget('redis', server.url), settings));
  await Promise.all(sessions.map((session) => session.open()));
  const channels: string[] = await server.client.pubsub('CHANNELS');

  /** Resolves when the hosts have heard all that was published. */
  const heardAll = () =>
    Promise.all([
      ...hosts.map((host) => new Promise<void>((resolve) => (host.heard = resolve))),
      ...channels.map((channel) => server.client.publish(channel, '[["that is all"]]')),
    ]);
  const setClock = (time: number) =>
    server.client.hset('clock', { seconds: Math.floor(time / 1000), micros: (time % 1000) * 1000 });
  const names = async (): Promise<string[]> =>
    (await server.client.keys('lock:*')).filter((name) => !name.startsWith('lock:~locked:server:'));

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
    sweep() {
      const { sweep } = jest.requireActual('../../../libs/lock/src/stores/redis/sweep');
      return sweep(sessions[0], { call: (command, args) => server.client.call(command, args) });
    },
    async stop() {
      for (const session of sessions) session.close();
      await server.stop();
    },
  };
}

export type Rig = Awaited<ReturnType<typeof startRig>>;

/** A copy of the memory store that reads `clock`, while the Redis sessions keep real time for their sockets. */
export function memoryStoreOn(clock: () => number) {
  let Store;
  jest.isolateModules(() => {
    jest.requireActual<any>('../../../libs/lock/src/core/timed').now = clock;
    Store = jest.requireActual<any>('../../../libs/lock/src/stores/memory-store').MemoryLockStore;
  });
  return Store;
}

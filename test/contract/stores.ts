import { Logger } from '@nestjs/common';
import { type LockModuleOptions, LockService, MemoryLockStore } from 'nestjs-locked';
import { isAvailable, PROVIDERS } from '../support/servers/providers';
import { startCluster, startQuorum, startRedis, startSentinel, toModuleOptions } from '../support/servers';

const topologies = {
  memory: async () => ({ lockOptions: { store: new MemoryLockStore() }, servers: [], stop() {} }),
  redis: () => startRedis(),
  valkey: () => startRedis({ binary: process.env.VALKEY_SERVER }),
  sentinel: () => startSentinel({ downAfter: 60_000 }),
  cluster: () => startCluster({ replicas: 0, nodeTimeout: 60_000 }),
  quorum: () => startQuorum({ size: 3 }),
};

const starters = { ...topologies, ...PROVIDERS };

type Store = keyof typeof starters;

/** What one test gets. */
export interface Stage {
  store: Store;
  topology: any;
  /** Two instances of an application, which all tests on this store share. */
  a: LockService;
  b: LockService;
  /** No other test uses a key that begins with this. */
  key: string;
  /** Starts one more instance on the store. It is closed after the test. */
  instance(options?: LockModuleOptions): Promise<LockService>;
}

const logged: string[] = [];
const record = (line: string) => void logged.push(line);
Logger.overrideLogger({ log: record, warn: record, error: record });

export const logOf = (key: string) => logged.filter((line) => line.includes(key));

const running = new Map<Store, ReturnType<typeof start>>();
let tests = 0;

async function start(store: Store) {
  const topology = await starters[store]();
  const { options, disconnect } = toModuleOptions(topology.lockOptions);
  const open = async (more?: LockModuleOptions) => {
    // The long wait is for busy machines; a test that is about the wait sets its own.
    const locks = new LockService({ ...options, wait: '30s', shutdownTimeout: 0, ...more });
    await locks.start();
    return locks;
  };
  const [a, b] = await Promise.all([open(), open()]);
  const stop = async () => {
    await Promise.all([a.close(), b.close()]);
    disconnect();
    await topology.stop();
  };
  return { topology, a, b, open, stop };
}

async function perform(store: Store, test: (stage: Stage) => Promise<unknown>) {
  if (!running.has(store)) running.set(store, start(store));
  const { topology, a, b, open } = await running.get(store);
  const opened: LockService[] = [];
  const instance = async (options?: LockModuleOptions) => {
    const locks = await open(options);
    opened.push(locks);
    return locks;
  };
  try {
    await test({ store, topology, a, b, key: `test${++tests}:`, instance });
  } finally {
    await Promise.all(opened.map((locks) => locks.close()));
  }
}

export const stopStores = () => Promise.all([...running.values()].map(async (each) => (await each).stop()));

/** Like `it`, once for each store. `alone` is for tests that would starve their neighbours' leases of CPU. */
function on(stores: Store[]) {
  const declare = (as: jest.It) => (name: string, test: (stage: Stage) => Promise<unknown>) => {
    for (const store of stores) as(`${name} [${store}]`, () => perform(store, test));
  };
  return Object.assign(declare(it.concurrent), { alone: declare(it) });
}

// `npm run test:providers` sets this.
const chosen = globalThis.CONTRACT_ON_PROVIDERS ? PROVIDERS : topologies;
const all = (Object.keys(chosen) as Store[]).filter(isAvailable);

export const onAll = on(all);
/** A quorum has no queue, permits, rate limits or run-once jobs. */
export const onAllButQuorum = on(all.filter((store) => store !== 'quorum'));
export const onServers = on(all.filter((store) => store !== 'memory'));
export const onQuorum = on(all.filter((store) => store === 'quorum'));

import { Logger } from '@nestjs/common';
import { randomUUID } from 'node:crypto';
import { subscribe } from 'node:diagnostics_channel';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { Lock, LockService } from 'nestjs-locked';
import { startInstance } from '../support/instance';
import { isAvailable, PROVIDERS } from '../support/servers/providers';
import { startProxy } from '../support/network/proxy';
import * as servers from '../support/servers';
import { now, sleep, until } from '../support/wait';

export { now, sleep, until };

export const TTL = 2000;
/** A wait that only a stuck queue outlasts. */
export const PATIENT = 40_000;
/** What a busy machine may add to a promised time. */
export const SLACK = 1000;

Logger.overrideLogger(false);

const starters = {
  single: servers.startRedis,
  valkey: (options) => servers.startRedis({ binary: process.env.VALKEY_SERVER, ...options }),
  replicated: servers.startReplicated,
  sentinel: servers.startSentinel,
  cluster: servers.startCluster,
  quorum: servers.startQuorum,
  ...PROVIDERS,
};
export type Kind = keyof typeof starters;
export const EVERYWHERE: Kind[] = ['single', 'valkey', 'sentinel', 'cluster', 'quorum'];
/** The topologies that keep a queue. */
export const QUEUED: Kind[] = ['single', 'valkey', 'sentinel', 'cluster'];

const shared = new Map<Kind, Promise<any>>();
afterAll(() => Promise.all([...shared.values()].map(async (topology) => (await topology).stop())));

/** What one test starts. All of it is stopped when the test ends. */
export class World {
  /** The braces put `${key}:anything` into the same Cluster slot. */
  readonly key = `{${randomUUID()}}`;
  readonly redisKey = `lock:${this.key}`;
  private readonly cleanups: (() => unknown)[] = [];

  constructor(readonly kind: Kind) {}

  defer(cleanup: () => unknown) {
    this.cleanups.unshift(cleanup);
  }

  own<T extends { stop(): unknown }>(part: T): T {
    this.defer(() => part.stop());
    return part;
  }

  /** Servers for this test alone, to break. */
  async start(options = {}): Promise<any> {
    return this.own(await starters[this.kind](options));
  }

  /** Servers for the whole file, for tests that break only their own way to them. */
  shared(): Promise<any> {
    // No failover is wanted here, however busy the machine is.
    const calm = { downAfter: 60_000, nodeTimeout: 60_000 };
    if (!shared.has(this.kind)) shared.set(this.kind, starters[this.kind](calm));
    return shared.get(this.kind);
  }

  /** A started service in this process. `target` is a topology or a route. */
  async service(target, extra = {}): Promise<LockService> {
    const { options, disconnect } = servers.toModuleOptions(target.lockOptions);
    const locks = new LockService({ ttl: TTL, shutdownTimeout: 100, ...options, ...extra });
    this.defer(() => locks.close().finally(disconnect));
    await locks.start();
    return locks;
  }

  /** Services A and B, each with its own route to break. */
  async pair(topology, extra = {}) {
    const routeA: any = this.own(await servers.startRoute(topology));
    const routeB: any = this.own(await servers.startRoute(topology));
    const [a, b] = await Promise.all([this.service(routeA, extra), this.service(routeB, extra)]);
    // Connections and scripts are in place before a test aims at one request.
    for (const locks of [a, b]) await this.granting(locks);
    return { a, b, routeA, routeB };
  }

  /** A started service in a process of its own. */
  async instance(target, extra = {}, settings = {}) {
    return this.own(await startInstance({ ttl: TTL, ...target.lockOptions, ...extra }, settings));
  }

  /** Resolves once the servers of `key` grant locks. */
  granting(locks: LockService) {
    return locks.withLock(`${this.key.replace('}', '}:')}${randomUUID()}`, async () => {}, { wait: PATIENT });
  }

  /** The servers that decide on `key`. */
  async homes(topology): Promise<any[]> {
    if (topology.primaryOf) return [await topology.primaryOf(this.redisKey)];
    if (topology.currentPrimary) return [await topology.currentPrimary()];
    return topology.primary ? [topology.primary] : topology.servers.filter((server) => server.running);
  }

  /** Runs a command on each of those. */
  async command(topology, ...command: (string | number)[]): Promise<any[]> {
    return Promise.all((await this.homes(topology)).map(({ client }) => client.call(...command)));
  }

  async stored(topology): Promise<boolean> {
    return (await this.command(topology, 'EXISTS', this.redisKey)).includes(1);
  }

  /** Resolves once `count` claims wait for `key`. A quorum has no queue to look at. */
  async queued(locks: LockService, count = 1) {
    if (this.kind === 'quorum') return sleep(200);
    await until(async () => (await locks.inspect(this.key)).waiting === count, `${count} waiting`);
  }

  async end() {
    for (const cleanup of this.cleanups) await cleanup();
  }
}

/** Starting a server blocks this process, and its proxies, which tests with short waits must not meet. */
export function startSharedFirst(kinds: Kind[]) {
  beforeAll(() => Promise.all(kinds.filter(isAvailable).map((kind) => new World(kind).shared())), 90_000);
}

/** Service A behind a proxy to break, and service B straight on the file's single server. */
export async function behindProxy(world: World) {
  const server = await world.shared();
  const proxy = world.own(await startProxy(server));
  const [a, b] = await Promise.all([
    world.service({ lockOptions: { redis: proxy.url } }),
    world.service(server),
  ]);
  await Promise.all([world.granting(a), world.granting(b)]);
  return { a, b, proxy };
}

const troubles: any[] = [];
for (const name of ['lost', 'unavailable'])
  subscribe(`nestjs-locked:${name}`, (event) => troubles.push(event));

/** What helps to tell a fault in the library from a machine that stood still. */
function diagnosis({ key }: World, stall: number): string {
  const errors = troubles.filter((event) => event.key.startsWith(key)).map(({ error }) => error);
  const lines = errors
    .slice(-5)
    .map(({ code, cause }) => `${code}: ${cause?.message} (${cause?.cause?.message})`);
  return [...lines, `Longest stall of this process: ${Math.round(stall / 1e6)} ms`].join('\n');
}

/** One test for each topology. They run side by side, since they mostly wait. */
export function scenario(name: string, kinds: Kind[], body: (world: World) => Promise<unknown>) {
  if (!kinds.some(isAvailable)) return;
  it.concurrent.each(kinds.filter(isAvailable))(
    `${name} (%s)`,
    async (kind) => {
      const world = new World(kind);
      const stalls = monitorEventLoopDelay();
      stalls.enable();
      try {
        await body(world);
      } catch (error) {
        throw new Error(diagnosis(world, stalls.max), { cause: error });
      } finally {
        stalls.disable();
        await world.end();
      }
    },
    90_000,
  );
}

/** How a call ended: its value, or its error's code. It never rejects, so it can be awaited late. */
export const outcome = (call: Promise<unknown>): Promise<any> => call.catch((error) => error.code ?? error);

export interface Holder {
  lock: Lock;
  /** Whether the work runs with its signal unfired. */
  inside(): boolean;
  /** Ends the work, and gives the call's outcome: 'done' or an error code. */
  finish(): Promise<unknown>;
}

/** Enters a lock, and stays until `finish()`. */
export function hold(locks: LockService, key: string | string[], options = {}): Promise<Holder> {
  return new Promise((entered, failed) => {
    const work = (lock: Lock) =>
      new Promise((leave) => {
        // Read once: the getter looks at the clock, and would cover for a timer that never fires.
        const { signal } = lock;
        let working = true;
        const finish = () => {
          working = false;
          leave('done');
          return outcome(call);
        };
        entered({ lock, finish, inside: () => working && !signal.aborted });
      });
    const call = locks.withLock(key, work, { wait: PATIENT, ...options });
    call.catch(failed);
  });
}

export const ALONE = 'entered alone, with a larger token';

/** Waits for the lock of `holder`, and says what it found on entering. */
export function follow(locks: LockService, holder: Holder, options = {}): Promise<string> {
  const work = async ({ token }: Lock) => {
    if (holder.inside()) return 'entered beside the holder';
    return token > holder.lock.token ? ALONE : 'entered with a stale token';
  };
  return outcome(locks.withLock(holder.lock.key, work, { wait: PATIENT, ...options }));
}

/** One try, which gives 'ran' or an error code. */
export const attempt = (locks: LockService, key: string | string[], options = {}) =>
  outcome(locks.withLock(key, async () => 'ran', { wait: 0, ...options }));

export async function timed<T>(call: () => Promise<T>): Promise<{ value: T; ms: number }> {
  const start = now();
  const value = await call();
  return { value, ms: now() - start };
}

/** Keeps a caller on each service taking turns on a key, until `stop()` says what they saw. */
export function contend(world: World, services: LockService[], key = world.key) {
  const seen = { overlaps: 0, staleTokens: 0, errors: [] };
  const turns = services.map(() => 0);
  const inside = new Set<AbortSignal>();
  let token = 0;
  let running = true;
  const callers = services.map(async (locks, index) => {
    const work = async (lock: Lock) => {
      if ([...inside].some((signal) => !signal.aborted)) seen.overlaps++;
      if (lock.token <= token) seen.staleTokens++;
      token = lock.token;
      inside.add(lock.signal);
      await sleep(20);
      inside.delete(lock.signal);
      turns[index]++;
    };
    while (running) {
      const error = await outcome(locks.withLock(key, work, { wait: PATIENT }));
      if (error) seen.errors.push(error);
      await sleep(5);
    }
  });
  world.defer(() => (running = false));
  return {
    /** Resolves when every caller has had three more turns. */
    progress() {
      const before = [...turns];
      return until(() => turns.every((count, index) => count >= before[index] + 3), 'more turns', PATIENT);
    },
    async stop() {
      running = false;
      await Promise.all(callers);
      return seen;
    },
  };
}

export const UNDISTURBED = { overlaps: 0, staleTokens: 0, errors: [] };

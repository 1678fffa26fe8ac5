// Ways in which Redis loses data, and ways to watch what follows.
import { Test } from '@nestjs/testing';
import { LockHealthIndicator, LockModule, LockService } from 'nestjs-locked';
import { attempt, type Kind, PATIENT, SLACK, sleep, timed, until, World } from '../faults/harness';
import { startProxy } from '../support/network/proxy';
import { startRoute, synced, toModuleOptions } from '../support/servers';

export const TOPOLOGIES: Kind[] = ['single', 'sentinel', 'cluster', 'quorum'];

/** The longest that locking may pause when every instance can reach Redis. */
export const SHORT_PAUSE = 2500;

/** The quiet period of a server that nobody knows. */
export const FIRST_CONTACT = 2000;

/** Instances send a heartbeat each second, and nothing public shows what they have heard from it. */
export const newsSpread = () => sleep(1000 + SLACK);

/** Servers that never fail over, so that a restart stays a restart. */
export const withoutFailover = (world: World, options = {}) =>
  world.start({
    downAfter: 60_000,
    nodeTimeout: 60_000,
    replicas: world.kind === 'sentinel' ? 1 : 0,
    size: 3,
    ...options,
  });

/** Servers that fail over only when they are told to. */
export const withFailover = (world: World) =>
  world.start({ downAfter: 60_000, nodeTimeout: 60_000, partitionable: true });

/** Restarts the servers that decide on the world's key, and resolves when they take writes again. */
export async function restart(world: World, topology, options = {}) {
  await Promise.all((await world.homes(topology)).map((home) => home.restart(options)));
  if (world.kind === 'cluster') await topology.settled();
}

/** From now on the replica of the world's key gets no lock. Needs `withFailover`. */
export async function lag(world: World, topology) {
  const [primary] = await world.homes(topology);
  const replica = (await topology.replicaOf?.(primary)) ?? topology.servers.find((each) => each !== primary);
  await synced(replica, primary);
  if (world.kind === 'cluster') primary.peerProxy.blackhole();
  // Sentinels come through the same proxy, and must still get answers.
  else primary.peerProxy.tap(({ direction, data }) => direction === 'replies' && data.includes('lock:'));
}

/** The primary of the world's key dies, and its replica takes over. */
export async function failOver(world: World, topology) {
  const [old] = await world.homes(topology);
  if (world.kind === 'sentinel') {
    await topology.failover();
    await old.kill();
    return;
  }
  const replica = await topology.replicaOf(old);
  await old.kill();
  await replica.client.cluster('FAILOVER', 'TAKEOVER');
  await topology.settled();
}

/** A service with a route of its own to break. */
export async function member(world: World, topology, extra = {}) {
  const route: any = world.own(await startRoute(topology));
  const locks = await world.service(route, extra);
  await world.granting(locks);
  return { locks, route };
}

/**
 * As when a machine vanishes: the route's connections to the servers of the world's key never answer or close, and
 * nor do new ones until `restore()`. `redialled()` resolves when the client has just opened one of those.
 */
export async function silence(world: World, topology, route) {
  const homes = await world.homes(topology);
  const nowhere = world.own(await startProxy(homes[0]));
  nowhere.blackhole();
  for (const home of homes) {
    route.to(home).target = nowhere.port;
    for (const link of route.to(home).links) link.hold();
  }
  return {
    redialled() {
      const earlier = new Set(nowhere.links);
      return until(() => [...nowhere.links].some((link) => !earlier.has(link)), 'a new connection');
    },
    restore: () => homes.forEach((home) => (route.to(home).target = home.port)),
  };
}

/** Resolves once a service has been in touch with the servers of the world's key, and has been refused the lock. */
export async function keptOut(world: World, locks: LockService) {
  await until(() => locks.inspect(world.key), 'the service to reach Redis');
  expect(['LOCK_UNAVAILABLE', 'LOCK_BUSY']).toContain(await attempt(locks, world.key));
}

/** A Nest application on default settings. `statuses` collects what its health check says from now on. */
export async function application(world: World, topology) {
  const { options, disconnect } = toModuleOptions(topology.lockOptions);
  const imports = [LockModule.forRoot({ ...options, shutdownTimeout: 100 })];
  const app = await Test.createTestingModule({ imports }).compile();
  app.useLogger(false);
  world.defer(() => app.close().finally(disconnect));
  await app.init();
  const [locks, health] = [app.get(LockService), app.get(LockHealthIndicator)];
  await world.granting(locks);
  await until(() => health.check('locks').locks.status === 'up', 'the health check to pass', PATIENT);

  const statuses = new Set<string>();
  const timer = setInterval(() => statuses.add(health.check('locks').locks.status), 20);
  world.defer(() => clearInterval(timer));
  return { locks, statuses };
}

/** A busy machine delays some rounds, so the fastest must keep the promise, and the others within `SLACK`. */
export function expectWithin(promised: number, times: number[]) {
  expect(Math.min(...times)).toBeLessThan(promised);
  expect(Math.max(...times)).toBeLessThan(promised + SLACK);
}

export async function expectShortPause(call: () => Promise<unknown>) {
  expect((await timed(call)).ms).toBeLessThan(SHORT_PAUSE + SLACK);
}

// A service made with `new`, or a testing module with no init(), connects on its first call.
import { Locked, LockService } from 'nestjs-locked';
import { toModuleOptions } from '../../support/servers';
import {
  allAre,
  attempt,
  forAll,
  outcome,
  ownRoute,
  PATIENT,
  scenario,
  SLACK,
  sleep,
} from '../../support/deployment';
import { TOPOLOGIES, World } from '../../support/deployment';

/** What any wait may add to its own length. */
const GRACE = 1500;

function unstarted(world: World, route, defaults = {}) {
  const { options, disconnect } = toModuleOptions(route.lockOptions);
  const locks = new LockService({ ...options, shutdownTimeout: 100, ...defaults });
  world.defer(() => locks.close().finally(disconnect));
  return locks;
}

type Call = (locks: LockService, key: string, options?: object) => Promise<unknown>;

const waiting: Record<string, Call> = {
  withLock: (locks, key, options) => locks.withLock(key, () => 'ran', options),
  acquire: (locks, key, options) => locks.acquire(key, options),
  tryAcquire: (locks, key, options) => locks.tryAcquire(key, options),
  '@Locked'(locks, key, options) {
    class Orders {
      @Locked(() => key, options)
      async pay() {}
    }
    return locks.bind(new Orders()).pay();
  },
};
const operating: Record<string, Call> = {
  inspect: (locks, key) => locks.inspect(key),
  release: (locks, key) => locks.release(key, 'id'),
  forceRelease: (locks, key) => locks.forceRelease(key),
};
const rateLimit: Call = (locks, key) => locks.rateLimit(key, { limit: 1, per: '1h' });

/** The limit is a timer, as the call's own is. A stall of this process delays both, and keeps their order. */
function within(limit: number, call: () => Promise<unknown>) {
  return Promise.race([outcome(call()), sleep(limit, `not ended after ${limit} ms`, { ref: false })]);
}

for (const [state, fault] of [
  ['down', 'refuse'],
  ['silent', 'blackhole'],
]) {
  scenario(`the first call ends within its wait while Redis is ${state}`, TOPOLOGIES, async (world) => {
    const route = await ownRoute(world);
    route[fault]();
    const calls = { ...waiting, ...operating, ...(world.kind !== 'quorum' && { rateLimit }) };

    const outcomes = await forAll(calls, (call, name) => {
      const wait = name in waiting ? 500 : 0;
      const locks = unstarted(world, route);
      return within(wait + GRACE + SLACK, () => call(locks, world.key, { wait }));
    });

    expect(outcomes).toEqual(allAre(calls, 'LOCK_UNAVAILABLE'));
  });

  scenario(`a signal cancels the first call while Redis is ${state}`, TOPOLOGIES, async (world) => {
    const route = await ownRoute(world);
    route[fault]();

    const outcomes = await forAll(waiting, async (call) => {
      const stop = new AbortController();
      const pending = outcome(
        call(unstarted(world, route), world.key, { wait: PATIENT, signal: stop.signal }),
      );
      await sleep(0);
      stop.abort('cancelled');
      return within(SLACK, () => pending);
    });

    expect(outcomes).toEqual(allAre(waiting, 'cancelled'));
  });
}

scenario('a first call that gave up never runs once Redis is there', TOPOLOGIES, async (world) => {
  const route = await ownRoute(world);
  route.refuse();
  const locks = unstarted(world, route);
  const work = jest.fn();

  expect(await outcome(locks.withLock(world.key, work, { wait: 0, ttl: '1h' }))).toBe('LOCK_UNAVAILABLE');
  route.heal();

  expect(await attempt(locks, world.key, { wait: PATIENT })).toBe('ran');
  expect(work).not.toHaveBeenCalled();
});

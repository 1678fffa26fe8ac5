// A NAT or a load balancer forgets idle connections and tells neither end. New connections work.
import { LockService } from 'nestjs-locked';
import { allAre, ALONE, attempt, DEFAULTS, follow, hold, outcome, ownRoute } from '../../support/deployment';
import { scenario, SLACK, sleep, TOPOLOGIES, World } from '../../support/deployment';

/**
 * A call with no `wait` has just over a second to connect again. Dozens of services that did so together, in this one
 * process, would use that up on a busy machine. So such tests, and the calls in each, run one at a time.
 */
function inTurn(name: string, body: (world: World) => Promise<void>) {
  it.each(TOPOLOGIES)(`${name} (%s)`, async (kind) => {
    const world = new World(kind);
    await body(world).finally(() => world.end());
  });
}

const links = (route) => route.proxies.flatMap((proxy) => [...proxy.links]);

const faults: Record<string, (route) => void> = {
  'in silence': (route) => links(route).forEach((link) => link.hold()),
  'with a reset at their next use'(route) {
    const old = new Set(links(route));
    route.tap(({ link }) => old.has(link) && (link.cut(), true));
  },
};

type Call = (locks: LockService, key: string) => Promise<boolean>;

const locking: Record<string, Call> = {
  tryAcquire: async (locks, key) => (await locks.tryAcquire(key)).release(),
  'withLock with no wait': (locks, key) => locks.withLock(key, () => true, { wait: 0 }),
  inspect: async (locks, key) => (await locks.inspect(key)).waiting === 0,
};
const recipes: Record<string, Call> = {
  // Counted once, although it may have been sent twice.
  rateLimit: async (locks, key) => (await locks.rateLimit(key, { limit: 5, per: '1h' })).remaining === 4,
  runOnce: async (locks, key) => (await locks.runOnce(key, () => {}, { per: '1h' })).ran,
};

// Each of these calls has a process to itself. They come first, so that the file's servers start side by side.
scenario('a process that thaws to forgotten connections gets its first lock', TOPOLOGIES, async (world) => {
  const route = await ownRoute(world);
  const instance = await world.instance(route, DEFAULTS);
  const take = ({ locks }, key, wait) => locks.withLock(key, () => 'ran', { wait });
  await instance.run(take, world.key, '30s');

  instance.pause();
  faults['in silence'](route);
  await sleep(2000 + SLACK);
  const call = outcome(instance.run(take, `${world.key}:thawed`, 0));
  instance.resume();

  expect(await call).toBe('ran');
});

for (const [how, forget] of Object.entries(faults)) {
  inTurn(`the first call succeeds after the connections were forgotten ${how}`, async (world) => {
    const calls = world.kind === 'quorum' ? locking : { ...locking, ...recipes };

    const outcomes = {};
    for (const [name, call] of Object.entries(calls)) {
      const route = await ownRoute(world);
      const locks = await world.service(route, DEFAULTS);
      await world.granting(locks);
      forget(route);
      outcomes[name] = await outcome(call(locks, `${world.key}:${name}`));
      await locks.close();
    }

    expect(outcomes).toEqual(allAre(calls, true));
  });
}

inTurn('a holder and a waiter carry on after their connections were forgotten', async (world) => {
  const { a, b, routeA, routeB } = await world.pair(await world.shared(), DEFAULTS);
  const holder = await hold(a, world.key);
  const next = follow(b, holder);
  await world.queued(a);

  for (const route of [routeA, routeB]) faults['in silence'](route);

  const answers = await Promise.all([outcome(holder.lock.extend()), attempt(b, world.key)]);
  expect(answers).toEqual([undefined, 'LOCK_BUSY']);
  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

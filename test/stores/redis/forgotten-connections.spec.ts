// A NAT or a load balancer forgets idle connections and tells neither end. New connections work.
import { LockService } from 'nestjs-locked';
import {
  allAre,
  ALONE,
  attempt,
  DEFAULTS,
  follow,
  forAll,
  hold,
  outcome,
  ownRoute,
} from '../../support/deployment';
import { scenario, SLACK, sleep, TOPOLOGIES } from '../../support/deployment';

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

for (const [how, forget] of Object.entries(faults)) {
  scenario(
    `the first call succeeds after the connections were forgotten ${how}`,
    TOPOLOGIES,
    async (world) => {
      const calls = world.kind === 'quorum' ? locking : { ...locking, ...recipes };

      const outcomes = await forAll(calls, async (call, name) => {
        const route = await ownRoute(world);
        const locks = await world.service(route, DEFAULTS);
        await world.granting(locks);
        forget(route);
        return outcome(call(locks, `${world.key}:${name}`));
      });

      expect(outcomes).toEqual(allAre(calls, true));
    },
  );
}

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

scenario(
  'a holder and a waiter carry on after their connections were forgotten',
  TOPOLOGIES,
  async (world) => {
    const { a, b, routeA, routeB } = await world.pair(await world.shared(), DEFAULTS);
    const holder = await hold(a, world.key);
    const next = follow(b, holder);
    await world.queued(a);

    for (const route of [routeA, routeB]) faults['in silence'](route);

    const answers = await Promise.all([outcome(holder.lock.extend()), attempt(b, world.key)]);
    expect(answers).toEqual([undefined, 'LOCK_BUSY']);
    expect(await holder.finish()).toBe('done');
    expect(await next).toBe(ALONE);
  },
);

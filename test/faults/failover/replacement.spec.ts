import { startRoute } from '../../support/servers';
import { ALONE, follow, hold, scenario, TTL, until } from '../harness';

/** A holds a lock on one server. The other is empty, and too old to be quiet for having just started. */
async function holderAndSpare(world) {
  const [old, spare] = await Promise.all([world.start(), world.start()]);
  const pair = await world.pair(old);
  await until(async () => +(await spare.info()).uptime_in_seconds > TTL / 1000 + 1, 'the spare to age');
  return { ...pair, spare, holder: await hold(pair.a, world.key) };
}

scenario(
  'a server that takes over an address is quiet, however long it has run',
  ['single'],
  async (world) => {
    const { b, routeA, routeB, spare, holder } = await holderAndSpare(world);

    routeA.blackhole();
    routeB.proxies[0].target = spare.port;
    routeB.cut();

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

scenario(
  'a new instance that could not reach Redis at first waits for holders',
  ['single'],
  async (world) => {
    const { routeA, spare, holder } = await holderAndSpare(world);
    const route: any = world.own(await startRoute(spare));

    routeA.refuse();
    const turnedAway = route.when('requests', '', () => route.refuse());
    const newcomer = world.service(route);
    await turnedAway;
    await until(() => route.proxies[0].links.size === 0, 'its first connections to fail');
    route.heal();

    expect(await follow(await newcomer, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

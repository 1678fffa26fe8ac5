import { ALONE, follow, hold, sleep, World } from './harness';

interface Loss {
  /** Runs before A takes the lock. */
  prepare?(): Promise<unknown>;
  /** Leaves the servers without A's lock. */
  lose(): Promise<unknown>;
  ttl?: number;
  /** B starts only after the loss, so it has no memory of the old server. */
  newcomer?: boolean;
  /** More options for both services. */
  options?: object;
}

/**
 * A holds, the servers forget it, and B gets to them a second before A does: the worst order.
 * Gives the outcome of A's call, having checked that B did not enter beside it.
 */
export async function holdThroughLoss(world: World, topology, loss: Loss) {
  const { prepare, lose, ttl = 6000, newcomer, options } = loss;
  const { a, b, routeA, routeB } = await world.pair(topology, { ttl, ...options });
  await prepare?.();
  const holder = await hold(a, world.key);
  await world.granting(a);
  if (newcomer) await b.close();

  routeA.refuse();
  await lose();
  const contender = newcomer ? world.service(routeB, { ttl, ...options }) : Promise.resolve(b);
  const next = contender.then((locks) => follow(locks, holder));
  // A server that nobody knew is quiet for only 2 s, so A must not stay away until a newcomer has started.
  await (newcomer ? routeB.when('replies', 'quietUntil') : routeB.when('requests', world.key));
  await sleep(500);
  routeA.heal();

  await world.granting(await contender);
  await sleep(500);
  const ending = await holder.finish();
  expect(await next).toBe(ALONE);
  return ending;
}

import { allAre, DEFAULTS, ownRoute, scenario, TOPOLOGIES } from '../support/deployment';

/** The 1.5 s that any wait may add, granted twice because the process was blocked, and a slice to hear of it. */
const FEW = 8;

/** Makes calls that do not wait, blocks the event loop in slices of 450 ms, and gives how each call stood after `slices`. */
async function callWhileLagging({ locks, load }, key, recipes, slices) {
  const { block } = load('./process-tools');
  const calls = {
    withLock: locks.withLock(key, () => {}, { wait: 0 }),
    tryAcquire: locks.tryAcquire(key),
    inspect: locks.inspect(key),
    ...(recipes && { rateLimit: locks.rateLimit(key, { limit: 1, per: '1h' }) }),
  };
  const outcomes = {};
  for (const [name, call] of Object.entries<Promise<unknown>>(calls)) {
    outcomes[name] = 'still waiting';
    call.then(
      () => (outcomes[name] = 'succeeded'),
      (error) => (outcomes[name] = error.code),
    );
  }
  for (let slice = 0; slice < slices && Object.values(outcomes).includes('still waiting'); slice++) {
    block(450);
    await load('node:timers/promises').setImmediate();
  }
  return outcomes;
}

for (const [state, fault] of [
  ['down', 'refuse'],
  ['silent', 'blackhole'],
]) {
  scenario(
    `a call with no wait ends on a Redis that is ${state}, though the process lags`,
    TOPOLOGIES,
    async (world) => {
      const route = await ownRoute(world);
      const instance = await world.instance(route, DEFAULTS);
      await instance.run(({ locks }, key) => locks.withLock(key, () => {}, { wait: '30s' }), world.key);
      route[fault]();

      const outcomes = await instance.run(callWhileLagging, world.key, world.kind !== 'quorum', FEW);

      expect(outcomes).toEqual(allAre(outcomes, 'LOCK_UNAVAILABLE'));
    },
  );
}

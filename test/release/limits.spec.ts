// What the release counted still counts, and what the present build adds to a window does not confuse the release.
import { scenario } from '../faults/harness';
import { both } from './builds';

scenario("the release's counts start a block, and a blocked window keeps them", ['single'], async (world) => {
  const [released, present] = await both(world, 'released', 'present');
  const rate = { limit: 100, per: '1h' };
  for (const cost of [1, 40, 50]) await released.call('rateLimit', world.key, { ...rate, cost });
  const blocking = { ...rate, blockFor: '2h' };
  expect(await present.call('rateLimit', world.key, { ...blocking, cost: 4 })).toMatchObject({
    remaining: 5,
  });
  expect(await present.call('rateLimit', world.key, { ...blocking, cost: 6 })).toMatchObject({
    allowed: false,
    retryAfter: 7_200_000,
  });
  expect(await released.call('rateLimit', world.key, { ...rate, cost: 5 })).toMatchObject({
    allowed: true,
    remaining: 0,
  });
  expect(await released.call('rateLimit', world.key, rate)).toMatchObject({ allowed: false });
});

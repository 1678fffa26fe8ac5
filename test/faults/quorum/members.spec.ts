import { Logger } from '@nestjs/common';
import { startRoute } from '../../support/servers';
import { ALONE, attempt, follow, hold, PATIENT, scenario, until } from '../harness';

/** Makes a member's clock seem ahead, by raising the tokens that it gives. */
function setAhead(proxy, ms: number) {
  const raise = (_, token) => `:${Number(token) + ms * 1000}\r`;
  proxy.tap(({ direction, data }) => {
    if (direction === 'replies') data.write(data.toString('latin1').replace(/:(\d{16})\r/g, raise), 'latin1');
  });
}

/** A reaches the first two members, and B the last two. */
async function overlapping(world) {
  const quorum = await world.start({ size: 3 });
  const { a, b, routeA, routeB } = await world.pair(quorum);
  routeA.proxies[2].refuse();
  routeB.proxies[0].refuse();
  for (const locks of [a, b]) await world.granting(locks);
  return { a, b, onlyA: routeA.proxies[0] };
}

scenario('tokens grow from one majority to the next, though a clock is ahead', ['quorum'], async (world) => {
  const { a, b, onlyA } = await overlapping(world);
  setAhead(onlyA, 400);

  const holder = await hold(a, world.key);
  await holder.finish();

  expect(await follow(b, holder)).toBe(ALONE);
});

scenario('members whose clocks are far apart make no majority', ['quorum'], async (world) => {
  const { a, onlyA } = await overlapping(world);
  setAhead(onlyA, 10_000);

  await expect(a.tryAcquire(world.key)).rejects.toMatchObject({
    code: 'LOCK_UNAVAILABLE',
    cause: { message: expect.stringContaining('clocks') },
  });
});

scenario('a held lock is busy, not unavailable, among an even number', ['quorum'], async (world) => {
  const quorum = await world.start({ size: 4 });
  const { a, b } = await world.pair(quorum);
  const holder = await hold(a, world.key);
  const everywhere = async () => !(await world.command(quorum, 'EXISTS', world.redisKey)).includes(0);
  await until(everywhere, 'every member to have the lock');

  expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  expect(await holder.finish()).toBe('done');
});

scenario('a wrong password is logged when its member answers after start-up', ['quorum'], async (world) => {
  const errors = jest.spyOn(Logger.prototype, 'error');
  world.defer(() => errors.mockRestore());
  const [open, guarded] = await Promise.all([
    world.start({ size: 2 }),
    world.start({ size: 1, password: 'secret' }),
  ]);
  // With the first quiet period over, the next start-up ends while the third member is still awaited.
  await world.granting(await world.service({ lockOptions: { redis: open.servers[0].url } }));
  await world.granting(await world.service({ lockOptions: { redis: open.servers[1].url } }));
  const slow: any = world.own(await startRoute(guarded));
  slow.hold();
  const quorum = [...open.lockOptions.quorum, ...slow.lockOptions.quorum];
  const locks = await world.service({ lockOptions: { quorum } });

  slow.heal();

  const logged = () => errors.mock.calls.some(([line]) => line.includes('password is wrong or missing'));
  await until(logged, 'the fault to be logged', 10_000);
  expect(await attempt(locks, world.key, { wait: PATIENT })).toBe('ran');
});

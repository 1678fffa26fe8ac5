import { ALONE, attempt, contend, follow, hold, scenario, SLACK, sleep } from '../harness';
import { timed, TTL, UNDISTURBED, until } from '../harness';

const holdingMembers = async (world, members) =>
  (await Promise.all(members.map(({ client }) => client.exists(world.redisKey)))).filter(Boolean).length;

for (const [state, fault] of [
  ['dead', 'kill'],
  ['silent', 'pause'],
]) {
  scenario(`a ${state} minority costs no waiting`, ['quorum'], async (world) => {
    const quorum = await world.start();
    const { a, b } = await world.pair(quorum);
    const holder = await hold(a, world.key);

    for (const member of quorum.servers.slice(0, 2)) await member[fault]();

    const times: number[] = [];
    for (let round = 0; round < 15; round++) {
      const { value, ms } = await timed(async () => [await attempt(b, 'free'), await attempt(b, world.key)]);
      expect(value).toEqual(['ran', 'LOCK_BUSY']);
      times.push(ms);
      await sleep(TTL / 10);
    }
    // Waiting for the minority would cost each call a timeout.
    expect(times.sort((x, y) => x - y)[7]).toBeLessThan(SLACK / 4);
    expect(await holder.finish()).toBe('done');
  });
}

scenario('an app starts and locks with a minority down', ['quorum'], async (world) => {
  const quorum = await world.start();
  await quorum.servers[0].kill();
  quorum.servers[1].pause();

  expect(await attempt(await world.service(quorum), world.key)).toBe('ran');
});

scenario(
  'a member that was down at start-up does not lengthen a call when it comes back',
  ['quorum'],
  async (world) => {
    const quorum = await world.start({ size: 3 });
    const [late, leaving] = quorum.servers;
    await late.kill();
    const locks = await world.service(quorum);
    await leaving.kill();
    await late.start();

    // Its quiet period of 2 s outlasts a call with no wait, which would succeed if it were lengthened.
    expect(await attempt(locks, world.key)).toBe('LOCK_UNAVAILABLE');
    await world.granting(locks);
  },
);

scenario('without a majority, holders are told and claims leave nothing', ['quorum'], async (world) => {
  const quorum = await world.start();
  const { a, b } = await world.pair(quorum);
  const holder = await hold(a, `${world.key}:held`);

  for (const member of quorum.servers.slice(0, 3)) await member.kill();

  expect(await attempt(b, world.key, { ttl: 60_000 })).toBe('LOCK_UNAVAILABLE');
  await until(async () => !(await world.stored(quorum)), 'the minority to be cleaned up', 5000);
  await until(() => holder.lock.signal.aborted, 'the signal', TTL + SLACK);
  expect(await holder.finish()).toBe('LOCK_LOST');
});

scenario(
  'a member that restarts empty does not help a second holder to a majority',
  ['quorum'],
  async (world) => {
    const quorum = await world.start();
    const { a, b, routeA } = await world.pair(quorum, { ttl: 2 * TTL });
    const [, , pivot, ...unseen] = quorum.servers;
    for (const member of unseen) routeA.to(member).refuse();
    const holder = await hold(a, world.key);
    expect(await holdingMembers(world, quorum.servers)).toBe(3);

    routeA.to(pivot).refuse();
    await pivot.restart();

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

scenario('a holder outlasts a restart of each member in turn', ['quorum'], async (world) => {
  const quorum = await world.start();
  const { a, b } = await world.pair(quorum);
  const holder = await hold(a, world.key);
  const next = follow(b, holder);

  for (const member of quorum.servers) {
    await member.restart();
    await sleep(TTL);
  }

  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

scenario('contenders that reach different majorities take turns', ['quorum'], async (world) => {
  const quorum = await world.start();
  const { a, b, routeA, routeB } = await world.pair(quorum);
  const contention = contend(world, [a, b]);
  await contention.progress();

  for (const member of quorum.servers.slice(0, 2)) routeA.to(member).refuse();
  for (const member of quorum.servers.slice(3)) routeB.to(member).refuse();
  await contention.progress();
  await contention.progress();

  expect(await contention.stop()).toEqual(UNDISTURBED);
});

scenario('a server that missed an adoption does not name the holder', ['quorum'], async (world) => {
  const quorum = await world.start({ size: 5 });
  const { a, b, routeA, routeB } = await world.pair(quorum, { ttl: 20_000 });
  const { id } = await a.acquire(world.key, { renew: false, label: 'enqueue' });
  const [behind, , , ...last] = quorum.servers;
  routeB.to(behind).refuse();
  await b.adopt(world.key, id, { label: 'the worker' });

  // It answers third, and so completes the majority.
  routeA.to(behind).delay(5);
  for (const server of last) routeA.to(server).delay(15);

  expect((await a.inspect(world.key)).holders).toMatchObject([{ id, label: 'the worker' }]);
});

import { ALONE, attempt, EVERYWHERE, follow, hold, outcome, PATIENT, QUEUED } from './harness';
import { scenario, SLACK, sleep, startSharedFirst, timed, TTL, until } from './harness';

/** So long that neither a renewal nor an expiry can explain what a test sees. */
const LONG = 60_000;

/** Acts on the next request for the test's key, at each server that decides on it. */
async function atNextRequest(world, topology, route, act) {
  const homes = await world.homes(topology);
  return { seen: Promise.all(homes.map((home) => route.to(home).when('requests', world.key, act))) };
}

startSharedFirst(EVERYWHERE);

scenario('a claim whose reply is cut enters, and does not queue behind itself', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology);
  const cut = await atNextRequest(world, topology, routeA, (link) => link.cutAtReply());

  const holder = await hold(a, world.key, { ttl: LONG, wait: 5000 });
  await cut.seen;

  expect(await b.inspect(world.key)).toMatchObject({ holders: [{ id: holder.lock.id }], waiting: 0 });
  expect(await holder.finish()).toBe('done');
  expect(await attempt(b, world.key)).toBe('ran');
});

scenario('a holder whose first request was cut is not withdrawn as a stray', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology, { ttl: LONG });
  await atNextRequest(world, topology, routeA, (link) => link.cutAtReply());
  const holder = await hold(a, world.key, { wait: 500 });

  // This outlasts the request's expiry.
  expect(await attempt(b, world.key, { wait: 2000 + SLACK })).toBe('LOCK_BUSY');
  expect(await holder.finish()).toBe('done');
});

scenario('a grant that arrives after its lease does not enter beside the next', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology);
  const ttl = 400; // shorter than any timeout, so the late reply is really read
  let vacated = false;
  const late = await atNextRequest(world, topology, routeA, (link) => link.hold('replies'));
  const first = outcome(
    a.withLock(world.key, async () => (vacated ? 'after' : 'beside'), {
      ttl,
      wait: PATIENT,
    }),
  );
  await late.seen;
  routeA.hold('replies');
  await until(() => world.stored(topology));
  const second = await hold(b, world.key);

  routeA.heal();
  await world.granting(a);
  await sleep(300);

  vacated = true;
  expect(await second.finish()).toBe('done');
  expect(await first).toBe('after');
});

scenario('a call succeeds although the reply to its release is cut', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology);
  const holder = await hold(a, world.key, { ttl: LONG });
  const cut = await atNextRequest(world, topology, routeA, (link) => link.cutAtReply());

  expect(await holder.finish()).toBe('done');
  await cut.seen;
  expect(await attempt(b, world.key)).toBe('ran');
});

scenario('a call succeeds although its release never arrives', EVERYWHERE, async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  const holder = await hold(a, world.key);
  routeA.blackhole();

  expect(await holder.finish()).toBe('done');
  expect(await follow(b, holder)).toBe(ALONE);
});

scenario('a holder that is cut off is told before the next enters', EVERYWHERE, async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  const holder = await hold(a, world.key);
  const next = follow(b, holder);
  await world.queued(b);

  routeA.blackhole();

  expect(await next).toBe(ALONE);
  expect(holder.lock.signal.reason.code).toBe('LOCK_LOST');
  expect(await holder.finish()).toBe('LOCK_LOST');
});

scenario('a lease counts from its request, however slow the reply was', EVERYWHERE, async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  routeA.delay(400, 'replies');
  const holder = await hold(a, world.key);

  routeA.blackhole();

  expect(await follow(b, holder)).toBe(ALONE);
});

for (const [state, fault] of [
  ['down', 'refuse'],
  ['silent', 'blackhole'],
]) {
  scenario(`a wait on a Redis that is ${state} ends with 503, and for good`, EVERYWHERE, async (world) => {
    const topology = await world.shared();
    const { a, b, routeA } = await world.pair(topology);
    const work = jest.fn();
    routeA[fault]();

    const { value: error, ms } = await timed<any>(() =>
      a.withLock(world.key, work, { wait: 1000, ttl: LONG }).catch((error) => error),
    );
    expect([error.code, error.getStatus()]).toEqual(['LOCK_UNAVAILABLE', 503]);
    expect(ms).toBeLessThan(2500);

    routeA.heal();
    await world.granting(a);
    await until(async () => !(await world.stored(topology)), 'the claim to be withdrawn', 5000);
    expect(await attempt(b, world.key)).toBe('ran');
    expect(work).not.toHaveBeenCalled();
  });
}

scenario('a claim that was applied but never answered leaves no lock', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology, { ttl: LONG });
  routeA.hold('replies');
  const call = attempt(a, world.key);
  await until(() => world.stored(topology));

  routeA.refuse();
  expect(await call).toBe('LOCK_UNAVAILABLE');
  await sleep(1000);
  routeA.heal();

  expect(await attempt(b, world.key, { wait: 5000 })).toBe('ran');
});

scenario('a claim that arrives after its call has ended takes no lock', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology);
  const stuck = new Set();
  await atNextRequest(world, topology, routeA, (link) => {
    link.hold('requests');
    // What follows it on that connection never arrives.
    setImmediate(() => stuck.add(link));
  });
  routeA.tap(({ link }) => stuck.has(link));

  // A second connection serves the call, while the request on the first is still on its way.
  expect(await attempt(a, world.key, { ttl: LONG })).toBe('ran');
  // Past the request's expiry, and past the withdrawal that is sent in case it arrived before.
  await sleep(1500 + SLACK);
  routeA.heal();
  await world.granting(a);

  expect(await attempt(b, world.key)).toBe('ran');
});

scenario('a claim that arrives just after its release is withdrawn again', EVERYWHERE, async (world) => {
  const topology = await world.shared();
  const { a, b, routeA } = await world.pair(topology, { ttl: LONG });
  await atNextRequest(world, topology, routeA, (link) => link.hold('requests'));

  expect(await attempt(a, world.key, { wait: 2000 })).toBe('ran');
  routeA.heal();
  await until(() => world.stored(topology), 'the request to arrive', 2000);

  expect(await attempt(b, world.key, { wait: 10_000 })).toBe('ran');
});

scenario('a wake-up that arrives after its lease does not let the waiter in', QUEUED, async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  const first = await hold(b, world.key);
  let vacated = false;
  const work = async () => (vacated ? 'after' : 'beside');
  const late = outcome(a.withLock(world.key, work, { ttl: 600, wait: PATIENT }));
  await world.queued(b);

  routeA.blackhole();
  await first.finish();
  const second = await hold(b, world.key);
  routeA.heal();
  await world.granting(a);
  await sleep(300);

  vacated = true;
  expect(await second.finish()).toBe('done');
  expect(await late).toBe('after');
});

for (const direction of ['requests', 'replies']) {
  scenario(`a renewal late among the ${direction} brings no ended lock back`, EVERYWHERE, async (world) => {
    const topology = await world.shared();
    const { a, routeA } = await world.pair(topology);
    const holder = await hold(a, world.key, { ttl: 2 * TTL });
    await routeA.when('requests', world.key, () => routeA.hold(direction));

    const finished = holder.finish();
    await sleep(100);
    routeA.heal();

    expect(await finished).toBe('done');
    await world.granting(a);
    expect(await world.stored(topology)).toBe(false);
    await sleep(TTL);
    expect(await world.stored(topology)).toBe(false);
    expect(holder.lock.signal.aborted).toBe(false);
  });
}

scenario('a waiter whose wake-up is dropped still gets its turn', QUEUED, async (world) => {
  const { a, b, routeB } = await world.pair(await world.shared());
  const holder = await hold(a, world.key);
  const next = follow(b, holder, { ttl: 10_000 });
  await world.queued(a);
  const dropped = routeB.when('replies', 'message\r\n');
  routeB.drop('replies', 'message\r\n');

  await holder.finish();

  await dropped;
  const { value, ms } = await timed(() => next);
  expect(value).toBe(ALONE);
  expect(ms).toBeLessThan(10_000 / 3 + 2 * SLACK);
});

scenario('wake-ups come again after the subscriber has reconnected', QUEUED, async (world) => {
  const { a, b, routeB } = await world.pair(await world.shared());
  const holder = await hold(a, world.key);
  const next = follow(b, holder);
  await world.queued(a);
  const subscribed = routeB.when('replies', 'subscribe\r\n');
  routeB.cut();
  await subscribed;
  let woken = false;
  void routeB.when('replies', 'message\r\n', () => (woken = true));

  await holder.finish();

  expect(await next).toBe(ALONE);
  await until(() => woken, 'a wake-up', 5000);
});

scenario('a grant that crosses the end of a wait is passed on at once', QUEUED, async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  const holder = await hold(b, world.key);
  const giveUp = new AbortController();
  const first = attempt(a, world.key, { ttl: LONG, wait: PATIENT, signal: giveUp.signal });
  await world.queued(b);
  const next = follow(b, holder, { wait: 10_000 });
  await world.queued(b, 2);

  routeA.hold('replies');
  await holder.finish();
  giveUp.abort('gave up');
  routeA.heal();

  expect(await first).toBe('gave up');
  expect(await next).toBe(ALONE);
});

scenario('waits that end around the moment of their grant leave no lock', EVERYWHERE, async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  routeA.delay(10);
  for (let held = 20; held <= 100; held += 8) {
    const holder = await hold(b, world.key, { wait: 5000 });
    const racing = attempt(a, world.key, { ttl: LONG, wait: 60 });
    await sleep(held);
    await holder.finish();
    expect(['ran', 'LOCK_BUSY']).toContain(await racing);
  }
  expect(await attempt(b, world.key, { wait: 5000 })).toBe('ran');
});

scenario('a connection that is back in 200 ms goes unnoticed', EVERYWHERE, async (world) => {
  const { a, b, routeA, routeB } = await world.pair(await world.shared());
  const holder = await hold(a, world.key);
  const next = follow(b, holder);
  await world.queued(b);

  for (const route of [routeA, routeB]) route.refuse();
  const answers = Promise.all([attempt(b, world.key), attempt(b, `${world.key}:free`)]);
  await sleep(200);
  for (const route of [routeA, routeB]) route.heal();

  expect(await answers).toEqual(['LOCK_BUSY', 'ran']);
  await sleep(TTL + SLACK);
  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

scenario(
  'a list that loses a server on its way ends, and on a quorum is whole',
  ['single', 'quorum'],
  async (world) => {
    const topology = await world.shared();
    const { a, b, routeB } = await world.pair(topology);
    await using _lock = await a.acquire(world.key, { ttl: LONG });
    const first = routeB.to((await world.homes(topology))[0]);
    void first.when('requests', 'MATCH', () => first.blackhole());

    const list = async () => {
      const keys = [];
      for await (const { key } of b.list(world.key)) keys.push(key);
      return keys;
    };
    expect(await outcome(list())).toEqual(world.kind === 'quorum' ? [world.key] : 'LOCK_UNAVAILABLE');
  },
);

// During a rolling deploy, the release and the present build share one Redis.
import { PATIENT, scenario, SLACK, timed, TTL, until, World } from '../faults/harness';
import { newsSpread, SHORT_PAUSE } from '../recovery/losses';
import { startRoute } from '../support/servers';
import { both, ORDERS, start } from './builds';

/** A lease so long that a hand-over within the test can only come from a wake-up. */
const LONG = { ttl: '1h' };

scenario('both builds stand in one queue, and wake each other in order', ['single'], async (world) => {
  const [released, present] = await both(world, 'released', 'present');
  const claims = [await released.claim(LONG)];
  await claims[0].entered();
  for (const instance of [present, released, released, present, present, released, present]) {
    claims.push(await instance.claim(LONG));
    for (const each of [released, present]) await each.queued(claims.length - 1);
  }

  let before = { at: 0, token: 0 };
  for (const claim of claims) {
    const { at, token } = await claim.entered();
    expect(at).toBeGreaterThan(before.at);
    expect(token).toBeGreaterThan(before.token);
    expect(await claim.leave()).toBe('done');
    before = { at: (await claim.left()).at, token };
  }
  expect(await world.stored(await world.shared())).toBe(false);
});

scenario(
  'a long lease that the release has forced is cut short by forcing it again',
  ['single'],
  async (world) => {
    const [dead, released, present] = await both(world, 'released', 'released', 'present');
    await (await dead.claim(LONG)).entered();
    await dead.process.kill();
    const timeLeft = async () => (await present.call('inspect', world.key)).holders[0].expiresIn;
    await released.call('forceRelease', world.key);
    expect(await timeLeft()).toBeGreaterThan(30_000);

    await present.call('forceRelease', world.key);

    expect(await timeLeft()).toBeLessThanOrEqual(30_000);
  },
);

scenario('a limit of thousands, and one with costs, hold across both builds', ['single'], async (world) => {
  const [released, present] = await both(world, 'released', 'present');
  const burst = async ({ locks }, key, calls, rate) => {
    const verdicts = await Promise.all(Array.from({ length: calls }, () => locks.rateLimit(key, rate)));
    return verdicts.filter(({ allowed }) => allowed).length;
  };
  const rate = { limit: 3000, per: '1h' };
  const allowed = [];
  for (const [instance, calls, more] of [
    [released, 500, {}],
    [present, 1500, {}],
    [present, 20, { cost: 10 }],
    [present, 2, { cost: 150 }],
    [released, 1000, {}],
    [present, 1, {}],
  ] as const) {
    allowed.push(await instance.run(burst, world.key, calls, { ...rate, ...more }));
  }
  expect(allowed).toEqual([500, 1500, 20, 2, 500, 0]);
});

scenario(
  "the release finds the present build's lease, and takes it for no older release",
  ['single'],
  async (world) => {
    const server = await world.start();
    const released = await start(world, 'released', server, { ttl: TTL });
    const present = await start(world, 'present', server, { ttl: 20_000 });
    const record = 'lock:~locked:record:{lock:~locked:server:0}';
    await newsSpread();
    await present.call('close');

    // Only the release's memory outlasts this.
    await server.restart();
    const pause = await timed(() => released.attempt(world.key, { wait: PATIENT }));

    expect(pause.ms).toBeLessThan(SHORT_PAUSE + SLACK);
    expect(await server.client.hget(record, 'legacyUntil')).toBe('0');
    expect(JSON.parse(await server.client.hget('lock:~locked:server:0', 'state1')).longest).toBe(20_000);
  },
);

for (const [first, second] of ORDERS) {
  const [one, other] = [`the ${first} build`, `the ${second} build`];

  scenario(`readers of ${one} share with those of ${other}, but no writer`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const read = { mode: 'read' };
    const readers = [];
    for (const instance of [a, b]) {
      readers.push(await instance.claim(read));
      await readers.at(-1).entered();
      expect(await b.attempt(world.key)).toBe('LOCK_BUSY');
    }
    const writer = await b.claim();
    await a.queued(1);
    const late = await a.claim(read);
    await b.queued(2);

    for (const reader of readers) expect(await reader.leave()).toBe('done');
    expect((await writer.entered()).at).toBeGreaterThan((await readers[1].left()).at);
    expect(await writer.leave()).toBe('done');
    expect((await late.entered()).at).toBeGreaterThan((await writer.left()).at);
    expect(await late.leave()).toBe('done');
  });

  scenario(`permits of ${one} count in ${other}`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const permit = { limit: 2 };
    const holders = [await a.claim(permit), await b.claim(permit)];
    for (const holder of holders) await holder.entered();
    expect(await b.attempt(world.key, { limit: 5 })).toBe('LOCK_BUSY');
    const third = await b.claim(permit);
    await a.queued(1);

    expect(await holders[0].leave()).toBe('done');

    expect((await third.entered()).at).toBeGreaterThan((await holders[0].left()).at);
    expect(await a.attempt(world.key, permit)).toBe('LOCK_BUSY');
    for (const holder of [holders[1], third]) expect(await holder.leave()).toBe('done');
  });

  scenario(`what ${one} leaves in Redis means the same to ${other}`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const { key } = world;
    const fixedLease = async ({ locks }, key) => {
      const { id, token } = await locks.acquire(key, { renew: false, ttl: '1h' });
      return { id, token };
    };
    const job = ({ locks }, key) => locks.runOnce(key, () => 'report', { per: '1h' });
    const rate = { limit: 3, per: '1h' };

    const { id, token } = await a.run(fixedLease, key);
    expect(await a.run(job, key)).toEqual({ ran: true, value: 'report' });
    const verdicts = [];
    for (const each of [a, b, a, b, a]) verdicts.push(await each.call('rateLimit', key, rate));
    await a.call('close');

    expect(verdicts.map(({ allowed }) => allowed)).toEqual([true, true, true, false, false]);
    expect(verdicts.map(({ remaining }) => remaining)).toEqual([2, 1, 0, 0, 0]);
    for (const { retryAfter } of verdicts.slice(3)) expect(retryAfter).toBeGreaterThan(3_500_000);
    expect(await b.run(job, key)).toEqual({ ran: false });
    const { holders } = await b.call('inspect', key);
    expect(holders).toMatchObject([{ id, token }]);
    expect(holders[0].expiresIn).toBeGreaterThan(3_500_000);
    expect(await b.attempt(key)).toBe('LOCK_BUSY');
    expect(await b.call('release', key, id)).toBe(true);
    expect(await b.attempt(key)).toBe('ran');
  });

  scenario(`a result that ${one} stored is replayed by ${other}`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const pay = ({ locks }, key, payer, fingerprint) =>
      locks
        .idempotent(key, () => ({ payer, at: new Date(0), cents: 1999n }), { fingerprint })
        .then(({ payer, at, cents }) => [payer, at.toISOString(), typeof cents, String(cents)])
        .catch((error) => error.getStatus());
    const answer = ['a', '1970-01-01T00:00:00.000Z', 'bigint', '1999'];

    expect(await a.run(pay, world.key, 'a', { order: 7 })).toEqual(answer);

    expect(await b.run(pay, world.key, 'b', { order: 7 })).toEqual(answer);
    expect(await b.run(pay, world.key, 'b', { order: 8 })).toBe(422);
  });

  scenario(`a fixed lease of ${one} is adopted by ${other}`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const take = ({ locks }, key) =>
      locks.acquire(key, { renew: false, ttl: '1h' }).then(({ id, token }) => ({ id, token }));
    const { id, token } = await a.run(take, world.key);

    const adopt = ({ locks }, key, id) => locks.adopt(key, id).then((lock) => lock.token);
    expect(await b.run(adopt, world.key, id)).toBe(token);

    expect(await a.attempt(world.key)).toBe('LOCK_BUSY');
  });

  scenario(`a holder on ${one} hears a forced release by ${other}`, ['single'], async (world) => {
    const [a, b] = await both(world, first, second);
    const holder = await a.claim(LONG);
    await holder.entered();

    expect(await b.call('forceRelease', world.key)).toBe(true);

    await holder.told();
    expect(await b.attempt(world.key)).toBe('LOCK_BUSY');
    expect(await holder.leave()).toBe('LOCK_LOST');
    expect(await b.attempt(world.key)).toBe('ran');
  });

  /** A holder that has its own route to a server, and a contender that has yet to ask. */
  const held = async (world: World, defaults = {}, options = {}) => {
    const server = await world.start();
    const route: any = world.own(await startRoute(server));
    const [a, b] = await Promise.all([
      start(world, first, route, defaults),
      start(world, second, server, defaults),
    ]);
    const holder = await a.claim(options);
    await holder.entered();
    return { server, route, b, holder };
  };

  scenario(
    `a holder on ${one} outlasts a restart, and keeps ${other} out after a short pause`,
    ['single'],
    async (world) => {
      const { server, route, b, holder } = await held(world);

      // The contender reaches the empty server first.
      route.refuse();
      await server.restart();
      const next = await b.claim();
      await until(() => b.call('inspect', world.key));
      route.heal();
      const pause = await timed(() => b.attempt(`${world.key}:free`, { wait: PATIENT }));
      expect(pause.value).toBe('ran');
      expect(pause.ms).toBeLessThan(SHORT_PAUSE + SLACK);

      expect(await b.attempt(world.key)).toBe('LOCK_BUSY');
      expect(await holder.leave()).toBe('done');
      const { at, token } = await next.entered();
      expect(at).toBeGreaterThan((await holder.left()).at);
      expect(token).toBeGreaterThan((await holder.entered()).token);
    },
  );

  scenario(
    `after a flush, ${other} enters only once a holder on ${one} has left or been told`,
    ['single'],
    async (world) => {
      const { server, route, b, holder } = await held(world);
      await newsSpread();

      route.hold();
      await server.client.flushall();
      const next = await b.claim();
      await until(() => b.call('inspect', world.key));
      route.heal();
      expect(await b.attempt(`${world.key}:free`, { wait: PATIENT })).toBe('ran');

      // The release puts its lease back, and the present build tells its holder.
      expect(await holder.leave()).toBe(first === 'released' ? 'done' : 'LOCK_LOST');
      const ended = await (first === 'released' ? holder.left() : holder.told());
      expect((await next.entered()).at).toBeGreaterThan(ended.at);
    },
  );

  const leases: [string, object, object][] = [
    ['the default lease', {}, {}],
    ["a lease above the module's", { ttl: TTL }, { ttl: 10_000 }],
  ];
  for (const [lease, defaults, options] of leases) {
    scenario(
      `a holder of ${lease} on ${one}, cut off through a restart, is told before ${other} enters`,
      ['single'],
      async (world) => {
        const { server, route, b, holder } = await held(world, defaults, options);
        await newsSpread();

        route.refuse();
        await server.restart();
        const { at, token } = await (await b.claim()).entered();

        expect((await holder.told()).at).toBeLessThan(at);
        expect(token).toBeGreaterThan((await holder.entered()).token);
        expect(await holder.leave()).toBe('LOCK_LOST');
      },
    );
  }
}

for (const build of ['released', 'present'] as const) {
  scenario(
    `a newcomer on the ${build} build waits for a holder that a snapshot has from before its first lock`,
    ['single'],
    async (world) => {
      const server = await world.start();
      const route: any = world.own(await startRoute(server));
      const first = await start(world, 'present', route);
      await server.client.save();
      const holder = await first.claim();
      await holder.entered();

      route.refuse();
      await server.restart({ snapshot: true });
      const { at } = await (await (await start(world, build, server)).claim()).entered();

      expect((await holder.told()).at).toBeLessThan(at);
    },
  );
}

scenario(
  'a survivor on the release waits for a holder that it last knew as idle',
  ['single'],
  async (world) => {
    const server = await world.start();
    const [survivorRoute, route]: any[] = await Promise.all(
      [1, 2].map(async () => world.own(await startRoute(server))),
    );
    const survivor = await start(world, 'released', survivorRoute);
    expect(await survivor.attempt(world.key, { wait: PATIENT })).toBe('ran');
    const idle = await start(world, 'present', route);
    await idle.call('rateLimit', world.key, { limit: 5, per: '1m' });
    await newsSpread();
    survivorRoute.refuse();
    const holder = await idle.claim();
    await holder.entered();

    route.refuse();
    await server.restart();
    survivorRoute.heal();
    const { at } = await (await survivor.claim()).entered();

    expect((await holder.told()).at).toBeLessThan(at);
  },
);

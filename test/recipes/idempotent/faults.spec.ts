import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { serialize } from 'node:v8';
import { LockService } from 'nestjs-locked';
import { gate, range } from '../../contract/helpers';
import { outcome, PATIENT, scenario, until, World } from '../../faults/harness';
import { startRoute } from '../../support/servers';

const SAVE = 'save 86400000';
const lockOf = ({ key }: World) => `idempotent:${key}`;
const waiting = (world: World, locks: LockService) =>
  until(async () => (await locks.inspect(lockOf(world))).waiting === 1, 'the duplicate to queue');

/** A runs the work and B waits for it. `fault` comes between the work's end and the storing of its result. */
async function runBeside(world: World, a: LockService, b: LockService, fault: () => unknown) {
  const [entered, finish] = [gate(), gate()];
  const options = { ttl: '10s', wait: PATIENT };
  const work = () => (entered.open(), finish.opened.then(fault).then(() => 'first'));
  const first = outcome(a.idempotent(world.key, work, options));
  await entered.opened;
  const duplicate = outcome(b.idempotent(world.key, () => 'second', options));
  await waiting(world, a);
  finish.open();
  return { first, duplicate };
}

for (const [name, act] of Object.entries({
  'before Redis gets the result': (link) => (link.hold(), link.cut()),
  'before Redis confirms the result': (link) => link.cutAtReply(),
})) {
  scenario(
    `the connection drops ${name}: it is saved again, with no second run`,
    ['single'],
    async (world) => {
      const { a, b, routeA } = await world.pair(await world.shared());
      let saves = 0;
      routeA.tap(({ direction, data }) => void (direction === 'requests' && data.includes(SAVE) && saves++));
      const calls = await runBeside(world, a, b, () => void routeA.when('requests', SAVE, act));
      // Nobody is answered on the strength of a save that Redis has not confirmed.
      expect([await calls.first, saves > 1]).toEqual(['first', true]);
      expect(await calls.duplicate).toBe('first');
    },
  );
}

scenario(
  'Redis fails over before the result is stored: no second run',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await world.start({ downAfter: 1000, nodeTimeout: 1000 });
    const [a, b] = await Promise.all([world.service(topology), world.service(topology)]);
    const [primary] = await world.homes(topology);
    const { first, duplicate } = await runBeside(world, a, b, () => primary.kill());
    expect(await duplicate).toBe('first');
    // On a busy machine the failover can outlast the lease. The result is stored all the same.
    expect(['first', 'LOCK_LOST']).toContain(await first);
  },
);

scenario('a result outlives a failover to a replica that was silent', ['sentinel'], async (world) => {
  const topology = await world.start({ partitionable: true, downAfter: 1000 });
  const [a, b] = await Promise.all([world.service(topology), world.service(topology)]);
  const primary = await topology.currentPrimary();
  const replica = topology.servers.find((server) => server !== primary);
  const name = `lock:~locked:result:${world.key}`;
  const { first } = await runBeside(world, a, b, () => topology.isolate(primary));
  expect(await first).toBe('first');
  expect([await primary.client.exists(name), await replica.client.exists(name)]).toEqual([1, 0]);
  await primary.kill();
  await until(async () => (await topology.currentPrimary()) === replica, 'the failover');
  await world.granting(b);
  expect(await b.idempotent(world.key, () => 'second')).toBe('first');
});

scenario(
  'the lock is held until a replica has the result, but duplicates get it',
  ['replicated'],
  async (world) => {
    const topology = await world.start({ partitionable: true });
    const [a, b] = await Promise.all([world.service(topology), world.service(topology)]);
    const held = async () => (await a.inspect(lockOf(world))).holders.length > 0;
    const { peerProxy } = topology.primary;
    const { first, duplicate } = await runBeside(world, a, b, () => peerProxy.hold());
    expect([await first, await duplicate, await held()]).toEqual(['first', 'first', true]);
    peerProxy.heal();
    await until(async () => !(await held()), 'the release', 10_000);
    expect(await topology.replica.client.exists(`lock:~locked:result:${world.key}`)).toBe(1);
  },
);

const lockIsFree = (world: World, locks: LockService) =>
  until(async () => (await locks.inspect(lockOf(world))).holders.length === 0, 'the release', 10_000);

for (const [size, value] of Object.entries({ small: 'first', large: 'x'.repeat(100_000) })) {
  scenario(`a ${size} result stays forgotten while it waits for a replica`, ['replicated'], async (world) => {
    const topology = await world.start({ partitionable: true });
    const [a, b] = await Promise.all([world.service(topology), world.service(topology)]);
    await a.idempotent(world.key, () => (topology.primary.peerProxy.hold(), value));
    expect(await b.forgetResult(world.key)).toBe(true);
    await lockIsFree(world, b);
    expect(await b.idempotent(world.key, () => 'second')).toBe('second');
  });
}

scenario(
  'a result that ends while it waits for a replica does not come back',
  ['replicated'],
  async (world) => {
    const topology = await world.start({ partitionable: true });
    const a = await world.service(topology);
    await a.idempotent(world.key, () => (topology.primary.peerProxy.hold(), 'first'), { keep: 300 });
    await lockIsFree(world, a);
    expect((await topology.primary.info('commandstats')).cmdstat_set).toMatch(/^calls=1,/);
    expect(await a.forgetResult(world.key)).toBe(false);
  },
);

/** A runner's result is stored, and then forgotten, while the runner is cut off and has not heard that. */
async function forgottenUnheard(world: World) {
  const redis = await world.shared();
  const route = world.own(await startRoute(redis));
  const [runner, other] = await Promise.all([world.instance(route), world.service(redis)]);
  void route.when('requests', SAVE, () => route.hold('replies'));
  const first = runner.run(
    ({ locks }, key) => locks.idempotent(key, () => 'first', { ttl: '2s' }).catch((error) => error.code),
    world.key,
  );
  await until(() => other.forgetResult(world.key), 'the result');
  route.refuse();
  expect(await first).toBe('LOCK_LOST');
  return { redis, route, runner, other };
}

scenario('a result stays forgotten when its runner comes back', ['single'], async (world) => {
  const { route, runner, other } = await forgottenUnheard(world);
  route.heal();
  await route.when('requests', 'save ');
  // The same connection carries this, so it comes after the save.
  expect(await runner.run(({ locks }, key) => locks.forgetResult(key), world.key)).toBe(false);
  expect(await other.idempotent(world.key, () => 'second')).toBe('second');
});

scenario(
  'a result stays forgotten when an earlier runner of its key comes back',
  ['single'],
  async (world) => {
    const { a, b, routeA } = await world.pair(await world.shared());
    const cutOff = () => (routeA.refuse(), 'first');
    expect(await outcome(a.idempotent(world.key, cutOff, { ttl: '2s' }))).toBe('LOCK_LOST');
    expect(await b.idempotent(world.key, () => 'second')).toBe('second');
    expect(await b.forgetResult(world.key)).toBe(true);
    routeA.heal();
    await routeA.when('requests', 'save ');
    expect(await a.forgetResult(world.key)).toBe(false);
  },
);

scenario(
  'a runner that comes back after minutes stores no body, and gives 410',
  ['single'],
  async (world) => {
    const { redis, route, runner } = await forgottenUnheard(world);
    const name = `lock:~locked:result:${world.key}`;
    // As if the trace of the forgotten result had ended, and no instance remembered it.
    const other = await world.service(redis);
    await runner.run(
      ({ locks }, skipped) => {
        const now = performance.now.bind(performance);
        performance.now = () => now() + skipped;
        // A try that was queued before this jump would not be waiting still.
        const results = locks.manager.results();
        const save = results.save.bind(results);
        return new Promise<void>((nextTry) => (results.save = (...args) => (nextTry(), save(...args))));
      },
      await redis.client.pttl(name),
    );
    await redis.client.del(name);
    route.heal();
    await until(() => redis.client.exists(name), 'the late save', 10_000);
    expect(await outcome(other.idempotent(world.key, () => 'second'))).toBe('RESULT_NOT_KEPT');
  },
);

scenario('a runner that was cut off past its lease still stores its result', ['single'], async (world) => {
  const { a, b, routeA } = await world.pair(await world.shared());
  expect(await outcome(a.idempotent(world.key, () => (routeA.refuse(), 'first')))).toBe('LOCK_LOST');
  routeA.heal();
  const { client } = await world.shared();
  await until(() => client.exists(`lock:~locked:result:${world.key}`), 'the late save', 10_000);
  expect(await b.idempotent(world.key, () => 'second')).toBe('first');
});

scenario(
  'a caller that stalls past its lease just before the work does not run it',
  ['single'],
  async (world) => {
    const instance = await world.instance(await world.shared());
    const ending = await instance.run(({ locks, now }, key) => {
      const results = locks.manager.results();
      const read = results.read.bind(results);
      results.read = async (name, beforeRun, ...rest) => {
        const reply = await read(name, beforeRun, ...rest);
        // The grant comes with this reply, and must be taken in before the stall.
        await new Promise(setImmediate);
        for (const end = now() + 600; beforeRun && now() < end;);
        return reply;
      };
      return locks.idempotent(key, () => 'ran', { ttl: 500 }).catch((error) => error.code);
    }, world.key);
    expect(ending).toBe('LOCK_UNAVAILABLE');
  },
);

for (const policy of ['noeviction', 'volatile-lru']) {
  scenario(
    `a full Redis keeps every result, and starts no new work, under ${policy}`,
    ['single'],
    async (world) => {
      const redis = await world.start({ config: { 'maxmemory-policy': policy } });
      const [a, b] = await Promise.all([world.service(redis), world.service(redis)]);
      await a.idempotent('earlier', () => 'kept');
      const { first, duplicate } = await runBeside(world, a, b, () =>
        redis.client.config('SET', 'maxmemory', 1),
      );
      expect([await first, await duplicate]).toEqual(['first', 'first']);
      expect(await b.idempotent('earlier', () => 'again')).toBe('kept');
      // What a runner that has lost its lock would save.
      const body = serialize({ value: 'late' }).toString('base64');
      await a.manager.results().save('stale', { id: 'run', fingerprint: '-', body }, 60_000, true);
      expect(await b.idempotent('stale', () => 'again')).toBe('late');
      const work = jest.fn();
      expect(await outcome(b.idempotent('new', work, { wait: 0 }))).toBe('LOCK_UNAVAILABLE');
      expect(work).not.toHaveBeenCalled();
    },
  );
}

scenario('200 callers cause one fill, and do not take turns to get it', ['single'], async (world) => {
  const { a, b } = await world.pair(await world.shared());
  const fill = jest.fn(() => waiting(world, a).then(() => 'prices'));
  let grants = 0;
  const count = ({ key }: any) => void (key === lockOf(world) && grants++);
  subscribe('nestjs-locked:granted', count);
  world.defer(() => unsubscribe('nestjs-locked:granted', count));
  const all = range(200).map((n) => (n % 2 ? a : b).idempotent(world.key, fill, { keep: '1m' }));
  expect(await Promise.all(all)).toEqual(range(200).map(() => 'prices'));
  expect(fill).toHaveBeenCalledTimes(1);
  // One for each instance, at most.
  expect(grants).toBeLessThanOrEqual(2);
});

scenario('a replay takes one round trip and no lock', ['single'], async (world) => {
  const redis = await world.shared();
  const route = world.own(await startRoute(redis));
  const [a, b] = await Promise.all([world.service(redis), world.service(route)]);
  await a.idempotent(world.key, () => 'paid');
  // Loads the script.
  await b.idempotent(world.key, () => 'again');
  let sent = '';
  route.tap(({ direction, data }) => void (direction === 'requests' && (sent += data)));
  expect(await b.idempotent(world.key, () => 'again')).toBe('paid');
  expect(sent.split('\r\n').filter((word) => word.includes(world.key))).toEqual([
    `lock:~locked:result:${world.key}`,
  ]);
});

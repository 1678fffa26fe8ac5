// What is sent together with a request for a lock, or with its release, is as safe as if it had waited its turn.
import { serialize } from 'node:v8';
import { LockService } from 'nestjs-locked';
import { gate, ownRoute, range } from '../../support/deployment';
import { attempt, behindProxy, hold, outcome, PATIENT, scenario, sleep, until, World } from '../harness';

const SAVE = 'save 86400000';
const daily = { per: '1d' };

const namesOf = ({ key }: World) => ({
  lock: `idempotent:${key}`,
  result: `lock:~locked:result:${key}`,
  runLock: `run-once:${key}`,
  job: `lock:~locked:once:${key}`,
});
const queued = (locks: LockService, key: string) =>
  until(async () => (await locks.inspect(key)).waiting === 1, 'the call to queue');
const isHeld = async (locks: LockService, key: string) => (await locks.inspect(key)).holders.length > 0;
const stored = (value: string) => ({
  id: 'run',
  fingerprint: '-',
  body: serialize({ value }).toString('base64'),
});

/** How often a name is sent from now on. */
function mentions(route): (name: string) => number {
  let sent = '';
  route.tap(({ direction, data }) => void (direction === 'requests' && (sent += data)));
  return (name) => sent.split('\r\n').filter((word) => word === name).length;
}

scenario(
  'a duplicate that waits for the lock leaves a provisional result alone',
  ['single'],
  async (world) => {
    const { a, b } = await behindProxy(world);
    const { lock } = namesOf(world);
    const holder = await hold(b, lock);
    await b.manager.results().save(world.key, stored('late'), 60_000, true);
    const duplicate = a.idempotent(world.key, () => 'second', { wait: PATIENT });
    await queued(b, lock);
    await b.manager.results().save(world.key, stored('final'), 60_000);
    await holder.finish();
    expect(await duplicate).toBe('final');
  },
);

scenario('a job that waits for its lock does not take the turn', ['single'], async (world) => {
  const { a, b } = await behindProxy(world);
  const { runLock, job } = namesOf(world);
  const holder = await hold(b, runLock);
  const call = a.runOnce(world.key, () => {}, daily);
  await queued(a, runLock);
  expect(await (await world.shared()).client.exists(job)).toBe(0);
  await holder.finish();
  expect((await call).ran).toBe(true);
});

scenario(
  'a caller that stalls while its lock is granted looks for the result again',
  ['single'],
  async (world) => {
    const server = await world.shared();
    const [stalling, other] = await Promise.all([world.instance(server), world.service(server)]);
    const ending = stalling.run(async ({ locks }, key) => {
      await locks.idempotent(`${key}:earlier`, () => 'loads the scripts');
      const results = locks.manager.results();
      const read = results.read.bind(results);
      let looks = 0;
      results.read = (name, beforeRun, expiresAt, ifHeld) => {
        // Polls are left unanswered, or one of them would find the result first.
        if (!beforeRun && looks++ > 0) return new Promise(() => {});
        if (ifHeld) setImmediate(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3000));
        return read(name, beforeRun, expiresAt, ifHeld);
      };
      // The grant is seen only after the stall, however soon it comes.
      const acquire = results.context.acquire.bind(results.context);
      results.context.acquire = (...args) =>
        acquire(...args).then((grant) => new Promise((go) => setImmediate(go, grant)));
      let runs = 0;
      const value = await locks.idempotent(key, () => ++runs, { ttl: 1000, wait: 30_000 });
      return { value, runs };
    }, world.key);
    await until(() => isHeld(other, namesOf(world).lock), 'the grant');
    expect(await other.idempotent(world.key, () => 'first', { wait: PATIENT })).toBe('first');
    expect(await ending).toEqual({ value: 'first', runs: 0 });
  },
);

scenario('a save that fails does not release the lock', ['single'], async (world) => {
  const { a, b, proxy } = await behindProxy(world);
  const { client } = await world.shared();
  const { lock, result } = namesOf(world);
  const refused = proxy.when('replies', 'WRONGTYPE');
  const call = a.idempotent(world.key, () => client.hset(result, 'in', 'the way').then(() => 'first'));
  await refused;
  expect(await isHeld(b, lock)).toBe(true);
  await client.del(result);
  expect([await call, await isHeld(b, lock)]).toEqual(['first', false]);
  expect(await b.idempotent(world.key, () => 'second')).toBe('first');
});

scenario(
  'a save that Redis turns away keeps the lock until it has been sent again',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, routeA } = await world.pair(server);
    const { lock, result } = namesOf(world);
    const refused = gate();
    const work = async () => {
      await server.client.script('FLUSH');
      void routeA.when('replies', 'NOSCRIPT', (link) => link.hold('requests')).then(refused.open);
      return 'first';
    };
    const call = a.idempotent(world.key, work, { ttl: '10s' });
    await refused.opened;
    const both = await server.client.multi().exists(`lock:${lock}`).exists(result).exec();
    expect(both.map(([, found]) => found)).toEqual([1, 0]);
    routeA.heal();
    expect(await call).toBe('first');
  },
);

for (const [name, outage] of Object.entries({ 'at once': 0, 'after a renewal has come due': 2500 })) {
  scenario(
    `a save whose reply is lost, and is sent again ${name}, loses no lock`,
    ['single'],
    async (world) => {
      const { a, b, proxy } = await behindProxy(world);
      const cut = proxy.when('requests', SAVE, (link) => {
        link.hold('replies');
        link.sockets.replies.once('data', () => proxy.refuse());
      });
      const call = outcome(a.idempotent(world.key, () => 'first', { ttl: 7000 }));
      await cut;
      await until(async () => proxy.links.size === 0, 'the cut');
      expect(await isHeld(b, namesOf(world).lock)).toBe(false);
      await sleep(outage);
      proxy.heal();
      expect(await call).toBe('first');
    },
  );
}

scenario('a release does not let new work into a full Redis', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  await locks.idempotent('earlier', () => 'kept');
  const { id } = await locks.acquire('held');
  await server.client.config('SET', 'maxmemory', 1);
  const results = locks.manager.results();
  const replies = await Promise.all([
    results.save('earlier', stored('again'), 60_000, false, { key: 'held', id } as any),
    results.read('new', true, Infinity),
  ]);
  expect(replies).toMatchObject([{ released: true }, { cause: { message: expect.stringContaining('OOM') } }]);
});

scenario("a job's lock is kept for a call that has joined it", ['single'], async (world) => {
  const { a, b } = await behindProxy(world);
  const { runLock } = namesOf(world);
  const [entered, finish] = [gate(), gate()];
  let inner: Promise<unknown>;
  const job = () => {
    inner = a.withLock(runLock, () => (entered.open(), finish.opened), { reentrant: true });
    return entered.opened;
  };
  await a.runOnce(world.key, job, daily);
  expect(await isHeld(b, runLock)).toBe(true);
  finish.open();
  await inner;
});

scenario("no call joins a job's lock while its release is on its way", ['single'], async (world) => {
  const { a, b, proxy } = await behindProxy(world);
  const { runLock } = namesOf(world);
  let inner: Promise<unknown>;
  const job = () => {
    const released = proxy.when('requests', 'record 1 ');
    inner = released.then(() => a.withLock(runLock, () => isHeld(b, runLock), { reentrant: true }));
  };
  await a.runOnce(world.key, job, daily);
  expect(await inner).toBe(true);
});

scenario(
  '200 callers that share a fill each read once, and one of them takes the lock',
  ['single'],
  async (world) => {
    const { a, proxy } = await behindProxy(world);
    const { lock, result } = namesOf(world);
    await a.idempotent(`${world.key}:earlier`, () => 'loads the script');
    const sent = mentions(proxy);
    await Promise.all(range(200).map(() => a.idempotent(world.key, () => 'prices')));
    // The runner reads again under the lock, and saves.
    expect([sent(result), sent(`lock:${lock}`)]).toEqual([202, 3]);
  },
);

scenario(
  'a call that cannot wait takes no later key before its first',
  ['single', 'cluster', 'quorum'],
  async (world) => {
    const route = await ownRoute(world);
    const locks = await world.service(route);
    const [first, second] = [`${world.key}:1`, `${world.key}:2`];
    await hold(locks, first);
    const sent = mentions(route);
    expect([await attempt(locks, [second, first]), sent(`lock:${second}`)]).toEqual(['LOCK_BUSY', 0]);
  },
);

scenario('keys that are tried together do not pass a waiter', ['single'], async (world) => {
  const { a, b } = await behindProxy(world);
  const [first, second] = [`${world.key}:1`, `${world.key}:2`];
  const reader = await hold(b, second, { mode: 'read' });
  const writer = hold(b, second);
  await queued(b, second);
  expect(await attempt(a, [first, second], { mode: 'read' })).toBe('LOCK_BUSY');
  await reader.finish();
  await (await writer).finish();
});

// A call that is refused costs nothing, and a run that is missed is heard of.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { behindProxy, outcome, scenario, until } from '../harness';

const daily = { per: '1d' };

/** Redis applies the next request that matches, and is then out of reach before it can answer. */
function loseAnswerTo(proxy, action: RegExp) {
  let asked;
  const untap = proxy.tap(({ direction, data, link }) => {
    if (direction === 'requests' && action.test(String(data))) asked = link;
    if (direction !== 'replies' || link !== asked) return false;
    untap();
    proxy.refuse();
    return true;
  });
}

scenario('a daily job runs once although Redis stalls as it is asked', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  const work = jest.fn();
  await server.client.client('PAUSE', 1350);
  await outcome(locks.runOnce(world.key, work, daily));
  await locks.runOnce(world.key, work, daily);
  expect(work).toHaveBeenCalledTimes(1);
});

scenario(
  'a turn whose call got 503 goes to the retry, here or on another instance',
  ['single'],
  async (world) => {
    const skipped = [];
    const note = ({ key, reason }: any) => key.startsWith(world.key) && skipped.push(reason);
    subscribe('nestjs-locked:skipped', note);
    world.defer(() => unsubscribe('nestjs-locked:skipped', note));

    async function refused(key: string) {
      const { a, b, proxy } = await behindProxy(world);
      const work = jest.fn();
      loseAnswerTo(proxy, /turn \d+ \d+ 0 \d+ 1/);
      expect(await outcome(a.runOnce(key, work, daily))).toBe('LOCK_UNAVAILABLE');
      expect(work).not.toHaveBeenCalled();
      return { a, b, proxy };
    }
    async function here(key: string) {
      const { a, proxy } = await refused(key);
      const retry = a.runOnce(key, () => 'report', daily);
      proxy.heal();
      expect(await retry).toEqual({ ran: true, value: 'report' });
    }
    async function elsewhere(key: string) {
      const { b, proxy } = await refused(key);
      const refusal = await b.runOnce(key, () => {}, daily).catch((error) => error);
      expect(refusal).toMatchObject({
        code: 'LOCK_UNAVAILABLE',
        cause: { message: expect.stringMatching(/cut off/) },
      });
      const retry = b.runOnce(key, () => 'report', daily);
      proxy.heal();
      expect(await retry).toEqual({ ran: true, value: 'report' });
    }
    await Promise.all([here(`${world.key}:here`), elsewhere(`${world.key}:elsewhere`)]);
    expect(skipped).toEqual(Array(3).fill('unavailable'));
  },
);

scenario('a runner that is cut off as its work begins is not repeated', ['single'], async (world) => {
  const { a, b, proxy } = await behindProxy(world);
  const work = jest.fn();
  const untap = proxy.tap(({ direction, data }) => {
    if (direction !== 'requests' || !String(data).includes('\r\nconfirm\r\n')) return false;
    untap();
    proxy.refuse();
    return true;
  });
  await outcome(a.runOnce(world.key, work, daily));
  expect(await outcome(b.runOnce(world.key, work, daily))).toBe('LOCK_UNAVAILABLE');
  proxy.heal();
  expect(await b.runOnce(world.key, work, daily)).toEqual({ ran: false });
  expect(work).toHaveBeenCalledTimes(1);
});

scenario('a job that ends its process at once has had its turn', ['single'], async (world) => {
  const server = await world.shared();
  const [locks, runner] = await Promise.all([world.service(server), world.instance(server)]);
  await runner
    .run(
      ({ locks }, key) => locks.runOnce(key, () => process.kill(process.pid, 'SIGKILL'), { per: '1d' }),
      world.key,
    )
    .catch(() => {});
  expect(await locks.runOnce(world.key, () => {}, daily)).toEqual({ ran: false });
});

scenario('a count whose call got 503 is taken back', ['single'], async (world) => {
  const { a, b, proxy } = await behindProxy(world);
  const rate = { limit: 50, per: '1h' };
  const remaining = async () => (await b.rateLimit(world.key, { ...rate, cost: 0 })).remaining;
  await a.rateLimit(world.key, rate);
  loseAnswerTo(proxy, /count 3600000/);
  expect(await outcome(a.rateLimit(world.key, { ...rate, cost: 40 }))).toBe('LOCK_UNAVAILABLE');
  expect(await remaining()).toBe(9);
  proxy.heal();
  await until(async () => (await remaining()) === 49, 'the count to be taken back');
});

scenario(
  'a limit that may fail open lets calls through in an outage, and then counts again',
  ['single'],
  async (world) => {
    const { a, proxy } = await behindProxy(world);
    const call = () => a.rateLimit(world.key, { limit: 1, per: '1h', onUnavailable: 'allow' });
    await call();
    proxy.refuse();
    expect(await call()).toMatchObject({ allowed: true });
    await until(() => a.manager.outage(), 'the outage to be known');
    expect(await call()).toMatchObject({ allowed: true });
    proxy.heal();
    await until(async () => !(await call()).allowed, 'the limit to apply again');
  },
);

scenario('a rate limit answers during a quiet period', ['single'], async (world) => {
  const server = await world.start();
  const [locks, absent] = await Promise.all([
    world.service(server, { ttl: '30s' }),
    world.instance(server, { ttl: '30s' }),
  ]);
  await absent.kill();
  await server.restart();
  await until(
    async () => (await outcome(locks.rateLimit(world.key, { limit: 9, per: '1h' }))).allowed,
    'a verdict',
  );
  expect(await outcome(locks.tryAcquire(world.key))).toBe('LOCK_UNAVAILABLE');
});

scenario('the last run of a job whose runner was killed shows as unknown', ['single'], async (world) => {
  const server = await world.shared();
  const [locks, runner] = await Promise.all([world.service(server), world.instance(server)]);
  await runner.run(
    ({ locks }, key) => void locks.runOnce(key, () => new Promise(() => {}), { per: '1d' }),
    world.key,
  );
  const shows = (wanted: string) =>
    until(async () => (await locks.inspectJob(world.key))?.outcome === wanted, wanted);
  await shows('running');
  await runner.kill();
  await shows('unknown');
  expect((await locks.inspectJob(world.key)).owner).toMatch(`:${runner.pid}`);
});

// Paced calls in two processes, one of which may die.
import { PassThrough } from 'node:stream';
import { now, QUEUED, scenario, SLACK, sleep, TTL, until, World } from '../harness';

async function two(world: World) {
  const topology = await world.shared();
  const locks = await world.service(topology);
  await world.granting(locks);
  const [a, b] = await Promise.all([world.instance(topology), world.instance(topology)]);
  const reaches = (name: string, holders: number, waiting = 0) =>
    until(async () => {
      const state = await locks.inspect(`${name}:${world.key}`);
      return state.holders.length === holders && state.waiting === waiting;
    }, `${name} to have ${holders} holders and ${waiting} waiters`);
  return { a, b, locks, reaches };
}

const startTime = ({ locks, now }, key, options) => locks.pace(key, now, options);
const stay = ({ locks }, key, options) => void locks.pace(key, () => new Promise(() => {}), options);

scenario('after a pause, no instance starts a call until it ends', QUEUED, async (world) => {
  const { a, b } = await two(world);
  const options = { concurrency: 8, limits: { requests: { limit: 60, per: '1m' } } };
  const pause = ({ locks, now }, key, options) =>
    locks.pace(
      key,
      (turn) => {
        void turn.pause(1500);
        return now();
      },
      options,
    );
  const pausedAt = await a.run(pause, world.key, options);
  for (const at of await Promise.all([a, b].map(({ run }) => run(startTime, world.key, options))))
    expect(at - pausedAt).toBeGreaterThan(1490);
});

scenario('a killed holder holds the rest up for one lease', ['single', 'cluster'], async (world) => {
  const { a, b, reaches } = await two(world);
  const options = { concurrency: 4, weight: 3 };
  await a.run(stay, world.key, options);
  await reaches('pace-places', 3);
  const next = b.run(startTime, world.key, options);
  await reaches('pace-places', 4, 1);
  await a.kill();
  const killedAt = now();
  expect((await next) - killedAt).toBeLessThan(TTL + SLACK);
});

/** Long enough that a second lease cannot hide in `SLACK`. */
const LONG_TTL = 4000;

// The first waiter has the gate and two of its three places. The third comes free while it still passes for alive.
for (const [name, waiters, freeAfter] of [
  ['a killed waiter that has the gate and some of its places holds', 1, 0.75 * LONG_TTL],
  ['ten killed waiters hold', 10, 0],
] as const)
  scenario(`${name} the rest up for one lease`, ['single', 'cluster'], async (world) => {
    const { a, b, locks, reaches } = await two(world);
    const options = { concurrency: 4, weight: 3, ttl: LONG_TTL };
    const running = await locks.pace(world.key, () => new PassThrough().resume(), { ...options, weight: 2 });
    for (let call = 0; call < waiters; call++) await a.run(stay, world.key, options);
    await reaches('pace-places', 4, 1);
    const next = b.run(startTime, world.key, { ...options, weight: 4 });
    await reaches('pace', 1, waiters);
    // Just before a renewal, the gate's lease ends well before its instance's other waiters are taken for dead.
    await until(
      async () => (await locks.inspect(`pace:${world.key}`)).holders[0].expiresIn < 0.75 * LONG_TTL,
    );
    await a.kill();
    const killedAt = now();
    await sleep(freeAfter);
    running.destroy();
    expect((await next) - killedAt).toBeLessThan(LONG_TTL + SLACK);
  });

scenario('an estimate that was too low is paid back in the next window', ['single'], async (world) => {
  const { a, b } = await two(world);
  const limits = { tokens: { limit: 1000, per: 2000 } };
  const overspend = ({ locks, now }, key, limits) => {
    const askedAt = now();
    return locks.pace(key, ({ settle }) => settle({ tokens: 1500 }), { limits }).then(() => askedAt);
  };
  const askedAt = await a.run(overspend, world.key, limits);
  // Half of the next window is owed, so this call fits only into the one after it.
  const startedAt = await b.run(startTime, world.key, { limits, cost: { tokens: 600 } });
  expect(startedAt - askedAt).toBeGreaterThan(2 * 2000);
});

scenario('a caller that gives up uses nothing', ['single', 'cluster'], async (world) => {
  const { a, b, reaches } = await two(world);
  const limits = { requests: { limit: 2, per: '1h' }, tokens: { limit: 100, per: '1h' } };
  const call = (instance, tokens: number, wait: number) =>
    instance.run(startTime, world.key, { limits, cost: { tokens }, concurrency: 1, wait });
  await call(a, 60, 30_000);
  await expect(call(b, 60, 1000)).rejects.toMatchObject({ code: 'LOCK_BUSY' });
  await reaches('pace-places', 0);
  await call(a, 40, 30_000);
});

scenario(
  'jobs of weight 4 and 9 never exceed 16 places, and neither kind starves',
  ['single'],
  async (world) => {
    const { a, b } = await two(world);
    // The light ones go on until the heavy ones are done, so they would starve those for ever.
    const loop = async (context, key, weight, rounds) => {
      const { locks, now, sleep } = context;
      const changes = [];
      const work = async () => {
        changes.push({ at: now(), by: weight });
        await sleep(10);
        changes.push({ at: now(), by: -weight });
      };
      const caller = async () => {
        for (let round = 0; round < rounds && !context.done; round++)
          await locks.pace(key, work, { concurrency: 16, weight, ttl: '30s' });
      };
      await Promise.all(Array.from({ length: weight === 4 ? 6 : 2 }, caller));
      return changes;
    };
    const light = a.run(loop, world.key, 4, Infinity);
    const heavy = await b.run(loop, world.key, 9, 20);
    await a.run((context) => void (context.done = true));
    let inside = 0;
    const loads = [...heavy, ...(await light)]
      .sort((one, other) => one.at - other.at)
      .map(({ by }) => (inside += by));
    expect(Math.max(...loads)).toBeLessThanOrEqual(16);
    expect((await light).length).toBeGreaterThan(heavy.length);

    // Whether the short jobs above overlapped depends on the machine. This heavy one stays until a light one has run.
    const enter = (context, key) =>
      new Promise<void>((entered) => {
        const stay = () => new Promise((leave) => ((context.leave = leave), entered()));
        void context.locks.pace(key, stay, { concurrency: 16, weight: 9, ttl: '30s' });
      });
    await b.run(enter, world.key);
    const beside = ({ locks }, key) =>
      locks.pace(key, () => 'ran', { concurrency: 16, weight: 4, wait: '10s' });
    expect(await a.run(beside, world.key)).toBe('ran');
    await b.run((context) => context.leave());
  },
);

scenario('a stream keeps its places from the other instance until it ends', ['single'], async (world) => {
  const { a, b, reaches } = await two(world);
  await a.run(async (context, key) => {
    async function* words() {
      yield 'word';
    }
    context.stream = await context.locks.pace(key, words, { concurrency: 1 });
    await context.stream.next();
  }, world.key);
  const next = b.run(startTime, world.key, { concurrency: 1 });
  await reaches('pace-places', 1, 1);
  const endedAt = now();
  await a.run(({ stream }) => stream.next());
  expect(await next).toBeGreaterThan(endedAt);
});

scenario('10,000 waiting calls cost Redis about as much as ten do', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  const instances = await Promise.all([world.instance(server), world.instance(server)]);
  const options = { limits: { requests: { limit: 1, per: '1h' } }, wait: Infinity, ttl: '30s' };
  await locks.pace('llm', () => {}, options);
  const queue = ({ locks }, calls, options) => {
    for (let call = 0; call < calls; call++) locks.pace('llm', () => {}, options).catch(() => {});
  };
  const commands = async () =>
    Number(/total_commands_processed:(\d+)/.exec(await server.client.info('stats'))[1]);
  const rates = [];
  for (const [more, all] of [
    [5, 10],
    [4995, 10_000],
  ]) {
    for (const instance of instances) await instance.run(queue, more, options);
    await until(async () => (await locks.inspect('pace:llm')).waiting === all - 1, `${all} calls to wait`);
    const [from, before] = [now(), await commands()];
    await until(() => now() > from + 4000);
    rates.push(((await commands()) - before) / (now() - from));
  }
  expect(rates[1]).toBeLessThan(1.5 * rates[0]);
});

// What happens between the steps of one call: asking for the turn, taking the lock, taking the turn, and starting.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { LockUnavailableError } from 'nestjs-locked';
import { hold, now, outcome, scenario, until, World } from '../harness';

const daily = { per: '1d' };

async function start(world: World) {
  const server = await world.shared();
  const [a, b] = await Promise.all([world.service(server), world.service(server)]);
  const skipped = [];
  const note = ({ key, reason }: any) => key === world.key && skipped.push(reason);
  subscribe('nestjs-locked:skipped', note);
  world.defer(() => unsubscribe('nestjs-locked:skipped', note));
  const { jobs } = (a as any).manager.recipes('runOnce');
  /** Holds back the first answer that A gets from `method` until `meanwhile` has ended. */
  function afterAnswer(method: string, meanwhile: () => unknown, when?: (...args: any[]) => boolean) {
    const real = jobs[method].bind(jobs);
    jobs[method] = async (...args: unknown[]) => {
      if (when && !when(...args)) return real(...args);
      jobs[method] = real;
      const answer = await real(...args);
      await meanwhile();
      return answer;
    };
  }
  const name = `lock:~locked:once:${world.key}`;
  const stored = async (field: string) => Number(await server.client.hget(name, field));
  const postdate = (span: number) => server.client.hincrby(name, 'at', span);
  return { a, b, jobs, skipped, afterAnswer, stored, postdate, runLock: `run-once:${world.key}` };
}

scenario('a call that finds the turn taken once it has the lock does not run', ['single'], async (world) => {
  const { a, b, afterAnswer } = await start(world);
  const work = jest.fn();
  afterAnswer('turn', () => b.runOnce(world.key, work, daily));
  expect(await a.runOnce(world.key, work, daily)).toEqual({ ran: false });
  expect(work).toHaveBeenCalledTimes(1);
});

scenario("a call whose wait ends behind its own turn's runner is no overrun", ['single'], async (world) => {
  const { a, b, afterAnswer, skipped, postdate } = await start(world);
  const begin = (entered: () => void) =>
    b.runOnce(world.key, () => (entered(), new Promise(() => {})), daily);
  afterAnswer('turn', async () => {
    await new Promise<void>((resolve) => void outcome(begin(resolve)));
    // However slowly A's requests travel, its period of 1 ms has then not passed since B's turn.
    await postdate(3_600_000);
  });
  expect(await a.runOnce(world.key, () => {}, { per: 1 })).toEqual({ ran: false });
  expect(skipped).toEqual([]);
});

scenario(
  'a call that loses its lock as it takes the turn leaves the turn to another',
  ['single'],
  async (world) => {
    const { a, b, jobs, afterAnswer, runLock } = await start(world);
    const [work, confirm] = [jest.fn(), jest.spyOn(jobs, 'confirm')];
    const granted = [];
    const run = a.manager.run.bind(a.manager);
    a.manager.run = (request, inside) => run(request, (lock) => (granted.push(lock), inside(lock)));
    const lose = async () => {
      const [{ signal }] = await until(() => granted.length > 0 && granted, 'the lock');
      await b.forceRelease(runLock);
      await until(() => signal.aborted, 'the signal');
    };
    afterAnswer('turn', lose, (_, takes) => takes);
    expect(await outcome(a.runOnce(world.key, work, daily))).toBe('LOCK_UNAVAILABLE');
    expect([work.mock.calls, confirm.mock.calls]).toEqual([[], []]);
    expect((await b.runOnce(world.key, work, daily)).ran).toBe(true);
  },
);

scenario(
  'a call that stalls past its lease just before its work does not start',
  ['single'],
  async (world) => {
    const server = await world.start();
    const stalling = await world.instance(server, { ttl: 1000 });
    const result = await stalling.run(async ({ locks }, key) => {
      const { jobs } = locks.manager.recipes('runOnce');
      const confirm = jobs.confirm.bind(jobs);
      jobs.confirm = (...args) => (
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1000),
        confirm(...args)
      );
      return locks.runOnce(key, () => {}, { per: '1d' }).catch(({ code }) => code);
    }, world.key);
    expect(result).toBe('LOCK_UNAVAILABLE');
  },
);

scenario(
  "a refusal that the work itself meets is the work's error, and no skip",
  ['single'],
  async (world) => {
    const { a, b, skipped } = await start(world);
    await hold(b, 'other' + world.key);
    const busy = () => a.withLock('other' + world.key, () => {}, { wait: 0 });
    expect(await outcome(a.runOnce(world.key, busy, { per: 1 }))).toBe('LOCK_BUSY');
    const unavailable = () => Promise.reject(new LockUnavailableError('inner'));
    await until(
      async () => (await outcome(a.runOnce(world.key, unavailable, { per: 1 }))) === 'LOCK_UNAVAILABLE',
    );
    expect(skipped).toEqual([]);
  },
);

scenario('a job that asks for its own next turn does not run inside itself', ['single'], async (world) => {
  const { a, skipped } = await start(world);
  const inner = jest.fn();
  const again = () =>
    until(async () => (await a.runOnce(world.key, inner, { per: 1 })).ran || skipped.length > 0);
  await a.runOnce(world.key, again, { per: 1 });
  expect([inner.mock.calls, skipped]).toEqual([[], ['overrun']]);
});

scenario('a run that had to wait does not put the next one off', ['single'], async (world) => {
  const { a, b, stored, runLock } = await start(world);
  const holder = await hold(b, runLock);
  const call = a.runOnce(world.key, () => {}, daily);
  const askedAt = now();
  await until(() => now() - askedAt > 300);
  await holder.finish();
  await call;
  expect((await stored('started')) - (await stored('at'))).toBeGreaterThan(200);
  expect(((await stored('until')) - (await stored('started'))) / 86_400_000).toBeCloseTo(2);
});

scenario('a run that ends while it is being inspected is not shown as unknown', ['single'], async (world) => {
  const { a, b, afterAnswer } = await start(world);
  let finish: () => void;
  const run = b.runOnce(world.key, () => new Promise<void>((resolve) => (finish = resolve)), daily);
  await until(async () => (await a.inspectJob(world.key))?.outcome === 'running');
  afterAnswer('inspect', () => (finish(), run));
  expect((await a.inspectJob(world.key)).outcome).toBe('succeeded');
});

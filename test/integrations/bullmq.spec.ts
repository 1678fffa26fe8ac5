import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { BullModule, getQueueToken, Processor, WorkerHost } from '@nestjs/bullmq';
import { applyDecorators } from '@nestjs/common';
import { Job, Queue } from 'bullmq';
import { Idempotent, Locked, LockUnavailableError, RateLimited } from 'nestjs-locked';
import { afterTest, eventually, failureOf, gate, logged, startContext, useRedis } from '../nest/harness';
import { host } from '../support/network/ports';
import { startProxy } from '../support/network/proxy';
import { startRedis } from '../support/servers';

const redis = useRedis();

interface Setting {
  decorator?: any;
  server?: { url: string; port: number };
  instances?: number;
  /** Whether `@Processor` is only on a subclass of the class that has `process`. */
  inherited?: boolean;
  limiter?: { max: number; duration: number };
}

async function start(work: (job: Job) => unknown, setting: Setting = {}) {
  const { decorator = Locked('customer:{0.data.customer}'), server = redis.server, instances = 1 } = setting;
  const seen = { inside: new Set<string>(), overlaps: 0, runs: [] as string[] };
  abstract class Billing extends WorkerHost {
    @decorator
    async process(job: Job) {
      const { customer } = job.data;
      seen.overlaps += Number(seen.inside.has(customer));
      seen.inside.add(customer);
      seen.runs.push(job.id);
      try {
        await work(job);
      } finally {
        seen.inside.delete(customer);
      }
    }

    @Locked('ledger')
    async book() {
      return 'booked';
    }
  }
  // A job that Redis hands out just as it dies stays active until BullMQ's own lock on it ends.
  const processor = Processor('invoices', {
    concurrency: 3,
    stalledInterval: 1000,
    lockDuration: 8000,
    limiter: setting.limiter,
  });
  class Invoices extends Billing {}
  processor(setting.inherited ? Invoices : Billing);
  const apps = [];
  for (let index = 0; index < instances; index++) {
    const imports = [
      BullModule.forRoot({ connection: { host, port: server.port, retryStrategy: () => 100 } }),
      BullModule.registerQueue({ name: 'invoices' }),
    ];
    const started = await startContext({
      lock: { redis: server.url, prefix: 'test:' },
      imports,
      providers: [Invoices],
    });
    // BullMQ prints a dropped connection unless someone listens.
    for (const emitter of [started.app.get(Invoices).worker, started.app.get(getQueueToken('invoices'))])
      emitter.on('error', () => {});
    apps.push(started);
  }
  const queue: Queue = apps.at(-1).app.get(getQueueToken('invoices'));
  return {
    apps,
    seen,
    queue,
    processor: apps[0].app.get(Invoices),
    add: (...customers: string[]) =>
      queue.addBulk(customers.map((customer) => ({ name: 'bill', data: { customer } }))),
    ends: (completed: number, failed = 0) =>
      eventually(
        async () => expect(await queue.getJobCounts('completed', 'failed')).toEqual({ completed, failed }),
        30_000,
      ),
  };
}

function countRefusals() {
  const listener = jest.fn();
  subscribe('nestjs-locked:busy', listener);
  afterTest(() => unsubscribe('nestjs-locked:busy', listener));
  return () => listener.mock.calls.length;
}

describe('@Locked on a BullMQ processor', () => {
  it("completes seven jobs of one customer in one attempt each, and another's while the first still runs", async () => {
    const first = gate();
    const { add, ends, seen, queue } = await start(({ data }) => data.customer === 'ann' && first);
    await add(...Array(7).fill('ann'), 'bob');
    await ends(1);
    expect(seen.runs).toEqual(['1', '8']);
    first.open();
    await ends(8);
    expect((await queue.getCompleted()).map(({ attemptsMade }) => attemptsMade)).toEqual(Array(8).fill(1));
    expect(seen.overlaps).toBe(0);
  });

  it('fails no job and overlaps none on two instances, through a Redis restart and a shutdown', async () => {
    const server = await startRedis({ config: { appendonly: 'yes', appendfsync: 'always' } });
    afterTest(() => server.stop());
    const [first, second] = [gate(), gate()];
    const gates = [first, second];
    const { apps, add, ends, seen } = await start(() => gates.shift(), { server, instances: 2 });
    await add(...Array(5).fill('ann'));
    await eventually(() => expect(seen.runs).toHaveLength(1));

    await server.restart();
    await apps[1].locks.withLock('granting', () => {}, { wait: '30s' });
    first.open();
    await eventually(() => expect(seen.runs).toHaveLength(2));
    const closed = apps[0].close();
    await add('ann');
    second.open();
    await closed;

    await ends(6);
    expect([seen.overlaps, seen.runs.length]).toEqual([0, 6]);
  });

  it("fails a job for its own work's refusal, and for a busy lock if told to throw", async () => {
    const decorator = Locked('customer:{0.data.customer}', { onBusy: 'throw' });
    const work = () => Promise.reject(new LockUnavailableError('inner'));
    const { apps, add, ends, seen } = await start(work, { decorator });
    await apps[0].locks.acquire('customer:ann', { renew: false });
    await add('ann', 'bob');
    await ends(0, 2);
    expect(seen.runs).toEqual(['2']);
  });

  it('leaves a job that it cannot move to the check for stalled jobs, and says so', async () => {
    const { apps, add, ends, queue } = await start(() => {});
    const move = jest.spyOn(Job.prototype, 'moveToDelayed').mockRejectedValueOnce(new Error('no connection'));
    afterTest(() => move.mockRestore());
    const lock = await apps[0].locks.acquire('customer:ann');
    await add('ann');
    await eventually(() => expect(logged(/could not put job 1 back.*no connection/)).toHaveLength(1));
    await lock.release();
    await ends(1);
    expect((await queue.getJob('1')).attemptsMade).toBe(1);
  });

  it('puts a job off for longer each time, up to 2 s, and refuses a call that no worker made', async () => {
    const { apps, processor } = await start(() => {});
    await apps[0].locks.acquire('customer:ann', { renew: false, ttl: '1m' });
    const data = { customer: 'ann' };
    for (const [attemptsStarted, most] of [
      [1, 250],
      [4, 1000],
      [1000, 2000],
    ]) {
      const before = Date.now();
      const moveToDelayed = jest.fn().mockResolvedValue(undefined);
      await failureOf(processor.process({ data, token: 'token', attemptsStarted, moveToDelayed }));
      const [[time]] = moveToDelayed.mock.calls;
      expect(time).toBeGreaterThanOrEqual(before + most / 2);
      expect(time).toBeLessThanOrEqual(Date.now() + most);
    }
    expect(await failureOf(processor.process({ data }))).toMatchObject({ code: 'LOCK_BUSY' });
  });

  it("keeps a scheduler's backlog bounded while its job is slower than its period, and loses none", async () => {
    const slow = gate();
    const { queue, seen } = await start(() => slow);
    const refusals = countRefusals();
    await queue.upsertJobScheduler('often', { every: 20 }, { data: { customer: 'ann' } });
    await eventually(() => expect(refusals()).toBeGreaterThan(20));
    expect(await queue.getJobCountByTypes('active', 'waiting', 'delayed')).toBeLessThanOrEqual(4);
    const taken = (await queue.getActive()).map(({ id }) => id);
    await queue.removeJobScheduler('often');
    slow.open();
    await eventually(() => expect(seen.runs).toEqual(expect.arrayContaining(taken)));
    expect(seen.overlaps).toBe(0);
  });

  it('loses no newer job that comes with `keepLastIfActive` while the first waits for its lock', async () => {
    const versions = [];
    const { apps, queue, ends } = await start(({ data }) => versions.push(data.version));
    const deduplication = { id: 'ann', keepLastIfActive: true };
    const refusals = countRefusals();
    const lock = await apps[0].locks.acquire('customer:ann');
    await queue.add('bill', { customer: 'ann', version: 1 }, { deduplication });
    await eventually(() => expect(refusals()).toBeGreaterThan(1));
    await queue.add('bill', { customer: 'ann', version: 2 }, { deduplication });
    await lock.release();
    await ends(2);
    expect(versions).toEqual([1, 2]);
  });

  it("leaves most of a worker's `limiter` to the jobs whose keys are free", async () => {
    const { apps, add, ends } = await start(() => {}, { limiter: { max: 10, duration: 1000 } });
    const refusals = countRefusals();
    await apps[0].locks.acquire('customer:ann', { renew: false, ttl: '1m' });
    await add(...Array(10).fill('ann'));
    await eventually(() => expect(refusals()).toBeGreaterThanOrEqual(20));
    const before = refusals();
    for (let done = 1; done <= 20; done++) {
      await add(`customer ${done}`);
      await ends(done);
    }
    expect(refusals() - before).toBeLessThan(15);
  }, 60_000);

  it("lets a processor's other methods wait for their locks", async () => {
    const { apps, processor } = await start(() => {});
    const lock = await apps[0].locks.acquire('ledger');
    const call = processor.book();
    await apps[0].reaches('ledger', 1, 1);
    await lock.release();
    expect(await call).toBe('booked');
  });

  it('puts a job back while its lock is unavailable', async () => {
    const proxy = await startProxy(redis.server);
    afterTest(() => proxy.stop());
    const { add, ends, queue } = await start(() => {}, {
      server: { url: proxy.url, port: redis.server.port },
    });
    proxy.refuse();
    await add('ann');
    await eventually(async () => expect((await queue.getJob('1')).attemptsStarted).toBeGreaterThan(1));
    proxy.heal();
    await ends(1);
    expect((await queue.getJob('1')).attemptsMade).toBe(1);
  });
});

it('@RateLimited on a BullMQ processor puts a job off until it is allowed', async () => {
  const decorator = RateLimited('mail', { limit: 1, per: 1500 });
  const { add, ends, queue } = await start(() => {}, { decorator });
  await add('ann', 'bob');
  await ends(2);
  const starts = (await queue.getCompleted()).map(({ attemptsStarted }) => attemptsStarted);
  expect(Math.max(...starts)).toBeLessThanOrEqual(2);
});

it('a job that goes back to the queue for its lock uses up none of the rate limit above it', async () => {
  const decorator = applyDecorators(
    Locked('customer:{0.data.customer}'),
    RateLimited('mail', { limit: 2, per: '1h' }),
  );
  const { apps, add, ends, queue } = await start(() => {}, { decorator });
  const lock = await apps[0].locks.acquire('customer:ann');
  await add('ann');
  await eventually(async () => expect((await queue.getJob('1')).attemptsStarted).toBeGreaterThan(2));
  await lock.release();
  await ends(1);
});

it.each([
  ['@Idempotent on a BullMQ processor', { decorator: Idempotent('bill:{0.data.customer}') }, 1],
  ["@Locked on a processor's base class", { inherited: true }, 2],
])('%s puts a second job back without a wait', async (_, setting, runs) => {
  const first = gate();
  const { add, ends, seen, queue } = await start(() => first, setting);
  await add('ann', 'ann');
  await eventually(async () => expect(await queue.getDelayedCount()).toBe(1));
  first.open();
  await ends(2);
  expect(seen.runs).toHaveLength(runs);
});

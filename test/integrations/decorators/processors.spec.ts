import { BullModule, getQueueToken, Processor, WorkerHost } from '@nestjs/bullmq';
import { bind } from 'bind-decorator';
import { Job, Queue } from 'bullmq';
import { Locked } from 'nestjs-locked';
import { Memoize } from 'typescript-memoize';
import { complaints, eventually, startContext, useRedis } from '../../nest/harness';
import { host } from '../../support/network/ports';
import { placements, retry, stack, wrappers } from './packages';

const redis = useRedis();
const locked = () => Locked('customer:{0.data.customer}');

async function start(decorators: unknown[]) {
  const billed: string[] = [];
  @Processor('invoices', { concurrency: 3 })
  class Invoices extends WorkerHost {
    @stack(...decorators)
    async process(job: Job) {
      billed.push(job.data.customer);
      return `billed ${job.data.customer}`;
    }
  }
  const imports = [
    BullModule.forRoot({ connection: { host, port: redis.server.port } }),
    BullModule.registerQueue({ name: 'invoices' }),
  ];
  const { app, locks } = await startContext({ lock: redis.options, imports, providers: [Invoices] });
  const errors: Error[] = [];
  app.get(Invoices).worker.on('error', (error) => errors.push(error));
  const queue: Queue = app.get(getQueueToken('invoices'));
  return {
    locks,
    billed,
    errors,
    add: (customer: string) => queue.add('bill', { customer }, { jobId: customer }),
    job: (customer: string) => queue.getJob(customer),
    completes: (customer: string) =>
      eventually(async () => expect(await queue.getJobState(customer)).toBe('completed')),
  };
}

it.each([
  ...placements({ ...wrappers, '@Memoize': () => Memoize() }),
  { name: '@bind above ours', around: (ours) => [bind, ours] },
])('with $name, a job whose lock is busy goes back to the queue, and runs once', async ({ around }) => {
  const { locks, add, job, completes, billed, errors } = await start(around(locked()));
  const held = await locks.acquire('customer:ann');
  await add('ann');
  await add('bob');
  await completes('bob');
  await eventually(async () => expect((await job('ann')).attemptsStarted).toBeGreaterThan(1));
  expect(billed).toEqual(['bob']);

  await held.release();
  await completes('ann');
  expect(await job('ann')).toMatchObject({ attemptsMade: 1, returnvalue: 'billed ann' });
  expect([billed, errors, complaints()]).toEqual([['bob', 'ann'], [], []]);
});

it('a job runs once when its lock comes free between two tries of @Retryable above ours', async () => {
  const doRetry = () => Boolean(held.release());
  const { locks, add, completes, billed, errors } = await start([retry({ backOff: 50, doRetry }), locked()]);
  const held = await locks.acquire('customer:ann');
  await add('ann');
  await completes('ann');
  expect([billed, errors, complaints()]).toEqual([['ann'], [], []]);
});

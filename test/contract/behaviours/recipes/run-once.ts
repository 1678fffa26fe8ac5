import { concat, defer, firstValueFrom, lastValueFrom, NEVER, of } from 'rxjs';
import { gate, holderIds, now, range, sleep, until } from '../../helpers';
import { logOf, onAllButQuorum } from '../../stores';

describe('runOnce', () => {
  onAllButQuorum('one of many callers runs, under a lock, however short the job', async ({ a, b, key }) => {
    const work = jest.fn(async ({ id }) => (await holderIds(b, `run-once:${key}`)).includes(id));
    const results = await Promise.all(
      range(10).map((n) => (n % 2 ? a : b).runOnce(key, work, { per: '1h' })),
    );
    expect(results.filter(({ ran }) => ran)).toEqual([{ ran: true, value: true }]);
    expect(await a.runOnce(key, work, { per: '1h' })).toEqual({ ran: false });
    expect(work).toHaveBeenCalledTimes(1);
  });

  onAllButQuorum('eager callers get one run a period', async ({ a, b, key }) => {
    const start = now();
    let runs = 0;
    for (let call = 0; runs < 4; call++) {
      await (call % 2 ? a : b).runOnce(key, () => runs++, { per: 100 });
      await sleep(2);
    }
    // A run may be a tenth of a period early, but that does not add up.
    expect(now() - start).toBeGreaterThanOrEqual(300 - 10 - 1);
  });

  onAllButQuorum('a job that fails gives its error, and has had its turn', async ({ a, b, key }) => {
    await expect(a.runOnce(key, () => Promise.reject(new Error('mine')), { per: '1h' })).rejects.toThrow(
      'mine',
    );
    expect(await b.runOnce(key, () => {}, { per: '1h' })).toEqual({ ran: false });
  });

  onAllButQuorum(
    'a run never overlaps the one before, and a skipped one is logged',
    async ({ a, key, instance }) => {
      const other = await instance();
      const entered = gate();
      const finish = gate();
      const slow = a.runOnce(key, () => (entered.open(), finish.opened), { per: 50 });
      await entered.opened;
      const work = jest.fn();
      await until(async () => (await other.runOnce(key, work, { per: 50 })).ran || logOf(key).length > 0);
      expect(work).not.toHaveBeenCalled();
      expect(logOf(key)).toEqual([expect.stringContaining('skipped')]);
      finish.open();
      await slow;
      await until(async () => (await other.runOnce(key, work, { per: 50 })).ran);
    },
  );

  onAllButQuorum('a shortened period applies from the last run', async ({ a, b, key }) => {
    await a.runOnce(key, () => {}, { per: '1d' });
    expect(await b.runOnce(key, () => {}, { per: '1h' })).toEqual({ ran: false });
    const hourlyAskedAt = now();
    await until(() => now() - hourlyAskedAt > 50);
    expect((await b.runOnce(key, () => {}, { per: 50 })).ran).toBe(true);
  });

  onAllButQuorum('the others do not wait for the run that has their turn', async ({ a, b, key }) => {
    const finish = gate();
    const calls = [a, b, a].map((locks) => locks.runOnce(key, () => finish.opened, { per: '1h' }));
    let answered = 0;
    for (const call of calls) void call.then(() => answered++);
    await until(() => answered === 2, 'the others to give up', 4000);
    finish.open();
    expect((await Promise.all(calls)).filter(({ ran }) => ran)).toHaveLength(1);
    expect(logOf(key)).toEqual([]);
  });

  onAllButQuorum(
    "a job's last start, outcome and runner can be seen from any instance",
    async ({ a, b, key }) => {
      expect(await b.inspectJob(key)).toBeUndefined();
      const running = () => until(async () => (await b.inspectJob(`${key}*`))?.outcome === 'running');
      await a.runOnce(`${key}*`, running, { per: '1h' });
      await a
        .runOnce(`${key}fragile`, () => Promise.reject(new Error('mine')), { per: '1h' })
        .catch(() => {});

      const job = await b.inspectJob(`${key}*`);
      expect(job).toMatchObject({ outcome: 'succeeded', owner: expect.stringContaining(`:${process.pid}`) });
      expect(job.startedAt).toBeCloseTo(Date.now(), -5);
      expect(job.endedAt).toBeGreaterThanOrEqual(job.startedAt);
      expect(job.nextAt - job.startedAt).toBeCloseTo(3_600_000, -5);
      async function outcomes(prefix: string) {
        const all = [];
        for await (const { outcome } of b.listJobs(prefix)) all.push(outcome);
        return all.sort();
      }
      expect([await outcomes(key), await outcomes(`${key}*`)]).toEqual([
        ['failed', 'succeeded'],
        ['succeeded'],
      ]);
    },
  );

  onAllButQuorum('a stream is recorded by how it ends', async ({ a, b, key }) => {
    const outcome = async (job: string) => (await b.inspectJob(key + job))?.outcome;
    const running = (job: string) => until(async () => (await outcome(job)) === 'running');
    const fail = (job: string) => running(job).then(() => Promise.reject(new Error('mine')));
    const run = async (job: string, work: () => any) =>
      ((await a.runOnce(key + job, work, { per: '1h' })) as any).value;
    async function* rows(last: () => Promise<unknown>) {
      yield 1;
      yield await last();
    }
    async function read(generator: AsyncGenerator) {
      while (!(await generator.next()).done);
    }

    await lastValueFrom(await run('ends', () => defer(() => running('ends'))));
    await expect(lastValueFrom(await run('fails', () => defer(() => fail('fails'))))).rejects.toThrow('mine');
    await read(await run('rows', () => rows(() => running('rows'))));
    await expect(read(await run('bad', () => rows(() => fail('bad'))))).rejects.toThrow('mine');
    expect(await Promise.all(['ends', 'fails', 'rows', 'bad'].map(outcome))).toEqual([
      'succeeded',
      'failed',
      'succeeded',
      'failed',
    ]);

    await firstValueFrom(await run('left', () => concat(of(1), NEVER)));
    await until(async () => (await outcome('left')) === 'succeeded');

    const unread = await run('late', () => defer(() => running('late')));
    await until(async () => (await outcome('late')) === 'unknown');
    await lastValueFrom(unread);
    expect(await outcome('late')).toBe('succeeded');
  });

  onAllButQuorum('a run that loses its lock is recorded as failed', async ({ a, b, key }) => {
    const work = async ({ signal }) => {
      await b.forceRelease(`run-once:${key}`);
      await until(() => signal.aborted);
    };
    await expect(a.runOnce(key, work, { per: '1h' })).rejects.toMatchObject({ code: 'LOCK_LOST' });
    expect((await b.inspectJob(key)).outcome).toBe('failed');
  });

  onAllButQuorum('a job may take the lock of its own name', async ({ a, key }) => {
    const job = () => a.withLock(key, () => 'entered', { wait: 0 });
    expect(await a.runOnce(key, job, { per: '1h' })).toEqual({ ran: true, value: 'entered' });
  });
});

import { Injectable, Module } from '@nestjs/common';
import { Cron, Interval, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { Locked, LockService, LockUnavailableError, RunOnce } from 'nestjs-locked';
import { defer, lastValueFrom, Observable, throwError } from 'rxjs';
import { startProxy } from '../../support/network/proxy';
import { afterTest, complaints, eventually, failureOf, gate, logged, startContext } from '../harness';
import { cronJobs, everySecond, fire, fireEverywhere, redis, skips, startFleet, Yearly } from './fleet';

describe('@RunOnce on three instances', () => {
  it('runs each @Cron tick once, in either decorator order, and each @Interval period once, quietly', async () => {
    const runs = { above: 0, below: 0, interval: [] };
    // A key function is called as the scheduler fires, so it sees which ticks there were.
    const ticks = { above: new Set(), below: new Set() };
    const noted = (job: string) => () => (ticks[job].add(Math.floor((Date.now() + 50) / 1000)), job);
    @Injectable()
    class Jobs {
      @RunOnce(noted('above'))
      @Cron(everySecond)
      async above() {
        runs.above++;
      }
      @Cron(everySecond)
      @RunOnce(noted('below'))
      async below() {
        runs.below++;
      }
      @Interval(1000)
      @RunOnce('interval')
      async interval() {
        runs.interval.push(performance.now());
      }
    }
    const fleet = await startFleet(Jobs);
    await eventually(() =>
      expect(Math.min(ticks.above.size, runs.interval.length)).toBeGreaterThanOrEqual(3),
    );
    for (const { app } of fleet)
      app
        .get(SchedulerRegistry)
        .getCronJobs()
        .forEach((job) => job.stop());
    const once = { above: ticks.above.size, below: ticks.below.size };
    await eventually(() => expect(runs).toMatchObject(once));
    const said = complaints();
    await Promise.all(fleet.map(({ close }) => close()));
    expect(runs).toMatchObject(once);
    const periods = Math.ceil((runs.interval.at(-1) - runs.interval[0]) / 1000);
    expect(runs.interval.length).toBeLessThanOrEqual(periods + 1);
    expect(said).toEqual([]);
  });

  it('starts no run while the one before it goes on, and resumes afterwards', async () => {
    const skipped = skips();
    const finish = gate();
    const count = { runs: 0, ticks: 0 };
    @Injectable()
    class Jobs {
      @Interval(200)
      @RunOnce('slow')
      async slow() {
        count.runs++;
        await finish;
      }
      @Interval(200)
      tick() {
        count.ticks += count.runs;
      }
    }
    await startFleet(Jobs);
    await eventually(() => expect(count.ticks).toBeGreaterThan(12));
    expect(count.runs).toBe(1);
    finish.open();
    await eventually(() => expect(count.runs).toBeGreaterThan(1));
    expect(complaints()).toEqual(logged(/skipped a run/));
    expect(skipped).toContainEqual(['Jobs.slow', 'overrun']);
  });

  it('logs a failed job once, and runs the next tick', async () => {
    let runs = 0;
    @Injectable()
    class Jobs {
      @Interval(200)
      @RunOnce('fragile')
      async fragile() {
        if (++runs === 1) throw new Error('The printer is on fire');
      }
    }
    await startFleet(Jobs);
    await eventually(() => expect(runs).toBeGreaterThan(1));
    expect(logged(/printer is on fire/)).toMatchObject([{ level: 'error' }]);
  });

  it('runs a tick once when Redis is back, and tells of one that the next overtakes', async () => {
    const proxy = await startProxy(redis.server);
    afterTest(() => proxy.stop());
    const skipped = skips();
    const work = jest.fn();
    @Injectable()
    class Jobs {
      @Cron('0 0 1 1 *', { name: 'yearly', disabled: true })
      @RunOnce('yearly')
      async yearly() {
        work();
      }
      @Interval(500)
      @RunOnce('often')
      async often() {}
    }
    const spec = {
      lock: { redis: proxy.url, prefix: 'test:' },
      imports: [ScheduleModule.forRoot()],
      providers: [Jobs],
    };
    const fleet = await Promise.all([startContext(spec), startContext(spec)]);
    proxy.refuse();
    for (const { app } of fleet)
      void fire(app.get(SchedulerRegistry).getCronJob('yearly'), Date.parse('2031-01-01T12:00Z'));
    const firedAt = performance.now();
    await eventually(() => expect(skipped).toContainEqual(['Jobs.often', 'unavailable']));
    // Longer than any one call waits.
    await eventually(() => expect(performance.now() - firedAt).toBeGreaterThan(7000));
    expect(logged(/Job "often" \(Jobs\.often\) skipped a run/)).not.toEqual([]);
    expect(work).not.toHaveBeenCalled();

    proxy.heal();
    await eventually(async () =>
      expect((await fleet[0].locks.inspectJob('yearly')).outcome).toBe('succeeded'),
    );
    await Promise.all(fleet.map(({ close }) => close()));
    expect(work).toHaveBeenCalledTimes(1);
  });

  it.each([
    ['0 9 * * *', { timeZone: 'Asia/Kolkata' }, '2031-03-03T03:30Z', '2031-03-04T03:30Z'],
    ['0 9 * * *', { utcOffset: -150 }, '2031-03-03T11:30Z', '2031-03-04T11:30Z'],
    ['0 9 * * *', { utcOffset: 2 }, '2031-03-03T08:58Z', '2031-03-04T08:58Z'],
    ['0 9 * * *', { timeZone: 'Europe/Berlin' }, '2031-03-29T08:00Z', '2031-03-30T07:00Z'],
    ['0,1 0 1 1 *', { timeZone: 'UTC' }, '2031-01-01T00:01Z', '2032-01-01T00:00Z'],
  ])('knows the ticks of %s with %j, from timers that are late', async (cron, zone, first, second) => {
    const skipped = skips();
    const work = jest.fn();
    @Injectable()
    class Jobs {
      @Cron(cron, { ...zone, name: 'report', disabled: true, waitForCompletion: true })
      @RunOnce('report')
      async report() {
        work();
      }
    }
    const [{ app }] = await startFleet(Jobs, 1);
    const runs = [];
    for (const [tick, late] of [
      [first, 0],
      [first, 40_000],
      [second, 40_000],
      [second, 0],
      [first, 0],
    ] as const) {
      await fire(app.get(SchedulerRegistry).getCronJob('report'), Date.parse(tick) + late);
      runs.push(work.mock.calls.length);
    }
    expect(runs).toEqual([1, 1, 2, 2, 2]);
    expect(skipped.filter(([label]) => label === 'Jobs.report')).toEqual([['Jobs.report', 'passed']]);
  });

  it('follows a job that is given another time, or a date', async () => {
    const ticks = [];
    @Injectable()
    class Jobs {
      @Cron('0 0 1 1 *', { name: 'report' })
      @RunOnce('report')
      async report() {
        ticks.push(Math.floor(Date.now() / 1000));
      }
    }
    const jobs = (await startFleet(Jobs)).map(({ app }) => app.get(SchedulerRegistry).getCronJob('report'));
    const CronTime: any = jobs[0].cronTime.constructor;
    for (const job of jobs) job.setTime(new CronTime(everySecond));
    await eventually(() => expect(ticks.length).toBeGreaterThan(1));
    const date = new Date(Date.now() + 2000);
    for (const job of jobs) job.setTime(new CronTime(date));
    await eventually(() => expect(ticks.length).toBeGreaterThan(2));
    await eventually(() => expect(jobs.filter(({ isActive }) => isActive)).toEqual([]));
    expect([ticks.length, new Set(ticks.slice(0, 2)).size, complaints()]).toEqual([3, 2, []]);
  });

  it('runs a scheduled method that is called by hand, never beside another run, and uses up no tick', async () => {
    const finish = gate();
    const runs = [];
    @Injectable()
    class Jobs {
      @Cron('0 0 1 1 *', { name: 'report', disabled: true, waitForCompletion: true })
      @RunOnce('report')
      async report(by = 'scheduler') {
        runs.push(by);
        await finish;
        return by;
      }
      @Interval(200)
      @RunOnce('often')
      async often(by = 'scheduler') {
        runs.push(`often ${by}`);
      }
    }
    const [{ app, reaches }, other] = await startFleet(Jobs, 2);
    const calls = [app.get(Jobs).report('ann'), other.app.get(Jobs).report('ann')];
    await reaches('run-once:report', 1, 1);
    finish.open();
    expect(await Promise.all(calls)).toEqual(['ann', 'ann']);
    await fire(app.get(SchedulerRegistry).getCronJob('report'), Date.now());
    expect(await app.get(Jobs).report('bob')).toBe('bob');
    expect(runs.filter((by) => !by.startsWith('often'))).toEqual(['ann', 'ann', 'scheduler', 'bob']);

    await eventually(() => expect(runs).toContain('often scheduler'));
    await eventually(async () => {
      for (const by of ['cyd', 'dan']) await app.get(Jobs).often(by);
      expect(runs.join()).toMatch(/often cyd,(often scheduler,)*often dan/);
    });
  });

  it('says that it leaves a tick to others when it shuts down, also in an outage', async () => {
    const proxy = await startProxy(redis.server);
    afterTest(() => proxy.stop());
    const [skipped, work] = [skips(), jest.fn()];
    @Injectable()
    class Jobs {
      @Yearly()
      @RunOnce('report')
      async report() {
        work();
      }
    }
    const lock = { redis: proxy.url, prefix: 'test:' };
    const instance = await startContext({ lock, imports: [ScheduleModule.forRoot()], providers: [Jobs] });
    proxy.refuse();
    const tick = fire(cronJobs(instance)[0], Date.now());
    await instance.close();
    await tick;
    expect([skipped, work.mock.calls]).toEqual([[['Jobs.report', 'shutdown']], []]);
    expect(logged(/LockUnavailableError/)).toEqual([]);
  });

  it('leaves a tick to others while it waits for its last work to end', async () => {
    const [skipped, finish, runs] = [skips(), gate(), []];
    @Injectable()
    class Jobs {
      @Yearly()
      @RunOnce('report')
      async report() {
        runs.push(this);
      }
    }
    const fleet = await startFleet(Jobs, 2);
    void fleet[0].locks.withLock('last', () => finish);
    await fleet[0].reaches('last', 1);
    void fleet[0].locks.close();
    await eventually(() => expect((fleet[0].locks as any).manager.stopping).toBe(true));
    await fireEverywhere(fleet);
    expect([skipped, runs.length]).toEqual([[['Jobs.report', 'shutdown']], 1]);
    expect(runs[0]).toBe(fleet[1].app.get(Jobs));
  });

  it('does not run a tick whose answer comes after the next tick is due', async () => {
    const [skipped, work] = [skips(), jest.fn()];
    @Injectable()
    class Jobs {
      @Cron(everySecond, { disabled: true, waitForCompletion: true })
      @RunOnce('report')
      async report() {
        work();
      }
    }
    const fleet = await startFleet(Jobs, 1);
    await redis.server.client.client('PAUSE', 20_000, 'WRITE');
    const fired = fire(cronJobs(fleet[0])[0], Date.parse('2031-01-01T12:00:00.900Z'));
    const nextTickAt = performance.now() + 100;
    await eventually(() => expect(performance.now()).toBeGreaterThan(nextTickAt));
    await redis.server.client.client('UNPAUSE');
    await fired;
    expect([skipped, work.mock.calls]).toEqual([[['Jobs.report', 'unavailable']], []]);
  });

  it('gives up on a turn whose runner died unheard, in time for the next tick', async () => {
    const [skipped, work] = [skips(), jest.fn()];
    @Injectable()
    class Jobs {
      @Cron('*/4 * * * * *', { disabled: true, waitForCompletion: true })
      @RunOnce('report')
      async report() {
        work();
      }
    }
    const [instance] = await startFleet(Jobs, 1);
    const tick = Date.parse('2031-01-01T12:00Z');
    const mark = { id: 'dead.1', unconfirmed: 'dead.1', tick, due: tick, keep: tick, at: tick, per: 4000 };
    await redis.server.client.hset('test:~locked:once:report', mark);
    const ask = jest.spyOn((instance.locks as any).manager, 'ask');

    await fire(cronJobs(instance)[0], tick);

    expect(skipped).toEqual([['Jobs.report', 'unavailable']]);
    // Every call gets a grace of 1.2 s besides its wait.
    expect(ask.mock.calls.map(([, , { wait }]: any) => wait + 1200 < 4000)).toEqual([true]);
    await fire(cronJobs(instance)[0], tick + 4000);
    expect(work).toHaveBeenCalledTimes(1);
  });

  it("keeps a scheduled job's last run for a week past its next tick, which a run by hand does not move", async () => {
    @Injectable()
    class Jobs {
      @Cron('0 0 * * *', { timeZone: 'UTC', disabled: true, waitForCompletion: true })
      @RunOnce('report')
      async report() {}
    }
    const [instance] = await startFleet(Jobs, 1);
    await fire(cronJobs(instance)[0], Date.parse('2031-03-03T00:00Z'));
    const { nextAt, startedAt } = await instance.locks.inspectJob('report');
    const until = await redis.server.client.hget('test:~locked:once:report', 'until');
    expect([nextAt, until].map((time) => Math.round((time - startedAt) / 86_400_000))).toEqual([1, 8]);
    await instance.app.get(Jobs).report();
    expect((await instance.locks.inspectJob('report')).nextAt).toBe(nextAt);
  });

  it('refuses a job that calls itself by hand', async () => {
    @Injectable()
    class Jobs {
      @Yearly()
      @RunOnce('report')
      async report(again = true) {
        if (again) await this.report(false);
      }
    }
    const [{ app }] = await startFleet(Jobs, 1);
    expect(await failureOf(app.get(Jobs).report())).toMatchObject({ code: 'LOCK_DEADLOCK' });
  });

  it('runs a tick once where ScheduleModule is imported twice', async () => {
    const work = jest.fn();
    @Injectable()
    class Jobs {
      @Cron('0 0 1 1 *', { name: 'report', disabled: true, waitForCompletion: true })
      @RunOnce('report')
      async report() {
        work();
      }
    }
    @Module({ imports: [ScheduleModule.forRoot()] })
    class Feature {}
    const imports = [ScheduleModule.forRoot(), Feature];
    const { app } = await startContext({ imports, providers: [Jobs] });
    for (const registry of app.get(SchedulerRegistry, { each: true }))
      await fire(registry.getCronJob('report'), Date.now());
    expect(work).toHaveBeenCalledTimes(1);
  });

  it("takes a call from another job's interval for a call by hand", async () => {
    const results = [];
    @Injectable()
    class Jobs {
      @Interval(3_600_000)
      @RunOnce('report')
      async report() {
        return 'ran';
      }
      @Interval(50)
      async poll() {
        results.push(await this.report());
      }
    }
    await startContext({ imports: [ScheduleModule.forRoot()], providers: [Jobs] });
    await eventually(() => expect(results.length).toBeGreaterThan(2));
    expect(results.slice(0, 3)).toEqual(['ran', 'ran', 'ran']);
  });

  it('still runs each period once behind a decorator that awaits', async () => {
    const [calls, runs] = [[], []];
    @Injectable()
    class Jobs {
      @Interval(300)
      @Locked(() => `call:${calls.push(performance.now())}`)
      @RunOnce('report')
      async report() {
        runs.push(performance.now());
      }
    }
    await startFleet(Jobs);
    await eventually(() => expect(calls.length).toBeGreaterThanOrEqual(9));
    expect(runs.length).toBeGreaterThan(0);
    expect(runs.length).toBeLessThanOrEqual(Math.ceil((runs.at(-1) - calls[0]) / 300) + 1);
  });

  it("runs a job's Observable under the lock, and passes on its error", async () => {
    const error = new LockUnavailableError('inner');
    let held: boolean;
    @Injectable()
    class Jobs {
      constructor(private readonly locks: LockService) {}
      @Interval(3_600_000)
      @RunOnce('report')
      report(): Observable<never> {
        return defer(() => ((held = this.locks.current() !== undefined), throwError(() => error)));
      }
    }
    const { app } = await startContext({ lock: redis.options, providers: [Jobs] });
    expect(await failureOf(lastValueFrom(app.get(Jobs).report()))).toBe(error);
    expect(held).toBe(true);
  });

  it('takes per where there is no schedule, and gives the others undefined', async () => {
    @Injectable()
    class Jobs {
      @RunOnce('digest:{0}', { per: '1h' })
      async digest(team: string) {
        return team;
      }
    }
    const fleet = await startFleet(Jobs);
    const results = await Promise.all(fleet.map(({ app }) => app.get(Jobs).digest('red')));
    expect(results.sort()).toEqual(['red', undefined, undefined]);
    expect(await fleet[0].app.get(Jobs).digest('blue')).toBe('blue');
  });

  it('stops the start-up when it has neither a schedule nor per', async () => {
    @Injectable()
    class Jobs {
      @RunOnce('report')
      async report() {}
    }
    expect((await failureOf(startFleet(Jobs, 1))).message).toMatch(/per.*Jobs\.report/);
  });
});

import { Injectable } from '@nestjs/common';
import { Cron, Interval, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { LockService, LockUnavailableError, RunOnce } from 'nestjs-locked';
import { defer, lastValueFrom, Observable, throwError } from 'rxjs';
import { startProxy } from '../support/proxy';
import {
  afterTest,
  complaints,
  eventually,
  failureOf,
  gate,
  logged,
  startContext,
  useRedis,
} from './harness';

const redis = useRedis();
const everySecond = '* * * * * *';

async function startFleet(provider: any, size = 3) {
  const spec = () => ({ lock: redis.options, imports: [ScheduleModule.forRoot()], providers: [provider] });
  return Promise.all(Array.from({ length: size }, () => startContext(spec())));
}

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

  it('logs one line for the ticks that it misses while Redis is away, and fails a call with no schedule', async () => {
    const proxy = await startProxy(redis.server);
    afterTest(() => proxy.stop());
    const work = jest.fn();
    @Injectable()
    class Jobs {
      @Interval(3_600_000)
      @RunOnce('report')
      async report() {
        work();
      }
      @RunOnce('digest', { per: '1h' })
      async digest() {
        work();
      }
    }
    const { app } = await startContext({ lock: { redis: proxy.url }, providers: [Jobs] });
    proxy.refuse();
    const unscheduled = failureOf(app.get(Jobs).digest());
    const ticks = await Promise.all([1, 2, 3].map(() => app.get(Jobs).report()));
    expect(ticks).toEqual([undefined, undefined, undefined]);
    expect(logged(/Jobs\.report did not run/)).toHaveLength(1);
    expect(await unscheduled).toBeInstanceOf(LockUnavailableError);
    expect(work).not.toHaveBeenCalled();
  });

  it.each([
    ['0 9 * * *', { timeZone: 'Asia/Kolkata' }, '2031-03-03T03:30Z', '2031-03-04T03:30Z'],
    ['0 9 * * *', { utcOffset: -150 }, '2031-03-03T11:30Z', '2031-03-04T11:30Z'],
    ['0 9 * * *', { utcOffset: 2 }, '2031-03-03T07:00Z', '2031-03-04T07:00Z'],
    ['0 9 * * *', { timeZone: 'Europe/Berlin' }, '2031-03-29T08:00Z', '2031-03-30T07:00Z'],
    ['0,1 0 1 1 *', { timeZone: 'UTC' }, '2031-01-01T00:01Z', '2032-01-01T00:00Z'],
  ])(
    'knows the ticks of %s with %j, from timers that are early or late',
    async (cron, zone, first, second) => {
      @Injectable()
      class Jobs {
        @Cron(cron, zone)
        @RunOnce('report')
        async report() {
          return true;
        }
      }
      // With no ScheduleModule, the test is the scheduler.
      const jobs = (await startContext({ lock: redis.options, providers: [Jobs] })).app.get(Jobs);
      function fire(tick: string, offset: number) {
        const clock = jest.spyOn(Date, 'now').mockReturnValue(Date.parse(tick) + offset);
        return jobs.report().finally(() => clock.mockRestore());
      }
      const runs = [];
      for (const [tick, offset] of [
        [first, -5],
        [first, 40_000],
        [second, -1000],
        [second, 40_000],
        [second, 0],
        [first, 0],
      ] as const) {
        runs.push(await fire(tick, offset));
      }
      expect(runs).toEqual([true, undefined, undefined, true, undefined, undefined]);
    },
  );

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

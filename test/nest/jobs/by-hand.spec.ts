import { Injectable } from '@nestjs/common';
import { Cron, Interval, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { Locked, RunOnce } from 'nestjs-locked';
import { defer, lastValueFrom } from 'rxjs';
import { around } from '../around';
import { afterTest, eventually, failureOf, gate, logged, startContext } from '../harness';
import { cronJobs, everySecond, fire, fireEverywhere, startFleet, Yearly } from './fleet';

describe('a tick and a call by hand', () => {
  it.each([
    ['@Cron', Cron(everySecond)],
    ['@Interval', Interval(300)],
  ])('are told apart under %s when a decorator lets the later overtake', async (_, Schedule) => {
    const [ticksMayPass, runs] = [gate(), []];
    let ticks = 0;
    @Injectable()
    class Jobs {
      @Schedule
      @around(async (proceed, [by]) => (await (by || (ticks++, ticksMayPass)), proceed(by)))
      @RunOnce('report', { per: '1h' })
      async report(by = 'scheduler') {
        runs.push(by);
      }
    }
    const fleet = await startFleet(Jobs, 2);
    await eventually(() => expect(ticks).toBeGreaterThan(3));
    for (const { app } of [...fleet, ...fleet]) await app.get(Jobs).report('ann');
    expect(runs).toEqual(Array(4).fill('ann'));

    ticksMayPass.open();
    const before = ticks;
    await eventually(() => expect([runs.length > 4, ticks > before + 1]).toEqual([true, true]));
    await Promise.all(fleet.map(({ close }) => close()));
    expect(runs.slice(4)).toEqual(['scheduler']);
  });

  it('fail aloud below a decorator that puts the call off, rather than run on every instance', async () => {
    const [work, calls] = [jest.fn(), []];
    @Injectable()
    class Jobs {
      @Yearly()
      @around((proceed) => void setImmediate(() => calls.push(failureOf(proceed()))))
      @RunOnce('report')
      async report() {
        work();
      }
    }
    await fireEverywhere(await startFleet(Jobs, 2));
    await eventually(() => expect(calls).toHaveLength(2));
    for (const { message } of await Promise.all(calls))
      expect(message).toMatch(/Move that decorator below @RunOnce/);
    expect(work).not.toHaveBeenCalled();
  });

  it('a call by hand gives its stream, also where it waits above @RunOnce', async () => {
    @Injectable()
    class Jobs {
      @Yearly()
      @Locked('stream')
      @RunOnce('stream')
      count() {
        return defer(async () => 1);
      }
    }
    const [{ app }] = await startFleet(Jobs, 1);
    expect(await lastValueFrom(app.get(Jobs).count())).toBe(1);
  });

  it.each([
    ['its own key', 'report:{0}', true],
    ['one key, after a call by hand was turned away', 'report', false],
  ])('are told apart where a decorator calls the method for each tenant with %s', async (_, key, waits) => {
    const [mayPass, runs] = [gate(), []];
    @Injectable()
    class Jobs {
      @Yearly()
      @around(async (proceed, [by]) => {
        if (by) return mayPass;
        for (const tenant of ['red', 'blue']) await proceed(tenant);
      })
      @RunOnce(key)
      async report(tenant?: string) {
        runs.push(tenant);
      }
    }
    const fleet = await startFleet(Jobs, 2);
    const call = fleet[1].app.get(Jobs).report('ann');
    if (!waits) await Promise.all([mayPass.open(), call]);
    await fireEverywhere(fleet);
    expect(runs).toEqual(['red', 'blue']);
  });

  it("are told apart just before an interval's first tick", async () => {
    @Injectable()
    class Jobs {
      @Interval(3_600_000)
      @RunOnce('report')
      async report() {
        return 'ran';
      }
    }
    const { app } = await startContext({ imports: [ScheduleModule.forRoot()], providers: [Jobs] });
    const real = performance.now.bind(performance);
    const clock = jest.spyOn(performance, 'now').mockImplementation(() => real() + 3_599_000);
    afterTest(() => clock.mockRestore());
    expect([await app.get(Jobs).report(), await app.get(Jobs).report()]).toEqual(['ran', 'ran']);
  });

  it('are told apart where a decorator calls the method for each tenant, and again after a failure', async () => {
    const runs = [];
    @Injectable()
    class Jobs {
      @Yearly()
      @around(async (proceed) => {
        for (const tenant of ['red', 'blue']) await proceed(tenant).catch(() => proceed(tenant));
      })
      @RunOnce('report:{0}')
      async report(tenant?: string) {
        if (runs.push(tenant) === 1) throw new Error('The printer is on fire');
      }
    }
    await fireEverywhere(await startFleet(Jobs, 2));
    expect(runs).toEqual(['red', 'red', 'blue']);
  });

  it("are told apart in a job's own work, and in a decorator that calls another job", async () => {
    const runs = [];
    @Injectable()
    class Jobs {
      @Yearly()
      @RunOnce((team = 'all') => `report:${team}`)
      async report(team?: string) {
        if (team) runs.push(team);
        else await this.report('red').then(() => this.report('red'));
      }
      @Yearly()
      @around(async (proceed) => (await fleet[0].app.get(Jobs).report('blue'), proceed()))
      @RunOnce('digest')
      async digest() {}
    }
    const fleet = await startFleet(Jobs, 2);
    await fireEverywhere(fleet);
    expect(runs).toEqual(['red', 'red', 'blue', 'blue']);
    expect((await fleet[0].locks.inspectJob('report:red')).nextAt).toBeUndefined();
  });

  it('are told apart by fireOnTick(), also after the job has let a tick go by', async () => {
    const finish = gate();
    const work = jest.fn(() => finish);
    @Injectable()
    class Jobs {
      @Yearly()
      @RunOnce('report')
      async report() {
        await work();
      }
    }
    const [job] = (await startFleet(Jobs, 1)).flatMap(cronJobs);
    const running = fire(job, Date.now());
    await eventually(() => expect(work).toHaveBeenCalled());
    await fire(job, Date.now());
    finish.open();
    await running;
    await job.fireOnTick();
    expect(work).toHaveBeenCalledTimes(2);
  });

  it.each([
    ['by fireOnTick() during a run', true, 2],
    ['where a job that is behind fires twice on one date', false, 1],
  ])('are told apart %s', async (_, waits, runs) => {
    const [finish, calls] = [gate(), []];
    const work = jest.fn(() => finish);
    @Injectable()
    class Jobs {
      @Cron('0 0 1 1 *', { disabled: true })
      @around((proceed) => calls[calls.push(proceed()) - 1])
      @RunOnce('report')
      async report() {
        await work();
      }
    }
    const [job] = (await startFleet(Jobs, 1)).flatMap(cronJobs);
    void fire(job, Date.now());
    if (waits) await eventually(() => expect(work).toHaveBeenCalled());
    void job.fireOnTick();
    finish.open();
    await Promise.all(calls);
    expect([calls.length, work.mock.calls.length]).toEqual([2, runs]);
  });

  it('are told apart where a job fires as it is made, before it is registered', async () => {
    const work = jest.fn();
    const atOnce = { runOnInit: true, disabled: true };
    @Injectable()
    class Jobs {
      @Cron('0 0 1 1 *', atOnce)
      @RunOnce('report')
      async report() {
        work();
      }
    }
    const fleet = await startFleet(Jobs, 2);
    await eventually(() => expect(work).toHaveBeenCalled());
    await Promise.all(fleet.map(({ close }) => close()));
    expect(work).toHaveBeenCalledTimes(1);
  });

  it('are not confused by a job that has been moved to another name: it fails aloud', async () => {
    const work = jest.fn();
    @Injectable()
    class Jobs {
      @Yearly('report')
      @RunOnce('report')
      async report() {
        work();
      }
    }
    const [instance] = await startFleet(Jobs, 1);
    const [job] = cronJobs(instance);
    instance.app.get(SchedulerRegistry).deleteCronJob('report');
    await fire(job, Date.now());
    expect([work.mock.calls.length, logged(/Jobs\.report is no longer in/).length]).toEqual([0, 1]);
  });
});

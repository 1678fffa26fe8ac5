import { Injectable } from '@nestjs/common';
import { Cron, ScheduleModule } from '@nestjs/schedule';
import { RunOnce } from 'nestjs-locked';
import { Memoize } from 'typescript-memoize';
import { complaints, startContext, useRedis } from '../../nest/harness';
import { ON_DEMAND, soon, tick } from '../../support/ticks';
import { Placement, placements, retry, stack, wrappers } from './packages';

const redis = useRedis();

/** Three instances, each with one job for each placement. */
async function startFleet(all: Placement[], work: (name: string) => unknown) {
  const jobOf = ({ name, around }: Placement) => {
    @Injectable()
    class Reports {
      @Cron('0 0 1 1 *', ON_DEMAND)
      @stack(...around(RunOnce(name)))
      async send() {
        await work(name);
      }
    }
    return Reports;
  };
  async function instance() {
    const providers = all.map(jobOf);
    const imports = [ScheduleModule.forRoot()];
    const { app } = await startContext({ lock: redis.options, imports, providers });
    return { app, jobs: providers.map((job) => app.get(job)) };
  }
  const fleet = [await instance(), await instance(), await instance()];
  const tickAll = (time = soon()) => Promise.all(fleet.map(({ app }) => tick(app, time)));
  return { fleet, tickAll };
}

const times = (count: number, all: Placement[]) => all.flatMap(({ name }) => Array(count).fill(name)).sort();

it('each tick runs once among three instances, and a call by hand always runs', async () => {
  const all = placements(wrappers);
  const runs: string[] = [];
  const { fleet, tickAll } = await startFleet(all, (name) => runs.push(name));
  await tickAll();
  expect(runs.sort()).toEqual(times(1, all));
  for (const job of fleet[1].jobs) await job.send();
  expect(runs.sort()).toEqual(times(2, all));
  await tickAll();
  expect([runs.sort(), complaints()]).toEqual([times(3, all), []]);
});

it('a tick runs once among three instances with @Memoize on either side', async () => {
  const all = placements({ '@Memoize': () => Memoize() });
  const runs: string[] = [];
  const { tickAll } = await startFleet(all, (name) => runs.push(name));
  await tickAll();
  expect([runs.sort(), complaints()]).toEqual([times(1, all), []]);
});

it('@Retryable on either side tries a failed tick again, on one instance', async () => {
  const all = placements({ '@Retryable': retry });
  const runs: string[] = [];
  const { tickAll } = await startFleet(all, (name) => {
    const isFirst = !runs.includes(name);
    runs.push(name);
    if (isFirst) throw new Error('The first try fails');
  });
  await tickAll();
  expect(runs.sort()).toEqual(times(2, all));
});

import { Cron, Interval, ScheduleModule } from '@nestjs/schedule';
import { RunOnce } from 'nestjs-locked';
import { around } from '../around';
import { eventually, logged, startContext } from '../harness';
import { cronJobs, everySecond, fireEverywhere, redis, Yearly } from './fleet';

describe('a scheduled method of a base class', () => {
  const start = (providers: any[]) =>
    startContext({ lock: redis.options, imports: [ScheduleModule.forRoot()], providers });

  it.each([
    ['@Cron', Cron(everySecond)],
    ['@Interval', Interval(100)],
  ])('is scheduled by %s for each provider that inherits it', async (_, Schedule) => {
    const ran = new Set<string>();
    let keys = 0;
    class Sync {
      @Schedule
      @RunOnce(() => `sync:${++keys}`)
      async sync() {
        ran.add(this.constructor.name);
      }
    }
    class Orders extends Sync {}
    class Users extends Sync {}
    await start([Orders, { provide: Users, useFactory: () => new Users() }]);
    await eventually(() => expect([...ran].sort()).toEqual(['Orders', 'Users']), 5000);
  });

  it('stays scheduled where tracing wraps it for a subclass, before or after start-up', async () => {
    const runs = [];
    class Sync {
      @Yearly()
      @RunOnce(() => `sync:${runs.length}`)
      async sync() {
        runs.push(this.constructor.name);
      }
    }
    class Before extends Sync {}
    class After extends Sync {}
    function trace({ prototype }: typeof Sync) {
      const descriptor = { value: prototype.sync };
      around((proceed) => proceed())(prototype, 'sync', descriptor);
      Object.defineProperty(prototype, 'sync', descriptor);
    }
    await start([]);
    trace(Before);
    const instance = await start([Before, After]);
    trace(After);
    await fireEverywhere([instance]);
    expect(runs.sort()).toEqual(['After', 'Before']);
  });

  it("fails aloud, rather than running everywhere, under a factory's override that has only a schedule", async () => {
    const work = jest.fn();
    class Sync {
      @Yearly()
      @RunOnce('sync')
      async sync() {
        work();
      }
    }
    class Made extends Sync {
      @Yearly()
      override async sync() {
        await super.sync();
      }
    }
    await fireEverywhere([await start([{ provide: 'made', useFactory: () => new Made() }])]);
    expect([work.mock.calls.length, logged(/Put @RunOnce on the override/).length]).toEqual([0, 1]);
  });

  it('gives way to an override, whose own ticks run once through super', async () => {
    const runs = [];
    class Sync {
      @Yearly('sync')
      @RunOnce('sync')
      async sync() {
        runs.push(this.constructor.name);
      }
    }
    class Monthly extends Sync {
      @Cron('0 0 1 * *', { name: 'sync', disabled: true, waitForCompletion: true })
      override async sync() {
        await super.sync();
      }
    }
    class Never extends Sync {
      override async sync() {
        runs.push('never');
      }
    }
    const fleet = [await start([Monthly, Never]), await start([Monthly, Never])];
    expect(fleet.flatMap(cronJobs).map(({ cronTime }) => cronTime.source)).toEqual([
      '0 0 1 * *',
      '0 0 1 * *',
    ]);
    await fireEverywhere(fleet);
    expect(runs).toEqual(['Monthly']);
  });
});

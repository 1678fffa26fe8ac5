import { startInstance } from '../../support/instance';
import { scenario, until } from '../harness';

/** A Nest application with a job of 1 ms on every second, which reports the tick that it ran for. */
async function boot({ load, emit, sleep }, lockOptions) {
  load('reflect-metadata');
  const { Module } = load('@nestjs/common');
  const { Cron, ScheduleModule } = load('@nestjs/schedule');
  const { LockModule, RunOnce } = load('nestjs-locked');

  class Jobs {
    async tick() {
      emit('ran', { tick: Math.floor(Date.now() / 1000) });
      await sleep(1);
    }
  }
  const method = Object.getOwnPropertyDescriptor(Jobs.prototype, 'tick');
  const decorated = Reflect.decorate(
    [Cron('* * * * * *'), RunOnce('report')],
    Jobs.prototype,
    'tick',
    method,
  );
  Object.defineProperty(Jobs.prototype, 'tick', decorated);

  class App {}
  const { options } = load('./servers').toModuleOptions(lockOptions);
  Module({ imports: [LockModule.forRoot(options), ScheduleModule.forRoot()], providers: [Jobs] })(App);
  await load('@nestjs/core').NestFactory.createApplicationContext(App, { logger: ['warn', 'error'] });
}

scenario('instances with clocks 300 ms apart run each tick once', ['single', 'cluster'], async (world) => {
  const topology = await world.shared();
  const instances = await Promise.all(
    [-300, 0, 300].map(async (clockOffset) => {
      const instance = world.own(await startInstance(undefined, { clockOffset }));
      await instance.run(boot, topology.lockOptions);
      return instance;
    }),
  );
  const from = Math.ceil(Date.now() / 1000) + 1;
  const ticks = () =>
    instances
      .flatMap(({ events }) => events.map(({ tick }) => tick - from))
      .filter((tick) => tick >= 0)
      .sort((x, y) => x - y);

  // The fastest clock wins every tick. When it stops, another must take the very next one.
  await until(() => ticks().at(-1) >= 3);
  await instances[2].run(({ sleep }) => sleep(300));
  await instances[2].kill();
  await until(() => ticks().at(-1) >= 8);

  expect(ticks().filter((tick) => tick < 8)).toEqual([0, 1, 2, 3, 4, 5, 6, 7]);
  for (const { output } of instances) expect(output).not.toContain('[Nest]');
});

// Each instance is a process of its own, on the built library.
import { range } from '../../contract/helpers';
import { scenario, until, World } from '../../faults/harness';
import { startRoute } from '../../support/servers';

/** Runs in an instance: serves POST /pay, whose handler takes `span`. Gives its address. */
async function serve({ load, emit, sleep }, platform: string, lock: object, span: number) {
  load('reflect-metadata');
  const { Controller, Post } = load('@nestjs/common');
  const { Idempotent, LockModule } = load('nestjs-locked');
  class Payments {
    async pay() {
      emit('run');
      await sleep(span);
      return { charge: Math.random(), at: new Date() };
    }
  }
  const { prototype } = Payments;
  const decorators = [Post('pay'), Idempotent('pay:{header.idempotency-key}', { shared: true })];
  const plain = Object.getOwnPropertyDescriptor(prototype, 'pay');
  Object.defineProperty(prototype, 'pay', Reflect.decorate(decorators, prototype, 'pay', plain));
  Controller()(Payments);
  const { ExpressAdapter, FastifyAdapter } = load(`@nestjs/platform-${platform}`);
  const root = { module: class App {}, imports: [LockModule.forRoot(lock)], controllers: [Payments] };
  const adapter = new (ExpressAdapter ?? FastifyAdapter)();
  const app = await load('@nestjs/core').NestFactory.create(root, adapter, { logger: false });
  await app.listen(0, '127.0.0.1');
  return app.getUrl();
}

const runsOn = (...instances) =>
  instances.flatMap(({ events }) => events.filter(({ name }) => name === 'run'));

for (const platform of ['express', 'fastify']) {
  scenario(
    `fifty requests at once on a handler of 7 s get one run and the same bytes on ${platform}`,
    ['single'],
    async (world) => {
      const redis = await world.shared();
      const both = await Promise.all([world.instance(redis), world.instance(redis)]);
      const urls = await Promise.all(both.map((each) => each.run(serve, platform, redis.lockOptions, 7000)));
      const pay = async (url: string) => {
        const response = await fetch(`${url}/pay`, {
          method: 'POST',
          headers: { 'Idempotency-Key': world.key },
        });
        const answer = `${response.status} ${await response.text()}`;
        return { answer, replayed: response.headers.get('Idempotent-Replayed') === 'true' };
      };
      const all = await Promise.all(range(50).map((n) => pay(urls[n % 2])));
      const [{ answer }] = all;
      expect(answer).toMatch(/^201 {"charge"/);
      expect(all.map((each) => each.answer)).toEqual(range(50).map(() => answer));
      expect(all.filter(({ replayed }) => replayed)).toHaveLength(49);

      // The tests of the stored form move Redis's own clock.
      await both[0].run(({ clock }) => void (clock.offset += 3_600_000));
      expect(await pay(urls[0])).toEqual({ answer, replayed: true });
      const [name] = await redis.client.keys(`*:result:pay:${world.key}*`);
      expect((await redis.client.pttl(name)) / 3_600_000).toBeCloseTo(24, 1);
      expect(runsOn(...both)).toHaveLength(1);
    },
  );
}

/** Starts a run in a process of its own, which lasts until `finish()`. */
async function startRunner(world: World, redis) {
  const runner = await world.instance(redis);
  const outcome = runner
    .run(({ locks, emit }, key) => {
      const work = () => new Promise((resolve) => ((globalThis.finish = resolve), emit('run')));
      return locks.idempotent(key, work);
    }, world.key)
    .catch((error) => error.code);
  await runner.event('run');
  return Object.assign(runner, { outcome, finish: () => runner.run(() => globalThis.finish('stale')) });
}

scenario('when the runner is killed, one other caller takes over for the rest', ['single'], async (world) => {
  const redis = await world.shared();
  const [a, b] = await Promise.all([world.service(redis), world.service(redis)]);
  const runner = await startRunner(world, redis);
  const work = jest.fn(() => 'second');
  const rest = Promise.all(range(10).map((n) => (n % 2 ? a : b).idempotent(world.key, work)));
  await until(async () => (await a.inspect(`idempotent:${world.key}`)).waiting === 2, 'both to queue');
  await runner.kill();
  expect(await rest).toEqual(range(10).map(() => 'second'));
  expect(work).toHaveBeenCalledTimes(1);
});

scenario('a runner that was frozen is told, and never overwrites the result', ['single'], async (world) => {
  const redis = await world.shared();
  const b = await world.service(redis);
  const route = world.own(await startRoute(redis));
  const runner = await startRunner(world, route);
  runner.pause();
  expect(await b.idempotent(world.key, () => 'second')).toBe('second');
  const saving = route.when('requests', 'save ');
  runner.resume();
  await runner.finish();
  expect(await runner.outcome).toBe('LOCK_LOST');
  await saving;
  // On the same connection, so behind that save.
  await runner.run(({ locks }) => locks.inspect('anything'));
  expect(await b.idempotent(world.key, () => 'third')).toBe('second');
});

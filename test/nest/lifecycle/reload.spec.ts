// `nest start --watch` sends SIGTERM and starts the next process at once, on the same port.
import request from 'supertest';
import { startInstance } from '../../support/instance';
import { host, reservePort } from '../../support/network/ports';
import { PLATFORMS, scenario, until } from '../../support/deployment';

/** An application whose locked work goes on until `finish()`. */
async function boot({ load, emit }, { lockOptions, key, platform, host, port }) {
  const { decorate } = load('./process-tools');
  const { Controller, Post } = load('@nestjs/common');
  const { Locked, LockModule } = load('nestjs-locked');
  const finished = new Promise((resolve) => (globalThis.finish = resolve));

  class Orders {
    async pay() {
      emit('entered');
      await finished;
      emit('paid');
      return 'paid';
    }
  }
  decorate(
    Orders,
    'pay',
    Post(),
    Locked(() => key),
  );
  Controller()(Orders);

  const imports = [LockModule.forRoot({ ...lockOptions, shutdownTimeout: '1h' })];
  const { ExpressAdapter, FastifyAdapter } = load(`@nestjs/platform-${platform}`);
  const app = await load('@nestjs/core').NestFactory.create(
    { module: class App {}, imports, controllers: [Orders] },
    new (ExpressAdapter ?? FastifyAdapter)(),
    { logger: ['warn', 'error'] },
  );
  await app.enableShutdownHooks().listen(port, host);
  globalThis.payInBackground = () => void app.get(Orders).pay();
}

const listen = ({ load }, host, port) =>
  new Promise((resolve, reject) => {
    const server = load('node:http').createServer((_, response) => response.end('the next process'));
    server.once('error', reject).listen(port, host, () => resolve(true));
  });

for (const platform of PLATFORMS) {
  for (const work of ['a locked request', 'background work']) {
    scenario(
      `the next process gets the port while ${work} ends on ${platform}`,
      ['single'],
      async (world) => {
        const { lockOptions } = await world.shared();
        const { port, release } = await reservePort();
        world.defer(release);
        const [old, next] = [world.own(await startInstance()), world.own(await startInstance())];
        await old.run(boot, { lockOptions, key: world.key, platform, host, port });
        const post = () =>
          request(`http://${host}:${port}`)
            .post('/')
            .then(({ status, text }) => `${status} ${text}`, String);
        const answer = work === 'a locked request' ? post() : old.run(() => globalThis.payInBackground());
        await old.event('entered');

        const exited = old.kill('SIGTERM');

        await until(() => next.run(listen, host, port), 'the port to be free', 5000);
        expect(await post()).toBe('200 the next process');
        expect(await world.stored(await world.shared())).toBe(true);
        // The process may be gone before it can confirm this.
        old.run(() => globalThis.finish()).catch(() => {});
        await old.event('paid');
        if (work === 'a locked request') expect(await answer).toBe('201 paid');
        expect(await exited).toBe('SIGTERM');
        expect(await world.stored(await world.shared())).toBe(false);
        expect(old.output).toBe('');
      },
    );
  }
}

// Tracers record each ioredis command with its arguments. Ours must not be among them.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { scenario, until } from '../faults/harness';
import { supervise } from '../support/orphans';

for (const tracer of ['sentry', 'opentelemetry']) {
  scenario(
    `${tracer} gets no result in a span or an error, and no trace from an idle instance`,
    ['single'],
    async (world) => {
      const server = await world.start();
      const app = fork(require.resolve('./redis-spans-app'), [tracer, server.url], {
        execArgv: [],
        silent: true,
      });
      const control = supervise(app);
      world.defer(() => control.kill());
      let log = '';
      for (const stream of [app.stdout, app.stderr]) stream.on('data', (text) => (log += text));
      const ended = once(app, 'close').then(() =>
        Promise.reject(new Error(`The application ended:\n${log}`)),
      );
      const message = async () => (await Promise.race([once(app, 'message'), ended]))[0];
      const pings = async () =>
        Number(/calls=(\d+)/.exec((await server.info('commandstats')).cmdstat_ping)[1]);

      await message();
      const before = await pings();
      await until(async () => (await pings()) > before + 1, 'two heartbeats');
      app.send('go on');
      const { samples, busy, idle, failing } = await message();

      // The application's own command shows that the tracer works.
      expect(busy).toMatch(/mget lock:~locked:result:small|"mget"/i);
      expect(failing).toContain('NOPERM');
      const leaked = samples.filter((sample) => (busy + failing + log).includes(sample));
      expect({ leaked, idleTraces: idle.length }).toEqual({ leaked: [], idleTraces: 0 });
      expect(busy).not.toMatch(/eval/i);
    },
  );
}

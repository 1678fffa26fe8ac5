import { existsSync } from 'node:fs';
import { connect } from 'node:net';
import { startInstance } from '../support/instance';
import { until } from '../support/wait';

const refuses = (port: number) =>
  new Promise((resolve) => {
    const socket = connect(port, '127.0.0.1', () => resolve(!socket.destroy()));
    socket.on('error', () => resolve(true));
  });

it('a killed test process leaves neither its servers nor their folders', async () => {
  const parent = await startInstance();
  const { port, dir } = await parent.run(async ({ load }) => {
    const server = await load('./servers').startRedis();
    server.pause();
    return { port: server.port, dir: server.dir };
  });
  expect([await refuses(port), existsSync(dir)]).toEqual([false, true]);

  await parent.kill();

  await until(async () => (await refuses(port)) && !existsSync(dir), 'the clean-up', 10_000);
});

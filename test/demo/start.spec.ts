import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import request from 'supertest';
import { reservePort } from '../support/network/ports';
import { startRedis } from '../support/servers';
import { until } from '../support/wait';
import { descendantsOf, freeze, instanceAt, npmStart, redisOf, survivorsOf } from './npm-start';

const cleanups = [];
afterAll(async () => {
  for (const cleanup of cleanups.reverse()) await cleanup();
});

async function start(options) {
  const demo = await npmStart(options);
  cleanups.push(demo.ctrlC);
  return demo;
}

describe('npm start', () => {
  it.concurrent(
    'ends on Ctrl-C whichever of its processes hangs, and starts again on the same port',
    async () => {
      const { port, release } = await reservePort();
      cleanups.push(release);
      const env = { PORT: String(port) };

      for (const hung of ['A', 'B', 'Redis']) {
        const demo = await start({ env });
        const [a, b] = await demo.ready();
        const pids = { A: await instanceAt(a), B: await instanceAt(b), Redis: redisOf(demo) };
        const family = [{ pid: demo.pid }, ...descendantsOf(demo.pid)];
        const thaw = freeze(pids[hung]);
        try {
          void demo.ctrlC();
          await until(() => survivorsOf(family).length === 0, `the end, while ${hung} hangs`, 15_000);
        } finally {
          thaw();
        }
        expect(await demo.exited).toBe(0);
      }

      const [a] = await (await start({ env })).ready();
      await request(a).get('/testLock').expect(200);
    },
    120_000,
  );

  it.concurrent(
    'takes PORT and REDIS_URL from a .env saved on Windows, and does not print the password',
    async () => {
      const redis = await startRedis({ password: 'open-sesame' });
      const { port, release } = await reservePort();
      const cwd = mkdtempSync(join(tmpdir(), 'nestjs-locked-'));
      cleanups.push(
        () => redis.stop(),
        release,
        () => rmSync(cwd, { recursive: true }),
      );
      writeFileSync(join(cwd, '.env'), `\uFEFFPORT = ${port} \r\nREDIS_URL="${redis.url}" # mine\r\n`);

      const demo = await start({ cwd, env: { PORT: '' } });
      const [a] = await demo.ready();
      expect(a).toBe(`http://127.0.0.1:${port}`);
      await request(a).post('/counter').expect(201);
      expect(await redis.client.get('demo:counter')).toBe('1');
      expect(demo.output).not.toContain('open-sesame');
    },
  );

  it.concurrent.each([
    ['it', false],
    ["npm's shell", true],
  ])('leaves no process when %s is killed', async (_, shell) => {
    const demo = await start({ shell });
    await demo.ready();
    const family = descendantsOf(demo.pid);
    expect(family.length).toBeGreaterThanOrEqual(3);
    cleanups.push(() => survivorsOf(family).forEach(({ pid }) => process.kill(pid)));
    process.kill(demo.pid, 'SIGKILL');
    await until(() => survivorsOf(family).length === 0, 'every process to end');
  });

  it.concurrent('leaves no process when it is killed while its Redis hangs', async () => {
    const demo = await start({});
    await demo.ready();
    const family = descendantsOf(demo.pid);
    cleanups.push(freeze(redisOf(demo)));
    process.kill(demo.pid, 'SIGKILL');
    await until(() => survivorsOf(family).length === 0, 'every process to end');
  });

  it.concurrent('says so when its port is taken', async () => {
    const other = await startRedis();
    cleanups.push(() => other.stop());
    const demo = await start({ env: { PORT: String(other.port) } });
    expect(await demo.exited).toBe(1);
    expect(demo.output).toContain(`Port ${other.port} is in use`);
  });

  it.concurrent.each([
    ['PORT', 'http', 'PORT must be a number from 1 to 65535, not "http"'],
    ['PORT', '65536', 'PORT must be a number from 1 to 65535, not "65536"'],
    ['REDIS_URL', 'localhost', 'REDIS_URL must have the form redis://host:port'],
  ])('names the fault in %s=%s', async (name, value, message) => {
    const demo = await start({ env: { [name]: value } });
    expect(await demo.exited).toBe(1);
    expect(demo.output).toContain(message);
  });
});

import { spawnSync } from 'node:child_process';
import { cpSync, mkdtempSync, readdirSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import request from 'supertest';
import { checkout, npmStart } from './npm-start';

// The checkout without its .cache, on a machine whose PATH has neither a server nor apt.
const root = mkdtempSync(join(tmpdir(), 'nestjs-locked-'));
const bare = { PATH: root, REDIS_SERVER: '', VALKEY_SERVER: '' };

beforeAll(() => {
  for (const name of readdirSync(checkout).filter((name) => !name.startsWith('.'))) {
    const [from, to] = [join(checkout, name), join(root, name)];
    if (name === 'scripts') cpSync(from, to, { recursive: true, preserveTimestamps: true });
    else symlinkSync(from, to);
  }
});

afterAll(() => rmSync(root, { recursive: true }));

describe('where no Redis can be had', () => {
  it('the demo locks in memory, and says so', async () => {
    const demo = await npmStart({ root, env: bare });
    try {
      const [url, ...others] = await demo.ready();
      expect(others).toEqual([]);
      expect(demo.output).toContain('runs on the memory store');
      const { body } = await request(url).post('/race?locked=true&buyers=3&stock=1').expect(201);
      expect(body).toMatchObject({ store: 'memory', sold: 1 });
      const { body: burst } = await request(url).post('/burst?paced=false').expect(201);
      expect(burst.calls.filter(({ status }) => status === 429)).toHaveLength(6);
    } finally {
      await demo.ctrlC();
    }
  });

  it('the tests stop with the command that installs it', () => {
    const args = [join(root, 'scripts/test.mjs'), '--listTests'];
    const { status, stderr } = spawnSync(process.execPath, args, { env: bare, encoding: 'utf8' });
    expect(stderr).toMatch(/none was found.*(apt-get|brew) install redis/);
    expect(status).toBe(1);
  });
});

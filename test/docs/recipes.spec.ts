// Runs the manual's recipes as they stand on their pages.
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { compileFunction } from 'node:vm';
import { Injectable } from '@nestjs/common';
import { PassportStrategy } from '@nestjs/passport';
import { Strategy } from 'passport-local';
import ts from 'typescript';
import { blocksOf, root } from './examples';
import { moduleOf, send, startApp, startContext, useRedis } from '../nest/harness';

const examplesOf = (page: string) => blocksOf(readFileSync(join(root, page), 'utf8'), 'ts');

/** Runs a block, and gives its exports. */
function run(code: string, surroundings: object = {}) {
  const compiled = ts.transpile(code, {
    module: ts.ModuleKind.CommonJS,
    target: ts.ScriptTarget.ES2022,
    experimentalDecorators: true,
    emitDecoratorMetadata: true,
  });
  const scope = { exports: {} as any, require: jest.requireActual, ...surroundings };
  compileFunction(compiled, Object.keys(scope))(...Object.values(scope));
  return scope.exports;
}

describe('testing your code', () => {
  // Its Redis is never contacted, since the example replaces the service.
  const AppModule = moduleOf({ lock: { redis: '/no/such/redis.sock' } });
  for (const [index, code] of examplesOf('docs/testing.md').entries()) {
    describe(`example ${index + 1}`, () => {
      run(code, { it, expect, jest, beforeEach, afterEach, AppModule });
    });
  }
});

describe('on Redis', () => {
  const redis = useRedis();

  describe('a lock for each user or tenant', () => {
    const [recipe] = examplesOf('docs/users-and-tenants.md');
    function signIn(request, _, next) {
      const id = request.headers['x-user'];
      if (id) request.user = { id, tenantId: 'acme' };
      next();
    }
    async function start() {
      const app = await startApp({
        lock: redis.options,
        controllers: [run(recipe).AccountController],
        setup: (app) => app.use(signIn),
      });
      const post = (route: string, user = '') => send(app.http.post(`/account/${route}`).set('x-user', user));
      return { ...app, post };
    }

    it("makes a user wait for that user's lock, and for nobody else's", async () => {
      const { locks, post, reaches } = await start();
      await using lock = await locks.acquire('checkout:ann');
      expect((await post('checkout', 'bob')).status).toBe(201);

      const ann = post('checkout', 'ann');
      await reaches('checkout:ann', 1, 1);
      await lock.release();
      expect((await ann).status).toBe(201);
    });

    it('answers 409 while the tenant is busy, and 401 to a stranger', async () => {
      const { locks, post } = await start();
      await using lock = await locks.acquire('export:acme');
      expect((await post('export', 'bob')).status).toBe(409);
      expect((await post('export')).status).toBe(401);
    });
  });

  describe('a login limit for each account', () => {
    /** Sends 25 wrong passwords, each from another address, and gives the names for which Passport checked one. */
    async function guess(request: (attempt: number) => { username: unknown; query?: object }) {
      const checked: string[] = [];
      @Injectable()
      class Passwords extends PassportStrategy(Strategy) {
        validate(username: string) {
          checked.push(username);
          return false;
        }
      }
      const recipe = examplesOf('docs/rate-limits.md').find((code) => code.includes('@RateLimited(account'));
      const { http, locks } = await startApp({
        lock: redis.options,
        controllers: [run(recipe).LoginController],
        providers: [Passwords],
        setup: (app) => app.getHttpAdapter().getInstance().set('trust proxy', true),
      });
      async function login(attempt: number) {
        const { username, query = {} } = request(attempt);
        const post = http.post('/login').query(query).set('x-forwarded-for', `192.0.2.${attempt}`);
        return (await post.send({ username, password: 'wrong' })).status;
      }
      const statuses = [];
      for (let attempt = 1; attempt <= 25; attempt++) statuses.push(await login(attempt));
      return { checked, statuses, login, locks };
    }
    const twentyGuesses = [...Array(20).fill(401), ...Array(5).fill(429)];

    it('allows 20 guesses however the name is spelt, and more after a reset', async () => {
      const { statuses, login, locks } = await guess((attempt) => ({
        username: (attempt % 2 ? 'Ann' : 'ann') + ' '.repeat(attempt),
      }));
      expect(statuses).toEqual(twentyGuesses);
      await locks.resetRateLimit('account:ann', { per: '1h' });
      expect(await login(26)).toBe(401);
    });

    it('allows 20 guesses with the name in the query and a new array in each body', async () => {
      const { statuses, checked } = await guess((attempt) => ({
        username: [attempt],
        query: { username: 'ann' },
      }));
      expect([statuses, checked]).toEqual([twentyGuesses, Array(20).fill('ann')]);
    });
  });

  it('a script outside Nest stands back while the application has its lock, then runs, and exits', async () => {
    const [script] = examplesOf('docs/outside-nest.md');
    const options = { cwd: root, env: { ...process.env, REDIS_URL: redis.server.url }, timeout: 25_000 };
    const runScript = async () =>
      (await promisify(execFile)(process.execPath, ['--input-type=module', '-e', script], options)).stdout;
    const { locks } = await startContext({ lock: { redis: redis.server.url } });

    expect(await locks.withLock('price-import', runScript)).toBe('Another import is running\n');
    expect(await runScript()).toBe('Importing\nDone\n');
  });
});

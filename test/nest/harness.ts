import 'reflect-metadata';
import { request as httpRequest, Server } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import { INestApplication, Module, ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { LockModule, LockService, MemoryLockStore } from 'nestjs-locked';
import request from 'supertest';
import { startRedis } from '../support/servers';

export { failureOf } from '../contract/helpers';

export const platforms = ['express', 'fastify'] as const;

/** What Nest's logger was given during the current test. */
export const logs: { level: string; text: string }[] = [];
const record =
  (level: string) =>
  (...parts: unknown[]) =>
    logs.push({ level, text: parts.map(String).join(' ') });
export const logger = { log: record('log'), warn: record('warn'), error: record('error') };
export const logged = (pattern: RegExp) => logs.filter(({ text }) => pattern.test(text));
export const complaints = () => logs.filter(({ level }) => level !== 'log');

const cleanups: (() => unknown)[] = [];
/** Runs `cleanup` when the current test ends, latest first. */
export const afterTest = (cleanup: () => unknown) => void cleanups.push(cleanup);
const gates: (() => void)[] = [];

afterEach(async () => {
  // A failed test may have left work at a gate, and closing the app would wait for it.
  for (const open of gates.splice(0)) open();
  for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
  logs.length = 0;
});

/** A promise that the test settles with `open()`. */
export function gate() {
  let open: () => void;
  const opened = new Promise<void>((resolve) => (open = resolve));
  gates.push(open);
  return Object.assign(opened, { open });
}

/** Retries `check`, which holds the expectations, until it passes. */
export async function eventually<T>(check: () => T | Promise<T>, timeout = 15_000): Promise<T> {
  const deadline = performance.now() + timeout;
  for (;;) {
    try {
      return await check();
    } catch (error) {
      if (performance.now() > deadline) throw error;
      await sleep(5);
    }
  }
}

/** A new server grants nothing for 2 s, for the sake of holders that nobody has heard of. Here there are none. */
async function endFirstQuietPeriod({ url, client }) {
  const locks = new LockService({ redis: url, prefix: 'test:' });
  await locks.start();
  await locks.close();
  const [record] = await client.keys('test:~locked:record:*');
  await client.hset(record, 'floorUntil', 0);
}

/** One real Redis for the whole file. Its record is kept between tests, which saves each a quiet period. */
export function useRedis(options?: { password: string }) {
  let server: Awaited<ReturnType<typeof startRedis>>;
  beforeAll(async () => {
    server = await startRedis(options);
    await endFirstQuietPeriod(server);
  });
  beforeEach(async () => {
    const names: string[] = await server.client.keys('*');
    const left = names.filter((name) => !/~locked:(record|server):/.test(name));
    if (left.length > 0) await server.client.del(left);
    await server.client.config('RESETSTAT');
  });
  afterAll(() => server.stop());
  return {
    get server() {
      return server;
    },
    get options() {
      return { redis: server.url as string, prefix: 'test:' };
    },
  };
}

export interface AppSpec extends ModuleMetadata {
  platform?: (typeof platforms)[number];
  /** Options for `forRoot`: the memory store by default, and `null` when `imports` brings the module. */
  lock?: Parameters<typeof LockModule.forRoot>[0] | null;
  fastify?: object;
  setup?: (app: INestApplication) => unknown;
}

export function moduleOf({ lock = { store: new MemoryLockStore() }, imports = [], ...rest }: AppSpec) {
  const { controllers, providers } = rest;
  @Module({ imports: lock ? [...imports, LockModule.forRoot(lock)] : imports, controllers, providers })
  class AppModule {}
  return AppModule;
}

function handleOf(app: Pick<INestApplication, 'get' | 'close'>) {
  const locks = app.get(LockService);
  return {
    locks,
    /** Resolves once `key` has exactly this many holders and waiters. */
    reaches: (key: string, holders: number, waiting = 0) =>
      eventually(async () => {
        const state = await locks.inspect(key);
        expect({ holders: state.holders.length, waiting: state.waiting }).toEqual({ holders, waiting });
      }),
    isFree: async (key: string) => (await locks.inspect(key)).holders.length === 0,
  };
}

function closeAfterTest(app: Pick<INestApplication, 'close'>) {
  let closing: Promise<void>;
  const close = () => (closing ??= app.close());
  afterTest(close);
  return close;
}

/** An application with no HTTP server, closed when the test ends. */
export async function startContext(spec: AppSpec = {}) {
  const app = await NestFactory.createApplicationContext(moduleOf(spec), { logger, abortOnError: false });
  return { app, close: closeAfterTest(app), ...handleOf(app) };
}

/** Sends requests whose client can leave. `leave()` resolves once the server has noticed. */
function connector(server: Server, url: string) {
  let left = 0;
  server.on('request', (_, response) => response.on('close', () => (left += response.writableEnded ? 0 : 1)));
  return (method: string, path: string, body?: object) => {
    const headers = body ? { 'content-type': 'application/json' } : {};
    const client = httpRequest(url + path, { method, headers, agent: false });
    client.on('error', () => {}).end(body && JSON.stringify(body));
    afterTest(() => client.destroy());
    return {
      client,
      async leave() {
        const before = left;
        client.destroy();
        await eventually(() => expect(left).toBe(before + 1));
      },
    };
  };
}

/** An application listening on a free port, closed when the test ends. */
export async function startApp(spec: AppSpec = {}) {
  const adapter =
    spec.platform === 'fastify'
      ? new (await import('@nestjs/platform-fastify')).FastifyAdapter(spec.fastify)
      : new ExpressAdapter();
  const app = await NestFactory.create(moduleOf(spec), adapter, { logger, abortOnError: false });
  await spec.setup?.(app);
  await app.listen(0, '127.0.0.1');
  const url = await app.getUrl();
  const connect = connector(app.getHttpServer(), url);
  return { app, url, connect, http: request(url), close: closeAfterTest(app), ...handleOf(app) };
}

/** Sends a request now; supertest otherwise holds it back until it is awaited. */
export const send = <T>(test: PromiseLike<T>) => Promise.resolve(test.then((response) => response));

import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { LockService } from 'nestjs-locked';
import request from 'supertest';
import { storedResults } from '../nest/replay/helpers';
import { startProxy } from '../support/network/proxy';
import { startCluster, startRedis } from '../support/servers';
import { until } from '../support/wait';
import { createProject, gitUrl, pack, root, run, scratchFolder, startApp, tool } from './projects';

const folder = scratchFolder();
const cleanups = [];
let tarball: string, files: string[];

beforeAll(async () => ({ tarball, files } = await pack(folder)));

afterAll(async () => {
  for (const cleanup of cleanups.reverse()) await cleanup();
  rmSync(folder, { recursive: true });
});

async function newRedis() {
  const redis = await startRedis();
  cleanups.push(() => redis.stop());
  return redis;
}

/** Two instances of the project's application contend: one has a URL, the other its own client and an interceptor. */
async function expectToLock(project, nodeVersion = process.versions.node.split('.')[0]) {
  const redis = await newRedis();
  const locks = new LockService({ redis: redis.url });
  cleanups.push(() => locks.close());
  const [a, b] = await Promise.all(
    ['', 'yes'].map(async (OWN_CLIENT) => {
      const app = await startApp(project, { REDIS_URL: redis.url, OWN_CLIENT });
      cleanups.push(() => app.kill());
      return app;
    }),
  );
  await locks.start();

  const payment = request(a.url).post('/orders/7/pay').then();
  await until(
    async () => (await locks.inspect('order:7')).holders.length === 1,
    'the payment to hold its lock',
  );
  const busy = await request(b.url).post('/orders/007/pay').expect(409).expect('Retry-After', /^\d+$/);
  expect(busy.body).toMatchObject({ code: 'LOCK_BUSY', message: 'Failed to acquire lock' });
  const refund = request(b.url).post('/orders/7/refund').then();
  await until(async () => (await locks.inspect('order:7')).waiting === 1, 'the refund to queue');
  await request(a.url).post('/finish').expect(201);
  expect((await payment).body).toEqual({ id: 7, key: 'order:7' });
  expect((await refund).body).toEqual({ id: 7, holdersAtCommit: 1 });

  await request(a.url)
    .get('/limited')
    .expect(200, new RegExp(`^${nodeVersion}\\.`));
  await request(b.url).get('/limited').expect(429);
  expect(await Promise.all([a.close(), b.close()])).toEqual([0, 0]);
}

describe('the tarball', () => {
  it('holds the built library and its papers, and nothing else', () => {
    const others = files.filter((file) => !/^(dist\/(cjs|esm)\/|(README|CHANGELOG)\.md$)/.test(file));
    expect(others.sort()).toEqual(['LICENSE', 'package.json']);
  });

  it('passes publint', async () => {
    expect(await run(root, tool('publint'), 'run', tarball, '--strict')).toContain('All good');
  });

  it('passes attw', async () => {
    expect(await run(root, tool('attw'), tarball)).toContain('No problems found');
  });
});

describe('a new application locks a route', () => {
  it.concurrent.each([
    { nest: 10, type: 'commonjs', ioredis: '5.3', node: 20, extra: { 'reflect-metadata': '0.1' } },
    { nest: 10, type: 'module', ioredis: 6, node: 24 },
    { nest: 11, type: 'module', ioredis: 5, node: 22 },
    { nest: 12, type: 'commonjs', ioredis: 6, node: 22 },
  ])('on Nest $nest, as $type, with ioredis $ioredis and Node $node', async (versions) => {
    await expectToLock(await createProject(folder, { library: tarball, ...versions }), String(versions.node));
  });

  it.concurrent('and a resolver, on Nest 12 as module, with ioredis 6, Node 26 and Apollo', async () => {
    const extra = {
      '@apollo/server': '5',
      '@as-integrations/express5': '1',
      '@nestjs/apollo': '^14.2',
      '@nestjs/graphql': '14',
      graphql: '16',
    };
    const versions = { nest: 12, type: 'module', ioredis: 6, node: 26, extra };
    const project = await createProject(folder, {
      library: tarball,
      files: ['main.ts', 'graphql.ts'],
      ...versions,
    });
    await expectToLock(project, '26');

    const app = await startApp({ ...project, main: join(project.dir, 'graphql.js') });
    cleanups.push(() => app.kill());
    const answers = [];
    for (const query of ['{ pay(id: 8) }', '{ pay(id: 7) }', '{ sms }', '{ sms }']) {
      const { body } = await request(app.url).post('/graphql').send({ query }).expect(200);
      answers.push(body.data ?? body.errors[0].extensions);
    }
    const retryAfter = expect.any(Number);
    expect(answers).toMatchObject([
      { pay: 'paid 8' },
      { code: 'LOCK_BUSY', retryAfter },
      { sms: 'sent' },
      { code: 'RATE_LIMITED', retryAfter },
    ]);
  });

  it.concurrent('when installed from a git URL', async () => {
    const library = await gitUrl(folder);
    await expectToLock(await createProject(folder, { library, nest: 11, type: 'commonjs', ioredis: 5 }));
  });

  it.concurrent.each(['commonjs', 'module'])(
    'when bundled with webpack from %s, with no node_modules',
    async (type) => {
      const project = await createProject(folder, { library: tarball, nest: 11, type, ioredis: 5 });
      await run(project.dir, process.execPath, join(__dirname, 'bundle.js'));
      rmSync(join(project.dir, 'node_modules'), { recursive: true });
      await expectToLock({ ...project, main: join(project.dir, 'dist/bundle.cjs') });
    },
  );
});

describe("an ioredis 6 client with replyMapping: 'resp3'", () => {
  let project;
  beforeAll(async () => {
    project = await createProject(folder, { library: tarball, nest: 11, type: 'commonjs', ioredis: 6 });
  });

  it.each(['Redis', 'Cluster'])('locks, as a %s', async (kind) => {
    const topology = await (kind === 'Cluster' ? startCluster({ replicas: 0 }) : startRedis());
    cleanups.push(() => topology.stop());
    const script = `(async () => {
      const { Cluster, Redis } = require('ioredis');
      const { LockService } = require('nestjs-locked');
      const target = ${JSON.stringify(topology.lockOptions.redis)};
      const options = { protocol: 3, replyMapping: 'resp3' };
      const redis = target.cluster ? new Cluster(target.cluster, { redisOptions: options }) : new Redis(target, options);
      const locks = new LockService({ redis, wait: '30s' });
      await locks.start();
      const look = async () => (await locks.inspect('order:7')).holders.length;
      const holders = await Promise.all([locks.withLock('order:7', look), locks.withLock('order:7', look)]);
      await locks.close();
      redis.disconnect();
      console.log(holders.join());
    })()`;
    expect(await run(project.dir, project.node, '--eval', script)).toBe('1,1\n');
  });
});

// It sends nothing on connecting, and so leaves Redis's refusal of a new connection to our first command.
it('with ioredis 5.6, a stall at maxclients does not cost a working connection', async () => {
  const project = await createProject(folder, {
    library: tarball,
    nest: 11,
    type: 'commonjs',
    ioredis: '5.6',
  });
  const script = `(async () => {
    const { Redis } = require('ioredis');
    const { LockService } = require('nestjs-locked');
    const url = ${JSON.stringify((await newRedis()).url)};
    const [locks, admin] = [new LockService({ redis: url }), new Redis(url)];
    const ids = async () => (await admin.client('LIST')).match(/^id=\\d+/gm);
    await locks.withLock('order:7', async (lock) => {
      const before = await ids();
      await admin.config('SET', 'maxclients', before.length);
      await admin.client('PAUSE', 1500, 'WRITE');
      await lock.extend();
      const refused = !(await admin.info('stats')).includes('rejected_connections:0');
      console.log(refused, String(await ids()) === String(before));
    });
    await locks.close();
    admin.disconnect();
  })()`;
  expect(await run(project.dir, project.node, '--eval', script)).toBe('true true\n');
});

describe('what the library takes from Nest and ioredis', () => {
  it.concurrent.each([
    { nest: 10, schedule: 4, swagger: 7, ioredis: '5.3', node: 20 },
    { nest: 12, schedule: 12, swagger: 12, ioredis: 6, node: 24 },
  ])('is there in Nest $nest and ioredis $ioredis', async ({ schedule, swagger, ...versions }) => {
    const extra = {
      '@nestjs/microservices': `${versions.nest}`,
      '@nestjs/websockets': `${versions.nest}`,
      '@nestjs/schedule': `${schedule}`,
      '@nestjs/swagger': `${swagger}`,
    };
    const project = await createProject(folder, { library: tarball, type: 'commonjs', extra, ...versions });
    const script = `
      require('reflect-metadata');
      const checks = require(${JSON.stringify(join(root, 'test/support/adapter-checks.js'))});
      const adapter = (path) => require('./node_modules/nestjs-locked/dist/cjs/' + path);
      checks.checkNestMetadata(adapter('nest/nest-metadata.js'), require);
      checks.checkIoredis(adapter('stores/redis/connection/ioredis.js'), require, ${(await newRedis()).port})
        .then(() => console.log('they fit'));`;
    expect(await run(project.dir, project.node, '--eval', script)).toBe('they fit\n');
  });
});

describe('on Nest 10 with Fastify 4', () => {
  let url: string, redis, proxy;
  beforeAll(async () => {
    const versions = { nest: 10, type: 'commonjs', ioredis: 5, extra: { '@nestjs/platform-fastify': '10' } };
    const project = await createProject(folder, { library: tarball, files: ['fastify.ts'], ...versions });
    redis = await newRedis();
    proxy = await startProxy(redis);
    cleanups.push(() => proxy.stop());
    const app = await startApp(
      { ...project, main: join(project.dir, 'fastify.js') },
      { REDIS_URL: proxy.url },
    );
    cleanups.push(() => app.kill());
    url = app.url;
  });

  it('an event stream behind an interceptor is served, or refused with its status', async () => {
    const locks = new LockService({ redis: redis.url });
    cleanups.push(() => locks.close());
    await request(url)
      .get('/feed')
      .expect(200, /data: news/);
    await locks.acquire('feed');
    await request(url)
      .get('/feed')
      .expect(409, /LOCK_BUSY/);
  });

  it('an idempotent route answers only once the result is stored', async () => {
    proxy.delay(200, 'requests');
    await request(url).post('/pay').expect(201, { runs: 1 });
    expect(await storedResults(redis)).toHaveLength(1);
    await request(url).post('/pay').expect(201, { runs: 1 });
  });
});

describe('the other entry points', () => {
  let project;
  beforeAll(async () => {
    const extra = { '@opentelemetry/api': '1', '@opentelemetry/sdk-trace-base': '2' };
    project = await createProject(folder, {
      library: tarball,
      nest: 11,
      type: 'commonjs',
      ioredis: 6,
      extra,
    });
  });

  it('npx nestjs-locked lists a held lock', async () => {
    const redis = await newRedis();
    const locks = new LockService({ redis: redis.url });
    cleanups.push(() => locks.close());
    await locks.start();
    const list = () => run(project.dir, 'npx', '--no', '--', 'nestjs-locked', 'ls', '--url', redis.url);
    expect(await locks.withLock('order:7', list)).toContain('order:7');
    expect(await list()).not.toContain('order:7');
  });

  it.each([
    ['commonjs', 'require'],
    ['module', 'import'],
  ])('nestjs-locked/otel records spans in %s', async (type, load) => {
    const script = `(async () => {
      const { trace } = await ${load}('@opentelemetry/api');
      const sdk = await ${load}('@opentelemetry/sdk-trace-base');
      const { LockService, MemoryLockStore } = await ${load}('nestjs-locked');
      const { instrumentLocks } = await ${load}('nestjs-locked/otel');
      const exporter = new sdk.InMemorySpanExporter();
      trace.setGlobalTracerProvider(new sdk.BasicTracerProvider({ spanProcessors: [new sdk.SimpleSpanProcessor(exporter)] }));
      instrumentLocks();
      await new LockService({ store: new MemoryLockStore() }).withLock('order:7', async () => {});
      console.log(exporter.getFinishedSpans().length);
    })()`;
    const spans = await run(project.dir, project.node, `--input-type=${type}`, '--eval', script);
    expect(Number(spans)).toBeGreaterThan(0);
  });
});

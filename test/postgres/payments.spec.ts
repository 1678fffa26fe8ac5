// The code under test is that of docs/payments.md, in two processes, on real PostgreSQL and Redis.
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { Pool } from 'pg';
import request from 'supertest';
import ts from 'typescript';
import { gate, range } from '../contract/helpers';
import { blocksOf, fileNameOf, root } from '../docs/examples';
import { until, World } from '../faults/harness';
import { startPostgres } from '../support/servers/postgres';

const page = readFileSync(join(root, 'docs/payments.md'), 'utf8');
const compilerOptions = {
  module: ts.ModuleKind.CommonJS,
  target: ts.ScriptTarget.ES2022,
  experimentalDecorators: true,
  emitDecoratorMetadata: true,
};
const files = Object.fromEntries(
  blocksOf(page, 'ts').map((code) => [fileNameOf(code), ts.transpile(code, compilerOptions)]),
);

/** Like a real provider, it acts once for each idempotency key, and anew for a request without one. */
const provider = {
  answers: new Map<unknown, object>(),
  calls: 0,
  acts: 0,
  declines: false,
  beforeAnswer: (): unknown => undefined,
};
const providerServer = createServer(async (incoming, response) => {
  await json(incoming);
  provider.calls++;
  if (provider.declines) return void response.writeHead(402).end();
  const key = incoming.headers['idempotency-key'] ?? Symbol();
  if (!provider.answers.has(key)) {
    const n = ++provider.acts;
    provider.answers.set(key, {
      id: `charge-${n}`,
      access: `access-${n}`,
      refresh: `refresh-${n}`,
      seconds: 60,
    });
  }
  await provider.beforeAnswer();
  response.end(JSON.stringify(provider.answers.get(key)));
});

const world = new World('single');
let db: Pool;
let a, b;
let order = 0;
/** Which of the page's two versions of the route is called. */
let prefix: string;

beforeAll(async () => {
  const [postgres, redis] = await Promise.all([
    startPostgres().then((each) => world.own(each)),
    world.start(),
  ]);
  db = new Pool(postgres.connection);
  world.defer(() => db.end());
  await db.query(blocksOf(page, 'sql').join(''));
  await once(providerServer.listen(0, '127.0.0.1'), 'listening');
  world.defer(() => providerServer.close());
  const env = { ...postgres.env, PROVIDER_URL: `http://127.0.0.1:${(providerServer.address() as any).port}` };

  const start = async () => {
    const instance = await world.instance(redis);
    const serve = async ({ load }, file, env, files, lock) => {
      Object.assign(process.env, env);
      globalThis.app = await load(file).startPayments(files, lock);
      return globalThis.app.url;
    };
    const url = await instance.run(serve, require.resolve('./payments-app'), env, files, {
      ...redis.lockOptions,
      ttl: '2s',
    });
    const pay = (key = 'first', user = 'ann') =>
      request(url)
        .post(`${prefix}/orders/${order}/pay`)
        .set({ Authorization: user, 'Idempotency-Key': `${key}-${order}` })
        .then(({ status, body }) => body.charge ?? status);
    const deliver = () =>
      request(url)
        .post('/webhooks/charged')
        .send({ id: `event-${order}`, order, charge: 'charge-1' })
        .then(({ status }) => status);
    return Object.assign(instance, { pay, deliver });
  };
  [a, b] = await Promise.all([start(), start()]);
});
afterAll(() => world.end());

beforeEach(async () => {
  prefix = '';
  Object.assign(provider, { answers: new Map(), calls: 0, acts: 0, declines: false, beforeAnswer() {} });
  await db.query("INSERT INTO orders VALUES ($1, 'ann', 500)", [++order]);
});
afterEach(() => a.resume());

async function expectOneChargeAndOneCommit() {
  const { rows } = await db.query('SELECT charge_id, amount FROM ledger WHERE order_id = $1', [order]);
  expect([provider.acts, rows]).toEqual([1, [{ charge_id: 'charge-1', amount: 500 }]]);
}

describe.each([
  ['with pg', ''],
  ['with @Transactional', '/transactional'],
])('%s', (_, path) => {
  beforeEach(() => void (prefix = path));

  it('retries and second clicks make one call to the provider, and all get its charge', async () => {
    const answers = await Promise.all(range(20).map((n) => (n % 2 ? a : b).pay(`click-${n % 5}`)));
    expect([answers, provider.calls]).toEqual([range(20).map(() => 'charge-1'), 1]);
    expect(await a.pay('click-0', 'bob')).toBe(404);
    await expectOneChargeAndOneCommit();
  });

  it('a declined card is declined again without a second attempt, and books nothing', async () => {
    provider.declines = true;
    expect([await a.pay(), await b.pay(), provider.calls]).toEqual([402, 402, 1]);
    expect((await db.query('SELECT FROM ledger WHERE order_id = $1', [order])).rowCount).toBe(0);
  });

  it.each([
    ['a retry', 'first'],
    ['a second click', 'second'],
  ])('an instance frozen while the provider charges, and %s: one charge, one commit', async (_, key) => {
    const frozen = gate();
    provider.beforeAnswer = () => (a.pause(), frozen.open());
    const first = a.pay();
    await frozen.opened;
    expect(await b.pay(key)).toBe('charge-1');
    a.resume();
    expect([await first, provider.calls]).toEqual([503, 2]);
    expect(await a.pay()).toBe('charge-1');
    await expectOneChargeAndOneCommit();
  });

  it('an instance frozen inside its transaction holds nobody up for long: one charge, one commit', async () => {
    const blocker = await db.connect();
    await blocker.query('BEGIN; LOCK TABLE ledger');
    const first = a.pay();
    const blocked = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE 'INSERT%'";
    await until(async () => (await db.query(blocked)).rowCount, 'the transaction to reach the ledger');
    a.pause();
    await blocker.query('COMMIT');
    blocker.release();

    expect(await b.pay()).toBe(503);
    await until(async () => (await b.pay()) === 'charge-1', 'PostgreSQL to end the transaction');
    a.resume();
    expect([await first, await a.pay()]).toEqual([500, 'charge-1']);
    await expectOneChargeAndOneCommit();
  });
});

it("two payments for one order in a caller's transaction: one charge, one commit", async () => {
  const payTwice = ({ load }, id) =>
    load('typeorm-transactional').runInTransaction(async () => {
      const { checkout } = globalThis.app;
      return [await checkout.pay(id, 'ann'), await checkout.pay(id, 'ann')];
    });
  expect([await a.run(payTwice, order), await b.pay(), provider.calls]).toEqual([
    ['charge-1', 'charge-1'],
    'charge-1',
    1,
  ]);
  await expectOneChargeAndOneCommit();
});

it('a webhook whose work threw is booked once by its later deliveries', async () => {
  await db.query('ALTER TABLE ledger RENAME TO away');
  const failed = await a.deliver();
  await db.query('ALTER TABLE away RENAME TO ledger');
  expect(failed).toBe(500);
  expect(await Promise.all(range(10).map((n) => (n % 2 ? a : b).deliver()))).toEqual(
    range(10).map(() => 204),
  );
  expect([await b.pay(), provider.calls]).toEqual(['charge-1', 0]);
  expect((await db.query('SELECT FROM ledger WHERE order_id = $1', [order])).rowCount).toBe(1);
});

it('forty callers with an expired token share one refresh', async () => {
  await db.query("INSERT INTO accounts VALUES (1, 'old', 'refresh-0', now() - interval '1 s')");
  const ask = () => Promise.all(Array.from({ length: 20 }, () => globalThis.app.tokens.accessToken(1)));
  const tokens = await Promise.all([a.run(ask), b.run(ask)]);
  expect([tokens.flat(), provider.calls]).toEqual([range(40).map(() => 'access-1'), 1]);
});

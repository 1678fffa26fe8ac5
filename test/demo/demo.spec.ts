import { Redis } from 'ioredis';
import request from 'supertest';
import { until } from '../support/wait';
import { descendantsOf, npmStart, survivorsOf } from './npm-start';

let demo, redis: Redis, a: string, b: string;

beforeAll(async () => {
  demo = await npmStart();
  [a, b] = await demo.ready();
  redis = new Redis(/redis:\/\/\S+/.exec(demo.output)[0], { disconnectTimeout: 0 });
});

afterAll(async () => {
  redis?.disconnect();
  await demo.ctrlC();
});

const held = (key: string) => until(() => redis.exists(`lock:${key}`), `${key} to be held`);
const bodies = async (...calls) => (await Promise.all(calls)).map((response) => response.body);
const mostAtOnce = (spans) =>
  Math.max(...spans.map(({ began }) => spans.filter((s) => s.began <= began && began < s.ended).length));

describe('the built demo, on two instances', () => {
  it.concurrent(
    'answers /testLock with 200, and with 409 while the other instance holds the lock',
    async () => {
      await request(b).get('/testLock').expect(200, 'Lock acquired and business logic executed');
      const holder = request(a).get('/testLock?hold=3000').expect(200).then();
      await held('lockKey');
      const { body } = await request(b).get('/testLock').expect(409);
      expect(body.message).toBe('Failed to acquire lock');
      await holder;
      await request(b).get('/testLock').expect(200);
    },
  );

  it.concurrent.each(['30001', '-1', '1.5', 'soon', '', '1&hold=2'])('refuses hold=%s', async (hold) => {
    const { body } = await request(a).get(`/testLock?hold=${hold}`).expect(400);
    expect(body.message).toBe('hold must be a whole number from 0 to 30000');
  });

  it.concurrent('makes payments for one order take turns', async () => {
    const pay = (url, id) => request(url).post(`/orders/${id}/pay?hold=300`).expect(201);
    expect(mostAtOnce(await bodies(pay(a, '7'), pay(b, '007'), pay(b, '7')))).toBe(1);
  });

  it.concurrent('charges once for an Idempotency-Key, and replays the answer', async () => {
    const pay = (url, key) => request(url).post('/payments').set('Idempotency-Key', key).expect(201);
    const { text } = await pay(a, 'a1');
    await pay(b, 'a1').expect('Idempotent-Replayed', 'true').expect(text);
    expect((await pay(b, 'a2')).text).not.toBe(text);
  });

  it.concurrent('loses no increment of the counter, and gives growing tokens', async () => {
    const calls = [a, b, a, b].map((url) => request(url).post('/counter?hold=100').expect(201));
    const byToken = (await bodies(...calls)).sort((x, y) => x.token - y.token);
    expect(byToken.map(({ count }) => count)).toEqual([1, 2, 3, 4]);
  });

  it.concurrent('finishes transfers that share an account one after another', async () => {
    const transfer = (url, path) => request(url).post(`/transfers/${path}?hold=300`).expect(201);
    expect(mostAtOnce(await bodies(transfer(a, '1/2'), transfer(b, '2/1'), transfer(b, '3/2')))).toBe(1);
  });

  it.concurrent('lets readers of the catalog share, and makes a writer wait for them', async () => {
    const readers = bodies(...[a, b].map((url) => request(url).get('/catalog?hold=2000').expect(200)));
    // The lock's own field and one for each reader. A reader that came after the writer would queue behind it.
    await until(async () => (await redis.hlen('lock:catalog')) === 3, 'both readers');
    const { body: writer } = await request(b).put('/catalog?hold=100').expect(200);
    expect(mostAtOnce(await readers)).toBe(2);
    for (const reader of await readers) expect(mostAtOnce([reader, writer])).toBe(1);
  });

  it.concurrent('renders three PDFs at a time', async () => {
    const calls = [a, b, a, b].map((url) => request(url).post('/pdf?hold=1500').expect(201));
    expect(mostAtOnce(await bodies(...calls))).toBe(3);
  });

  it.concurrent('sends a phone five messages a minute', async () => {
    const send = (url, phone) => request(url).post('/sms').type('form').send({ phone });
    for (const url of [a, b, a, b, a]) await send(url, '5550100').expect(201);
    await send(b, '5550100').expect(429).expect('Retry-After', /^\d+$/);
    await send(b, '5550101').expect(201);
    await request(b).post('/sms').expect(400);
  });

  it.concurrent('runs each tick of the report once, and has one leader', async () => {
    const status = () => bodies(...[a, b].map((url) => request(url).get('/jobs').expect(200)));
    await until(async () => (await status())[0].reports.length >= 2, 'two reports');
    const both = await status();
    const ticks = both[0].reports.map(({ at }) => Math.floor(Date.parse(at) / 2000));
    expect(ticks).toEqual([...new Set(ticks)]);
    expect(both.filter(({ isLeader }) => isLeader)).toHaveLength(1);
  });

  it.concurrent('oversells without the lock, and never with it', async () => {
    const race = (locked) => request(a).post(`/race?locked=${locked}&buyers=10&stock=3`).expect(201);
    const [unlocked, locked] = await bodies(race(false), race(true));
    expect(unlocked.sold).toBeGreaterThan(3);
    expect(locked.sold).toBe(3);
    expect(mostAtOnce(locked.buyers)).toBe(1);
    expect(new Set(locked.buyers.map(({ instance }) => instance))).toEqual(new Set(['A', 'B']));
  });

  it.concurrent("lists an order's charges on either instance, however many came at once", async () => {
    const pay = (url) => request(url).post('/payments-unprotected').set('Idempotency-Key', 'b1').expect(201);
    const receipts = await bodies(...[a, b, a, b].map(pay));
    const { body } = await request(b).get('/payments-unprotected/charges').set('Idempotency-Key', 'b1');
    expect(body.sort()).toEqual(receipts.map(({ charge }) => charge).sort());
  });

  it.concurrent('serves the page', async () => {
    await request(a).get('/').expect(200).expect('Content-Type', /html/);
  });
});

describe('Ctrl-C', () => {
  it('lets locked work finish, and leaves no process', async () => {
    const family = descendantsOf(demo.pid);
    expect(family.filter(({ command }) => command.includes('main.js'))).toHaveLength(2);
    expect(family.some(({ command }) => /(redis|valkey)-server/.test(command))).toBe(true);
    const holder = request(a).get('/testLock?hold=1000').then();
    await held('lockKey');
    redis.disconnect();

    expect(await demo.ctrlC()).toBe(0);
    expect((await holder).status).toBe(200);
    await until(() => survivorsOf(family).length === 0, 'every process to end');
    expect(demo.output).not.toMatch(/ERROR/);
  });
});

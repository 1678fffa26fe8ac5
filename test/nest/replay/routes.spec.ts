/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
import { Readable } from 'node:stream';
import fastifyCompress from '@fastify/compress';
import {
  Body,
  ClassSerializerInterceptor,
  Controller,
  ExecutionContext,
  Get,
  HttpCode,
  Injectable,
  NestInterceptor,
  Next,
  Param,
  Post,
  Redirect,
  RequestTimeoutException,
  Res,
  SerializeOptions,
  StreamableFile,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { Exclude } from 'class-transformer';
import compression from 'compression';
import { Idempotent, Locked } from 'nestjs-locked';
import { delayWhen, from, map, mergeMap, NEVER, race, retry, throwError } from 'rxjs';
import {
  afterTest,
  complaints,
  eventually,
  gate,
  logged,
  platforms,
  send,
  startApp,
  useRedis,
} from '../harness';
import { startProxy } from '../../support/proxy';
import { signIn, storedResults } from './helpers';

const redis = useRedis();
const KEY = 'pay:{ip}:{header.idempotency-key}';
const REPLAYED = 'idempotent-replayed';

let runs: number;
/** How many handlers have got past their own sending. */
let finished: number;
let during: () => unknown;
/** When the outer interceptor gives up on the requests that have `x-impatient`. */
let timeUp: ReturnType<typeof gate>;
beforeEach(() => {
  runs = finished = 0;
  during = () => {};
  timeUp = gate();
});

async function work() {
  const run = ++runs;
  await during();
  return { run };
}

class Receipt {
  sum = 5;
  @Exclude() card = 'secret-card';
  _internal = 'internal';
}

let envelopes = 0;
const envelope: NestInterceptor = {
  intercept: (_, next) => next.handle().pipe(map((data) => ({ data, envelope: ++envelopes }))),
};
const impatient = (context: ExecutionContext) => context.getArgByIndex(0).headers['x-impatient'];
const timedOut = () => throwError(() => new RequestTimeoutException());
const timeout: NestInterceptor = {
  intercept: (context, next) =>
    race(next.handle(), impatient(context) ? from(timeUp).pipe(mergeMap(timedOut)) : NEVER),
};
/** Gives up on the first try when time is up, and starts a second while that still runs. */
const hedge: NestInterceptor = {
  intercept: (_, next) => {
    let tries = 0;
    const patience = from(timeUp).pipe(mergeMap(() => (tries++ === 0 ? timedOut() : NEVER)));
    return race(next.handle(), patience).pipe(retry(1));
  },
};
const lateTimeout: NestInterceptor = {
  intercept: (context, next) => (impatient(context) ? next.handle().pipe(mergeMap(timedOut)) : next.handle()),
};

@Injectable()
class Receipts {
  @Idempotent('receipt:{0}')
  async issue(_id: string) {
    await work();
    return new Receipt();
  }
}

@Controller()
@UseGuards(signIn)
class Routes {
  constructor(private readonly receipts: Receipts) {}

  @Post(['pay', 'refund'])
  @Idempotent(KEY)
  pay() {
    return work();
  }
  @Post('hasty')
  @Idempotent(KEY, { wait: 0 })
  hasty() {
    return work();
  }
  @Post('locked')
  @Locked('outer')
  @Idempotent(KEY)
  @Locked('inner')
  locked() {
    return work();
  }
  @Post('mine')
  @Idempotent('pay:{user.id}:{header.idempotency-key}')
  mine() {
    return work();
  }
  @Post('shared')
  @Idempotent('pay:{header.idempotency-key}', { shared: true, fingerprint: false })
  shared() {
    return work();
  }
  @Post('sum')
  @Idempotent(KEY, { fingerprint: (body: { sum: number }) => body.sum })
  sum(@Body() _body: { sum: number }) {
    return work();
  }
  @Post('webhook')
  @Idempotent('webhook:{body.id}')
  webhook(@Body() _event: object) {
    return work();
  }
  @Post('entity')
  @UseInterceptors(timeout, ClassSerializerInterceptor)
  @SerializeOptions({ excludePrefixes: ['_'] })
  @Idempotent(KEY)
  async entity() {
    await work();
    return new Receipt();
  }
  @Post('receipts/:id')
  @UseInterceptors(ClassSerializerInterceptor)
  receipt(@Param('id') id: string) {
    return this.receipts.issue(id);
  }
  @Post('envelope')
  @UseInterceptors(envelope)
  @Idempotent(KEY)
  envelope() {
    return work();
  }
  @Post('timeout')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  timeout() {
    return work();
  }
  @Post('late-timeout')
  @UseInterceptors(lateTimeout)
  @Idempotent(KEY)
  lateTimeout() {
    return work();
  }
  @Post('own')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  async own(@Res() response) {
    const body = await work();
    await response.status(402).header('location', '/7').send(body);
    finished++;
  }
  @Post('own-raw')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  async ownRaw(@Res() response) {
    const raw = response.raw ?? response;
    await work();
    raw.removeHeader('etag');
    raw.appendHeader('vary', 'origin').writeHead(202).write('run,');
    await new Promise((resolve) => raw.end('1', resolve));
    finished++;
  }
  @Post('answered')
  @UseInterceptors({
    intercept: (context, next) => (context.getArgByIndex(1).status(202).end(), next.handle()),
  })
  @Idempotent(KEY)
  async answered(@Res() response) {
    response.header('location', '/7').send(await work());
    finished++;
  }
  @Post('hedged')
  @UseInterceptors(hedge)
  @Locked('{ip}', { limit: 2 })
  @Idempotent(KEY)
  hedged() {
    return work();
  }
  @Post('unanswered')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(delayWhen(() => timeUp)) })
  @Idempotent(KEY)
  unanswered() {
    return work();
  }
  @Post('own-unanswered')
  @Idempotent(KEY)
  async ownUnanswered(@Res() response) {
    const body = await work();
    void timeUp.then(() => response.status(201).send(body));
  }
  @Post('next')
  @Idempotent(KEY)
  async next(@Res() response, @Next() next) {
    work().then((body) => response.send(body), next);
  }
  @Post('retried')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(retry(1)) })
  @Locked('{ip}')
  @Idempotent(KEY)
  retried() {
    return work();
  }
  @Post('raw')
  @Idempotent(KEY)
  async raw(@Res() response) {
    const raw = response.raw ?? response;
    raw.writeHead(202, { 'Content-Type': 'text/csv' }).write('run,');
    raw.end(`${(await work()).run}`);
  }
  @Post('passthrough')
  @UseInterceptors(timeout)
  @Idempotent(KEY)
  async passthrough(@Res({ passthrough: true }) response) {
    const body = await work();
    response.status(402).header('location', '/7').header('set-cookie', 'session=ann');
    return body;
  }
  @Post('empty')
  @HttpCode(204)
  @Idempotent(KEY)
  async empty() {
    await work();
  }
  @Post('redirect')
  @Redirect()
  @Idempotent(KEY)
  async redirect() {
    return { url: `/receipts/${(await work()).run}`, statusCode: 303 };
  }
  @Post('text/:length')
  @Idempotent(KEY)
  async text(@Param('length') length: string) {
    return { text: `${(await work()).run}`.repeat(Number(length)) };
  }
  @Post('file')
  @Idempotent(KEY)
  async file() {
    await work();
    return new StreamableFile(Readable.from(['a ', 'file']), { type: 'text/plain' });
  }
  @Get('prices')
  @Idempotent('prices')
  prices() {
    return work();
  }
}

describe.each(platforms)('@Idempotent on %s', (platform) => {
  async function instance(setup?: (app) => unknown, lock = redis.options) {
    const started = await startApp({ platform, lock, controllers: [Routes], providers: [Receipts], setup });
    const post = (path: string, key = 'k') => started.http.post(path).set('Idempotency-Key', key);
    return { ...started, post };
  }
  const start = async (setup?: (app) => unknown) => [await instance(setup), await instance(setup)];
  const answerOf = ({ status, text, headers }) => [status, text, headers['content-type'], headers.location];

  /** Holds the next run until the gate that it gives is opened. */
  function holdWork() {
    const finish = gate();
    during = () => finish;
    return Object.assign(finish, { entered: () => eventually(() => expect(runs).toBe(1)) });
  }

  it.each([
    ['a value', '/pay', 201, '{"run":1}'],
    ['a value from between two locks', '/locked', 201, '{"run":1}'],
    ["an outer interceptor's envelope", '/envelope', 201, expect.stringMatching(/^{"data":{"run":1},"env/)],
    ['what it sent through @Res()', '/own', 402, '{"run":1}'],
    ["what it wrote to Node's response", '/raw', 202, 'run,1'],
    ['the status that it set with passthrough', '/passthrough', 402, '{"run":1}'],
    ['a 204', '/empty', 204, ''],
    ['a redirect', '/redirect', 303, expect.any(String)],
  ])('a replay has the status and bytes of the first answer: %s', async (_, path, status, text) => {
    const [a, b] = await start((app) => app.enableCors({ origin: true }));
    const first = await a.post(path).set('Origin', 'http://one');
    expect([first.status, first.text, first.headers[REPLAYED]]).toEqual([status, text, undefined]);
    const replay = await b.post(path).set('Origin', 'http://two').expect(REPLAYED, 'true');
    expect(answerOf(replay)).toEqual(answerOf(first));
    expect(replay.headers['access-control-allow-origin']).toBe('http://two');
    expect(replay.headers['set-cookie']).toBeUndefined();
    expect([runs, complaints()]).toEqual([1, []]);
  });

  it('a client is answered only once its result is stored', async () => {
    const proxy = await startProxy(redis.server);
    afterTest(() => proxy.stop());
    const a = await instance(undefined, { ...redis.options, redis: proxy.url });
    during = () => proxy.delay(100, 'requests');
    await a.post('/pay').expect(201);
    expect(await storedResults(redis.server)).toHaveLength(1);
    proxy.heal();
  });

  it('a field under @Exclude() is in no replay and not in Redis, also when a service returns the entity', async () => {
    const [a, b] = await start();
    for (const { post } of [a, b]) {
      await post('/entity').expect(201, '{"sum":5}');
      await post('/receipts/7').expect(201, '{"sum":5,"_internal":"internal"}');
    }
    const stored = await storedResults(redis.server);
    expect([runs, stored.length]).toEqual([2, 2]);
    for (const text of stored) expect([/sum/.test(text), /secret/.test(text)]).toEqual([true, false]);
  });

  it.each([
    ['/timeout', '{"run":1}'],
    ['/entity', '{"sum":5}'],
    ['/passthrough', '{"run":1}'],
  ])('after an outer timeout on %s, a retry waits for the work and gets its value', async (path, text) => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = send(a.post(path).set('x-impatient', 'yes').expect(408));
    await finish.entered();
    timeUp.open();
    await first;
    const retry = send(b.post(path).expect(201, text).expect(REPLAYED, 'true'));
    finish.open();
    await retry;
    expect(runs).toBe(1);
    expect(String(await storedResults(redis.server))).not.toContain('secret');
  });

  it("after an interceptor's error that follows the work, as from a commit, a retry gets 410", async () => {
    const [a, b] = await start();
    await a.post('/late-timeout').set('x-impatient', 'yes').expect(408);
    await b.post('/late-timeout').expect(410, /RESULT_NOT_KEPT/);
    expect(runs).toBe(1);
  });

  it('a request that loses its lock is told, and its retry gets the value', async () => {
    const [a, b] = await start();
    during = async () => {
      const { key, signal } = a.locks.current();
      await b.locks.forceRelease(key);
      await eventually(() => expect(signal.aborted).toBe(true));
    };
    await a.post('/pay').expect(/LOCK_LOST/);
    await eventually(async () => expect(await storedResults(redis.server)).toHaveLength(1));
    await b.post('/pay').expect(201, '{"run":1}');
  });

  it("an interceptor's second try still has the request", async () => {
    const { post } = await instance();
    during = () => runs === 1 && Promise.reject(new RequestTimeoutException());
    await post('/retried').expect(201, '{"run":2}');
    await post('/retried').expect(201, '{"run":2}').expect(REPLAYED, 'true');
  });

  it('a second try that starts while the first still runs has the request, and gets its result', async () => {
    const { post, reaches } = await instance();
    const finish = holdWork();
    const answer = send(post('/hedged'));
    await finish.entered();
    timeUp.open();
    await Promise.race([answer, reaches('127.0.0.1', 2)]);
    finish.open();
    expect(await answer).toMatchObject({ status: 201, text: '{"run":1}' });
    await post('/hedged').expect(201, '{"run":1}');
    expect(runs).toBe(1);
  });

  it('when a handler has sent nothing 5 s after its work, the lock is freed and duplicates get 410', async () => {
    const [a, b] = await start();
    const first = send(a.post('/own-unanswered').expect(201));
    await eventually(() => expect(runs).toBe(1));
    await b.post('/own-unanswered').expect(410, /RESULT_NOT_KEPT/);
    await eventually(async () => expect(await Readable.from(a.locks.list()).toArray()).toEqual([]));
    timeUp.open();
    await first;
    expect(runs).toBe(1);
  });

  it('a duplicate waits for an interceptor that is slow to answer, as one that commits may be', async () => {
    const [a, b] = await start();
    const first = send(a.post('/unanswered').expect(201));
    await eventually(() => expect(runs).toBe(1));
    const duplicate = send(b.post('/unanswered').expect(201).expect(REPLAYED, 'true'));
    await eventually(async () =>
      expect(await Readable.from(a.locks.list()).toArray()).toMatchObject([{ waiting: 1 }]),
    );
    timeUp.open();
    expect((await duplicate).text).toBe((await first).text);
  });

  it.each(['/own', '/own-raw'])('%s, which sends after a timeout, runs once and to its end', async (path) => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = send(a.post(path).set('x-impatient', 'yes').expect(408));
    await finish.entered();
    timeUp.open();
    await first;
    finish.open();
    await b.post(path).expect(410, /RESULT_NOT_KEPT/);
    expect([runs, finished]).toEqual([1, 1]);
  });

  it('when the first client leaves, the work goes on and its retry gets the answer', async () => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = a.connect('POST', '/webhook', { id: 7 });
    await finish.entered();
    await first.leave();
    finish.open();
    await b.post('/webhook').send({ id: 7 }).expect(201, '{"run":1}').expect(REPLAYED, 'true');
  });

  it('a duplicate whose client has left never runs the work', async () => {
    const [a, b] = await start();
    const fail = gate();
    during = () => fail.then(() => Promise.reject(new RequestTimeoutException()));
    const first = send(a.post('/webhook').send({ id: 7 }).expect(408));
    await eventually(() => expect(runs).toBe(1));
    const [{ key }] = await Readable.from(a.locks.list('idempotent:')).toArray();
    const duplicate = b.connect('POST', '/webhook', { id: 7 });
    await a.reaches(key, 1, 1);
    await duplicate.leave();
    await a.reaches(key, 1, 0);
    fail.open();
    await first;
    await a.reaches(key, 0);
    expect(runs).toBe(1);
  });

  it('a duplicate that may not wait gets 409 and Retry-After, on either instance', async () => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = send(a.post('/hasty').expect(201));
    await finish.entered();
    for (const { post } of [a, b]) await post('/hasty').expect(409).expect('Retry-After', /^\d+$/);
    finish.open();
    await first;
  });

  it('under compression, each client gets the body in an encoding that it accepts', async () => {
    const [a, b] = await start((app) =>
      platform === 'express' ? app.use(compression()) : app.register(fastifyCompress),
    );
    const body = { text: '1'.repeat(5000) };
    await a.post('/text/5000').set('Accept-Encoding', 'gzip').expect('Content-Encoding', 'gzip').expect(body);
    await b.post('/text/5000').set('Accept-Encoding', 'gzip').expect(201, body);
    const plain = await b.post('/text/5000').set('Accept-Encoding', 'identity').expect(201, body);
    expect([plain.headers['content-encoding'], complaints()]).toEqual([undefined, []]);
  });

  it.each(['/file', `/text/${2 ** 20}`])(
    '%s reaches its first client, and duplicates get 410',
    async (path) => {
      const [a, b] = await start();
      expect((await a.post(path).expect(201)).text).toMatch(/^a file$|1"}$/);
      await b.post(path).expect(410, /already run/);
      expect(runs).toBe(1);
    },
  );

  it.each([
    ['a HEAD request', (http) => http.head('/prices')],
    ['a conditional request', (http) => http.get('/prices').set('If-None-Match', '*')],
  ])('%s does not leave later clients without a body', async (_, ask) => {
    const [a, b] = await start();
    await ask(a.http);
    await b.http.get('/prices').expect(200, '{"run":1}');
  });

  it('a key is the same bare and in quotes, and a missing or empty one gets 400', async () => {
    const [a, b] = await start();
    await a.post('/pay', String.raw`a"b\c`).expect('{"run":1}');
    await b.post('/pay', String.raw`"a\"b\\c"`).expect('{"run":1}');
    await b.post('/pay', 'x'.repeat(255)).expect('{"run":2}');
    await a.http.post('/pay').expect(400, /header\.idempotency-key/);
    for (const key of ['""', 'x'.repeat(2000)]) await a.post('/pay', key).expect(400);
  });

  it('a key that comes with another path, query or body gets 422, whatever the order of fields', async () => {
    const [a, b] = await start();
    await a.post('/pay?x=1&y=2').send({ to: 'ann', sum: 5 }).expect(201);
    await b.post('/pay?y=2&x=1').send({ sum: 5, to: 'ann' }).expect(201);
    await b
      .post('/pay?x=1&y=2')
      .send({ to: 'ann', sum: 6 })
      .expect(422, /IDEMPOTENCY_MISMATCH/);
    await b.post('/pay?x=1&y=3').send({ to: 'ann', sum: 5 }).expect(422);
    await b.post('/refund?x=1&y=2').send({ to: 'ann', sum: 5 }).expect(422);
    expect(runs).toBe(1);
  });

  it('the fingerprint can be a function or `false`, and a key without a header has none', async () => {
    const [a, b] = await start();
    for (const path of ['/sum', '/shared', '/webhook']) {
      const { text } = await a.post(path, path).send({ id: 7, sum: 5, attempt: 1 });
      await b.post(path, path).send({ id: 7, sum: 5, attempt: 2 }).expect(201, text);
    }
    await b.post('/sum', '/sum').send({ sum: 6 }).expect(422);
  });

  it("no user gets another's answer, however they choose their keys", async () => {
    const [a, b] = await start();
    await a.post('/mine', 'b:c').set('Authorization', 'a').expect('{"run":1}');
    await b.post('/mine', 'c').set('Authorization', 'a:b').expect('{"run":2}');
    await b.post('/mine', 'b:c').set('Authorization', 'z').expect('{"run":3}');
    // Nor by spelling out a whole record on a route whose key has no user.
    for (const name of await redis.server.client.keys('*:result:*')) {
      const { headers } = await b.post('/shared', name.split(':result:pay:')[1]).expect(201);
      expect(headers[REPLAYED]).toBeUndefined();
    }
    await b.post('/mine', 'b:c').set('Authorization', 'a').expect('{"run":1}');
  });

  it('a key without the user is refused for a signed-in user, unless it is `shared`', async () => {
    const [a, b] = await start();
    await a.post('/pay').expect(201);
    await b.post('/pay').set('Authorization', 'bob').expect(500);
    expect(logged(/Routes\.pay.*\{user\.id\}.*shared/)).toHaveLength(1);
    await a.post('/shared', 's').set('Authorization', 'ann').expect('{"run":2}');
    await b.post('/shared', 's').set('Authorization', 'bob').expect('{"run":2}');
  });
});

it('a handler that starts just after something else has answered runs to its end', async () => {
  const { http } = await startApp({ controllers: [Routes], providers: [Receipts] });
  await http.post('/answered').set('Idempotency-Key', 'k').expect(202);
  await eventually(() => expect(finished).toBe(1));
});

it("an error that is passed to Express's next() is not remembered", async () => {
  const { http } = await startApp({ controllers: [Routes], providers: [Receipts] });
  const post = () => http.post('/next').set('Idempotency-Key', 'k');
  during = () => runs === 1 && Promise.reject(new RequestTimeoutException());
  await post().expect(408);
  await post().expect(201, '{"run":2}');
  await post().expect(201, '{"run":2}').expect(REPLAYED, 'true');
});

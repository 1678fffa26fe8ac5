/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
// A replay is the first response, as it was sent.
import { Readable } from 'node:stream';
import fastifyCompress from '@fastify/compress';
import {
  Body,
  ClassSerializerInterceptor,
  Controller,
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
  UseInterceptors,
} from '@nestjs/common';
import { Exclude } from 'class-transformer';
import compression from 'compression';
import { Idempotent, Locked } from 'nestjs-locked';
import { from, map } from 'rxjs';
import { afterTest, complaints, eventually, gate, platforms, send, startApp, useRedis } from '../harness';
import { startProxy } from '../../support/network/proxy';
import { storedResults } from './helpers';
import { during, holdWork, REPLAYED, runs, startApi, work, workStarted } from './work';

const redis = useRedis();
const KEY = 'pay:{ip}:{header.idempotency-key}';

class Receipt {
  sum = 5;
  @Exclude() card = 'secret-card';
  _internal = 'internal';
}

let envelopes = 0;
const envelope: NestInterceptor = {
  intercept: (_, next) => next.handle().pipe(map((data) => ({ data, envelope: ++envelopes }))),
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
class Routes {
  constructor(private readonly receipts: Receipts) {}

  @Post('pay')
  @Idempotent(KEY)
  pay() {
    return work();
  }
  @Post('locked')
  @Locked('outer')
  @Idempotent(KEY)
  @Locked('inner')
  locked() {
    return work();
  }
  @Post('webhook')
  @Idempotent('webhook:{body.id}')
  webhook(@Body() _event: object) {
    return work();
  }
  @Post('entity')
  @UseInterceptors(ClassSerializerInterceptor)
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
  @Post('own')
  @Idempotent(KEY)
  async own(@Res() response) {
    const body = await work();
    await response.status(402).header('location', '/7').send(body);
  }
  @Post('next')
  @Idempotent(KEY)
  async next(@Res() response, @Next() next) {
    work().then((body) => response.send(body), next);
  }
  @Post('raw')
  @Idempotent(KEY)
  async raw(@Res() response) {
    const raw = response.raw ?? response;
    raw.writeHead(202, { 'Content-Type': 'text/csv' }).write('run,');
    raw.end(`${(await work()).run}`);
  }
  @Post('passthrough')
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
  const instance = (setup?: (app) => unknown, lock = redis.options) =>
    startApi({ platform, lock, controllers: [Routes], providers: [Receipts], setup });
  const start = async (setup?: (app) => unknown) => [await instance(setup), await instance(setup)];
  const answerOf = ({ status, text, headers }) => [status, text, headers['content-type'], headers.location];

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
    during(() => proxy.delay(100, 'requests'));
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

  it('a request that loses its lock is told, and its retry gets the value', async () => {
    const [a, b] = await start();
    during(async () => {
      const { key, signal } = a.locks.current();
      await b.locks.forceRelease(key);
      await eventually(() => expect(signal.aborted).toBe(true));
    });
    await a.post('/pay').expect(/LOCK_LOST/);
    await eventually(async () => expect(await storedResults(redis.server)).toHaveLength(1));
    await b.post('/pay').expect(201, '{"run":1}');
  });

  it('when the first client leaves, the work goes on and its retry gets the answer', async () => {
    const [a, b] = await start();
    const finish = holdWork();
    const first = a.connect('POST', '/webhook', { id: 7 });
    await workStarted();
    await first.leave();
    finish.open();
    await b.post('/webhook').send({ id: 7 }).expect(201, '{"run":1}').expect(REPLAYED, 'true');
  });

  it('a duplicate whose client has left never runs the work', async () => {
    const [a, b] = await start();
    const fail = gate();
    during(() => fail.then(() => Promise.reject(new RequestTimeoutException())));
    const first = send(a.post('/webhook').send({ id: 7 }).expect(408));
    await workStarted();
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
});

it("an error that is passed to Express's next() is not remembered", async () => {
  const { http } = await startApp({ controllers: [Routes], providers: [Receipts] });
  const post = () => http.post('/next').set('Idempotency-Key', 'k');
  during(() => runs === 1 && Promise.reject(new RequestTimeoutException()));
  await post().expect(408);
  await post().expect(201, '{"run":2}');
  await post().expect(201, '{"run":2}').expect(REPLAYED, 'true');
});

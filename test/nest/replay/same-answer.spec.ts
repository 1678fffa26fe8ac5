/* eslint-disable @typescript-eslint/no-unused-vars -- the fingerprints read these arguments */
import { join } from 'node:path';
import { Body, Controller, Post, Render, Res, UseGuards, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClientProxyFactory, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { Idempotent } from 'nestjs-locked';
import { defer, lastValueFrom, map, Observable, of, toArray } from 'rxjs';
import { host, reservePort } from '../../support/network/ports';
import { afterTest, complaints, logger, moduleOf, platforms, send, useRedis } from '../harness';
import { signIn } from './helpers';
import { holdWork, runs, startApi, work, workStarted } from './work';

const redis = useRedis();
const KEY = 'pay:{user.id}:{header.idempotency-key}';
const HEADERS = { link: '</orders/7>; rel="up"', 'content-location': '/payments/1', vary: 'Accept-Language' };

@Controller()
@UseGuards(signIn)
class Routes {
  @Post('observable')
  // Less than the 5 s for which a first run would wait for a response that never comes.
  @Idempotent('order:{body.id}', { wait: '4s' })
  observable(@Body() _order: object): Observable<object> {
    return defer(work);
  }
  @Post('orders/:id/pay')
  @Idempotent(KEY, { fingerprint: (body: { sum: number }) => body.sum })
  pay(@Body() _body: { sum: number }) {
    return work();
  }
  @Post('headers')
  @Idempotent(KEY)
  headers(@Res({ passthrough: true }) response) {
    for (const [name, value] of Object.entries(HEADERS)) response.header(name, value);
    return work();
  }
  @Post('links')
  @Idempotent(KEY)
  links(@Res({ passthrough: true }) response) {
    response.header('link', ['</1>; rel="prev"', '</3>; rel="next"']);
    return work();
  }
  @Post('reshaped')
  @UseInterceptors({
    intercept: (_, next) => next.handle().pipe(map(({ rows }) => ({ count: rows.length }))),
  })
  @Idempotent(KEY)
  async reshaped() {
    return { rows: [await work()] };
  }
  @Post('page')
  @Render('receipt')
  @Idempotent(KEY)
  async page() {
    return { receipt: await work() };
  }
  @Post('hasty')
  @Idempotent(KEY, { wait: 0 })
  hasty() {
    return work();
  }
}

const instance = (platform: (typeof platforms)[number], setup?: (app) => unknown) =>
  startApi({ platform, lock: redis.options, controllers: [Routes], setup }, { Authorization: 'ann' });

describe.each(platforms)('on %s', (platform) => {
  it('a route that returns an Observable gives its first result to a client that left and came back', async () => {
    const { connect, http } = await instance(platform);
    const finish = holdWork();
    const first = connect('POST', '/observable', { id: 7 });
    await workStarted();
    await first.leave();
    finish.open();
    await http.post('/observable').send({ id: 7 }).expect(201, { run: 1 });
  });

  it("a fingerprint of one's own does not let a key pay for another order's URL", async () => {
    const { post } = await instance(platform);
    await post('/orders/1/pay').send({ sum: 5, attempt: 1 }).expect(201, { run: 1 });
    await post('/orders/2/pay').send({ sum: 5 }).expect(422);
    await post('/orders/1/pay').send({ sum: 5, attempt: 2 }).expect(201, { run: 1 });
  });

  it('nor does one that gives nothing for this request', async () => {
    const { post } = await instance(platform);
    await post('/orders/1/pay').send({}).expect(201);
    await post('/orders/2/pay').send({}).expect(422);
    await post('/orders/1/pay').send({ sum: false }).expect(422);
  });

  it('Link, Content-Location and Vary are replayed', async () => {
    const { post } = await instance(platform);
    for (const _ of [1, 2]) expect((await post('/headers')).headers).toMatchObject(HEADERS);
    expect(runs).toBe(1);
  });

  it('several links are all replayed', async () => {
    const { post } = await instance(platform);
    for (const _ of [1, 2]) expect((await post('/links')).headers.link).toMatch(/"prev", ?<\/3>/);
  });

  it("a replay's Vary has what the handler set, and what CORS adds for this request", async () => {
    const a = await instance(platform);
    const b = await instance(platform, (app) => app.enableCors({ origin: true }));
    await a.post('/headers');
    const { headers } = await b.post('/headers').set('Origin', 'http://shop');
    expect(headers.vary.split(/, ?/).sort()).toEqual(['Accept-Language', 'Origin']);
  });

  it('a replay under an interceptor that reshapes the value logs nothing', async () => {
    const { post } = await instance(platform);
    for (const _ of [1, 2]) await post('/reshaped').expect(201, { count: 1 });
    expect([runs, complaints()]).toEqual([1, []]);
  });

  it('a duplicate that may not wait is told to come back in a second', async () => {
    const [a, b] = [await instance(platform), await instance(platform)];
    const finish = holdWork();
    const first = send(a.post('/hasty').expect(201));
    await workStarted();
    for (const { post } of [a, b]) await post('/hasty').expect(409).expect('Retry-After', '1');
    finish.open();
    await first;
  });
});

it('a replay of a rendered page logs nothing', async () => {
  const { post } = await instance('express', (app) =>
    app.setBaseViewsDir(join(__dirname, 'views')).setViewEngine('ejs'),
  );
  for (const _ of [1, 2])
    await post('/page').expect(201, '<p>Receipt 1</p>\n').expect('Content-Type', /html/);
  expect([runs, complaints()]).toEqual([1, []]);
});

describe('a message handler that emits 1, 2, 3', () => {
  @Controller()
  class Counter {
    @MessagePattern('declared')
    @Idempotent('count:{payload}')
    declared(@Payload() _id: string): Observable<number> {
      void work();
      return of(1, 2, 3);
    }
    @MessagePattern('promised')
    @Idempotent('count:{payload}')
    async promised(@Payload() _id: string) {
      void work();
      return of(1, 2, 3);
    }
  }

  it.each(['declared', 'promised'])(
    'gives its caller all, and a duplicate all or 410: %s',
    async (pattern) => {
      const { port, release } = await reservePort();
      afterTest(release);
      const address = { transport: Transport.TCP as const, options: { host, port } };
      const root = moduleOf({ lock: redis.options, controllers: [Counter] });
      const app = await NestFactory.createMicroservice(root, { ...address, logger });
      afterTest(() => app.close());
      await app.listen();
      const client = ClientProxyFactory.create(address);
      afterTest(() => client.close());
      const count = () => lastValueFrom(client.send(pattern, 'k').pipe(toArray())).catch(({ code }) => code);

      expect(await count()).toEqual([1, 2, 3]);
      expect([[1, 2, 3], 'RESULT_NOT_KEPT']).toContainEqual(await count());
      expect(runs).toBe(1);
    },
  );
});

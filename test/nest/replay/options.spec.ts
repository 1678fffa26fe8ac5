/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
import {
  Body,
  Controller,
  Delete,
  Get,
  HttpException,
  Injectable,
  Patch,
  Post,
  Put,
  Res,
  Sse,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { Idempotent, Locked, RateLimited } from 'nestjs-locked';
import { catchError, of, retry, throwError } from 'rxjs';
import { failureOf, gate, logged, platforms, send, startApp, startContext, useRedis } from '../harness';
import { signIn, storedResults } from './helpers';
import { during, REPLAYED, runs, startApi, work, workStarted } from './work';

const redis = useRedis();
const KEY = 'pay:{user.id}:{header.idempotency-key}';

let outcomes: any[];
beforeEach(() => void (outcomes = []));

const failWith = (status: number) => () => Promise.reject(new HttpException(`run ${runs}`, status));

function below500(outcome: { status: number }) {
  outcomes.push(outcome);
  return outcome.status < 500;
}

@Controller()
@UseGuards(signIn)
class Routes {
  @Post('optional')
  @Idempotent(KEY, { optional: true })
  optional() {
    return work();
  }
  @Post('kept')
  @Idempotent(KEY, { keepIf: below500 })
  kept() {
    return work();
  }
  @Post('mapped')
  @UseInterceptors({
    intercept: (_, next) =>
      next.handle().pipe(catchError(() => throwError(() => new HttpException(`run ${runs}`, 402)))),
  })
  @Idempotent(KEY, { keepIf: below500 })
  mapped() {
    return work();
  }
  @Post('retried')
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(retry(1)) })
  @Idempotent(KEY, { keepIf: below500, wait: '4s' })
  retried() {
    return work();
  }
  @Post('own-status')
  @Idempotent(KEY, { keepIf: below500 })
  async ownStatus(@Res() response) {
    const body = await work();
    response.status(body.run === 1 ? 503 : 402).send(body);
  }
  @Post('own-throws')
  @Idempotent(KEY, { keepIf: below500 })
  async ownThrows(@Res() response) {
    response.send(await work());
  }
  @Post('settled')
  @Idempotent(KEY, { keepIf: ({ value }: any) => value?.run > 1 })
  settled() {
    return work();
  }
  @Post('refused')
  @Idempotent(KEY, { keepIf: below500 })
  @RateLimited('calls', { limit: 1, per: '1h' })
  @Locked('account', { wait: 0 })
  refused() {
    return work();
  }
  @Post('careless')
  @Idempotent(KEY, { keepIf: ({ error }: any) => error.status < 500 })
  careless() {
    return work();
  }
}

@Controller('orders')
@UseGuards(signIn)
@Idempotent(KEY)
class Orders {
  @Post() post() {
    return work();
  }
  @Patch() patch() {
    return work();
  }
  @Get() get() {
    return work();
  }
  @Put() put() {
    return work();
  }
  @Delete() delete() {
    return work();
  }
  @Post('hook')
  @Idempotent('hook:{body.id}', { shared: true })
  hook(@Body() _event: object) {
    return work();
  }
  helper() {
    return 'at once';
  }
}

describe.each(platforms)('on %s', (platform) => {
  const start = () =>
    startApi({ platform, lock: redis.options, controllers: [Routes, Orders] }, { Authorization: 'ann' });

  describe('`optional`', () => {
    it('runs each request that has no key or an empty one, and stores nothing for it', async () => {
      const { post } = await start();
      for (const [index, key] of [null, null, '', ''].entries())
        await post('/optional', key).expect(201, { run: index + 1 });
      expect(await storedResults(redis.server)).toEqual([]);
    });

    it('replays a request that has a key, and refuses a key that is too long', async () => {
      const { post } = await start();
      await post('/optional').expect(201, { run: 1 });
      await post('/optional').expect(201, { run: 1 }).expect(REPLAYED, 'true');
      await post('/optional', 'x'.repeat(2000)).expect(400);
    });

    it('asks nothing of the user of a request that has no key', async () => {
      const { http } = await start();
      await http.post('/optional').expect(201, { run: 1 });
    });

    it('never drops the protection of a request that has a key, because its user is missing', async () => {
      const { http } = await start();
      for (const _ of [1, 2]) await http.post('/optional').set('Idempotency-Key', 'k');
      expect(runs).toBeLessThan(2);
    });
  });

  describe('`keepIf`', () => {
    it('replays an error that it keeps, byte for byte, also to a duplicate that waited', async () => {
      const [a, b] = [await start(), await start()];
      const decline = gate();
      during(() => decline.then(failWith(402)));
      const first = send(a.post('/kept'));
      await workStarted();
      const duplicates = [a, b].map(({ post }) => send(post('/kept').expect(402).expect(REPLAYED, 'true')));
      decline.open();
      for (const duplicate of duplicates) expect((await duplicate).text).toBe((await first).text);
      expect(outcomes).toEqual([{ value: undefined, error: expect.any(HttpException), status: 402 }]);
      expect(runs).toBe(1);
    });

    it('runs again after an error that it does not keep, and is given the value and status', async () => {
      const { post } = await start();
      during(() => (runs === 1 ? Promise.reject(new Error('The database is away')) : undefined));
      await post('/kept').expect(500);
      await post('/kept').expect(201, { run: 2 });
      await post('/kept').expect(201, { run: 2 });
      expect(outcomes).toEqual([
        { error: expect.any(Error), status: 500 },
        { value: { run: 2 }, status: 201 },
      ]);
    });

    it('judges an error by the status that was sent', async () => {
      const { post } = await start();
      during(() => Promise.reject(new Error('Declined')));
      const { text } = await post('/mapped').expect(402);
      await post('/mapped').expect(402, text).expect(REPLAYED, 'true');
      expect(runs).toBe(1);
    });

    it("lets an interceptor's second try run after an error that it does not keep, and after no other", async () => {
      const { post } = await start();
      during(() => runs === 1 && failWith(503)());
      for (const _ of [1, 2]) await post('/retried').expect(201, { run: 2 });
      during(failWith(402));
      for (const _ of [1, 2]) await post('/retried', 'other').expect(402, /run 3/);
    });

    it('judges what a handler sends through @Res()', async () => {
      const { post } = await start();
      await post('/own-status').expect(503, { run: 1 });
      await post('/own-status').expect(402, { run: 2 });
      await post('/own-status').expect(402, { run: 2 });
    });

    it('keeps the error of a handler that has @Res()', async () => {
      const { post } = await start();
      during(failWith(402));
      const { text } = await post('/own-throws').expect(402);
      await post('/own-throws').expect(402, text);
      expect(runs).toBe(1);
    });

    it('runs again after a value that it does not keep', async () => {
      const { post } = await start();
      for (const run of [1, 2, 2]) await post('/settled').expect(201, { run });
    });

    it('never sees a 409 or a 429 of our own', async () => {
      const { post, locks } = await start();
      const lock = await locks.acquire('account');
      await post('/refused').expect(409);
      await lock.release();
      await post('/refused').expect(201, { run: 1 });
      await post('/refused', 'other').expect(429);
      await locks.resetRateLimit('calls', { per: '1h' });
      await post('/refused', 'other').expect(201, { run: 2 });
      expect(outcomes.map(({ status }) => status)).toEqual([201, 201]);
    });

    it('that throws is logged, and work that has succeeded does not run again', async () => {
      const { post } = await start();
      await post('/careless').expect(201, { run: 1 });
      await post('/careless').expect(201, { run: 1 });
      expect(logged(/keepIf/)).toHaveLength(1);
    });
  });

  describe('on a controller', () => {
    it('covers POST and PATCH, and no other route or method', async () => {
      const { app, call } = await start();
      const replayed = {};
      for (const method of ['post', 'patch', 'get', 'put', 'delete']) {
        const answers = [await call(method, '/orders', method), await call(method, '/orders', method)];
        replayed[method] = answers[0].text === answers[1].text;
      }
      expect(replayed).toEqual({ post: true, patch: true, get: false, put: false, delete: false });
      await call('get', '/orders', null).expect(200);
      await call('post', '/orders', null).expect(400);
      expect(app.get(Orders).helper()).toBe('at once');
    });

    it('refuses a key that another of its routes has used', async () => {
      const { call } = await start();
      await call('post', '/orders').expect(201);
      await call('patch', '/orders').expect(422);
    });

    it("gives way to a route's own decorator", async () => {
      const { post } = await start();
      await post('/orders/hook', null).send({ id: 1 }).expect(201, { run: 1 });
      await post('/orders/hook').send({ id: 1 }).expect(201, { run: 1 });
      await post('/orders/hook').send({ id: 2 }).expect(201, { run: 2 });
    });
  });
});

it('a controller covers the routes that it inherits, and leaves their own class alone', async () => {
  @Controller('plain')
  @UseGuards(signIn)
  class Plain {
    @Post() post() {
      return work();
    }
  }
  @Controller('covered')
  @Idempotent(KEY)
  class Covered extends Plain {}
  const { http } = await startApp({ controllers: [Plain, Covered] });
  const post = (path: string) => http.post(path).set({ Authorization: 'ann', 'Idempotency-Key': 'k' });
  for (const run of [1, 1]) await post('/covered').expect(201, { run });
  for (const run of [2, 3]) await post('/plain').expect(201, { run });
});

it("Swagger shows an optional header as optional, and a controller's on the routes that it covers", async () => {
  let paths: any;
  const setup = (app) => ({ paths } = SwaggerModule.createDocument(app, new DocumentBuilder().build()));
  await startApp({ controllers: [Routes, Orders], setup });
  const required = ({ parameters }) => parameters.map((parameter) => parameter.required);
  const operations = [paths['/optional'].post, paths['/orders'].post, paths['/orders'].get];
  expect([...operations, paths['/orders/hook'].post].map(required)).toEqual([[false], [true], [], []]);
});

it('`optional` on a service runs each call whose argument is missing', async () => {
  @Injectable()
  class Payments {
    @Idempotent('pay:{0.requestId}', { optional: true })
    pay(_order: { requestId?: string }) {
      return work();
    }
    @Idempotent((requestId?: string) => requestId && `refund:${requestId}`, { optional: true })
    refund(_requestId?: string) {
      return work();
    }
  }
  const payments = (await startContext({ providers: [Payments] })).app.get(Payments);
  for (const requestId of [undefined, undefined, 'a', 'a']) await payments.pay({ requestId });
  for (const requestId of [undefined, undefined, 'a', 'a']) await payments.refund(requestId);
  expect(runs).toBe(6);
});

describe('start-up', () => {
  function startWith(...decorators: MethodDecorator[]) {
    class Payments {
      async pay() {
        return of(await work());
      }
    }
    const { prototype } = Payments;
    const plain = Object.getOwnPropertyDescriptor(prototype, 'pay');
    Object.defineProperty(prototype, 'pay', Reflect.decorate(decorators, prototype, 'pay', plain));
    Reflect.decorate([Controller(), UseGuards(signIn)], Payments);
    return startApp({ controllers: [Payments] });
  }
  const refusalOf = async (...decorators: any[]) => (await failureOf(startWith(...decorators))).message;

  it.each([
    '{header.idempotency-key}',
    'pay:{ header.X-Idempotency-Key }',
    'pay:{header.idempotency-key|hash}',
  ])("refuses the key %s, with which one client could get another's answer", async (key) => {
    const message = await refusalOf(Post(), Idempotent(key));
    for (const part of ['Payments.pay', '{request.', 'shared', 'deploy']) expect(message).toContain(part);
    await startWith(Post(), Idempotent(key, { shared: true }) as any);
  });

  it('refuses @Idempotent on an event stream', async () => {
    expect(await refusalOf(Sse(), Idempotent(KEY))).toMatch(/Payments\.pay.*@Sse|@Sse.*Payments\.pay/s);
  });

  it.each([
    ['keepIf', { keepIf: true }],
    ['optional', { optional: 'maybe' }],
    ['types', { types: ['Decimal'] }],
    ['types', { types: [{ type: class Money {}, store: String }] }],
  ])('names `%s` when it is %j', async (name, options: any) => {
    expect(await refusalOf(Post(), Idempotent(KEY, options))).toContain(name);
  });

  it('refuses @Idempotent on a class that has no route to cover', async () => {
    const start = async () => {
      @Injectable()
      @Idempotent('pay:{0}')
      class Payments {
        async pay(_id: number) {}
      }
      await startContext({ providers: [Payments] });
    };
    expect((await failureOf(start())).message).toMatch(/Payments/);
  });

  it('a key function on a signed-in route is told what it can do', async () => {
    const key = () => 'pay:ann';
    const { http } = await startWith(Post(), Idempotent(key) as any);
    await http.post('/').set('Authorization', 'ann').expect(500);
    expect(logged(/Payments\.pay.*function.*`shared: true`/s)).toHaveLength(1);
  });

  it('{request.x} says whose call it is, also on a signed-in route and with a key in quotes', async () => {
    const { http } = await startWith(Post(), Idempotent('{request.user.id}:{header.idempotency-key}') as any);
    const post = (user: string, key: string) =>
      http.post('/').set({ Authorization: user, 'Idempotency-Key': key });
    await post('ann', 'k').expect(201, { run: 1 });
    await post('bob', 'k').expect(201, { run: 2 });
    await post('ann', '"k"').expect(201, { run: 1 });
  });
});

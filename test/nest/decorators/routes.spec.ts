import { once } from 'node:events';
import { connect as connectHttp2 } from 'node:http2';
import {
  applyDecorators,
  CallHandler,
  Controller,
  ExecutionContext,
  Get,
  HttpCode,
  Injectable,
  NotFoundException,
  Param,
  ParseIntPipe,
  Post,
  RequestTimeoutException,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { Locked, LockInterceptor, LockService } from 'nestjs-locked';
import { raceWith, Subject, throwError, timeout } from 'rxjs';
import {
  afterTest,
  AppSpec,
  complaints,
  eventually,
  gate,
  platforms,
  send,
  startApp,
  useRedis,
} from '../harness';

const redis = useRedis();

describe.each(platforms)('a locked route on %s', (platform) => {
  const start = (spec: AppSpec) => startApp({ platform, lock: { ...redis.options, wait: '30s' }, ...spec });

  /** An orders controller whose handlers all stop at `finish`. */
  function orders(...outer: MethodDecorator[]) {
    const events: string[] = [];
    const finish = gate();
    const work = async (name: string) => {
      events.push(`${name} starts`);
      await finish;
      events.push(`${name} ends`);
      return { done: name };
    };
    @Controller('orders')
    class Orders {
      @Post(':id/pay')
      @Locked('order:{param.id}')
      @applyDecorators(...outer)
      async pay(@Param('id', ParseIntPipe) id: number) {
        return work(`pay ${id}`);
      }
    }
    @Controller('refunds')
    class Refunds {
      @Post(':order')
      @Locked('order:{param.order}')
      async refund(@Param('order') order: string) {
        return work(`refund ${order}`);
      }
    }
    return { events, finish, controllers: [Orders, Refunds] };
  }

  it('makes /orders/7 and /orders/007 take turns, and leaves other orders alone', async () => {
    const { events, finish, controllers } = orders();
    const { http, reaches } = await start({ controllers });
    const first = send(http.post('/orders/7/pay'));
    await reaches('order:7', 1);
    const second = send(http.post('/orders/007/pay'));
    await reaches('order:7', 1, 1);
    const other = send(http.post('/orders/8/pay'));
    await eventually(() => expect(events).toEqual(['pay 7 starts', 'pay 8 starts']));
    finish.open();
    const responses = await Promise.all([first, second, other]);
    expect(responses.map(({ status }) => status)).toEqual([201, 201, 201]);
    expect(events.filter((event) => event.includes('7'))).toEqual([
      'pay 7 starts',
      'pay 7 ends',
      'pay 7 starts',
      'pay 7 ends',
    ]);
  });

  it('refuses an invalid request without queueing for a lock', async () => {
    const { events, controllers } = orders();
    const { http, locks } = await start({ controllers });
    await using held = await locks.acquire(['order:7x', 'order:7', 'order:NaN']);
    await http.post('/orders/7x/pay').expect(400);
    expect(events).toEqual([]);
    expect(held.signal.aborted).toBe(false);
  });

  it('makes methods of different classes take turns on one key', async () => {
    const { events, finish, controllers } = orders();
    const { http, reaches } = await start({ controllers });
    const pay = send(http.post('/orders/7/pay'));
    await reaches('order:7', 1);
    const refund = send(http.post('/refunds/7'));
    await reaches('order:7', 1, 1);
    finish.open();
    await Promise.all([pay, refund]);
    expect(events).toEqual(['pay 7 starts', 'pay 7 ends', 'refund 7 starts', 'refund 7 ends']);
  });

  const giveUp = {
    intercept: (_: ExecutionContext, next: CallHandler) =>
      next.handle().pipe(timeout({ first: 50, with: () => throwError(() => new RequestTimeoutException()) })),
  };

  it('keeps the lock under running work after an outer interceptor has timed out', async () => {
    // The timer starts with the handler, so that a slow machine cannot time out the wait instead.
    const timedOut = new Subject<never>();
    const { events, finish, controllers } = orders();
    const outer = {
      intercept: (context: ExecutionContext, next: CallHandler) =>
        context.getHandler().name === 'pay' ? next.handle().pipe(raceWith(timedOut)) : next.handle(),
    };
    const { http, reaches } = await start({ controllers, setup: (app) => app.useGlobalInterceptors(outer) });
    const pay = send(http.post('/orders/7/pay'));
    await eventually(() => expect(events).toEqual(['pay 7 starts']));
    timedOut.error(new RequestTimeoutException());
    expect((await pay).status).toBe(408);
    const refund = send(http.post('/refunds/7'));
    await reaches('order:7', 1, 1);
    finish.open();
    expect((await refund).status).toBe(201);
    expect(events).toEqual(['pay 7 starts', 'pay 7 ends', 'refund 7 starts', 'refund 7 ends']);
  });

  it('never runs a queued request that an outer interceptor has timed out', async () => {
    const { events, controllers } = orders();
    const { http, locks, reaches } = await start({
      controllers,
      setup: (app) => app.useGlobalInterceptors(giveUp),
    });
    const held = await locks.acquire('order:7');
    await http.post('/orders/7/pay').expect(408);
    await reaches('order:7', 1, 0);
    await held.release();
    await locks.withLock('order:7', async () => {});
    expect(events).toEqual([]);
  });

  it.each([
    ['with no body', undefined],
    ['with a body', { amount: 5 }],
  ])('gives up the place of a client that leaves the queue, %s', async (_, body) => {
    const { events, finish, controllers } = orders();
    const { http, locks, reaches, connect } = await start({ controllers });
    const held = await locks.acquire('order:7');
    const leaver = connect('POST', '/orders/7/pay', body);
    await reaches('order:7', 1, 1);
    const stayer = send(http.post('/refunds/7').send(body));
    await reaches('order:7', 1, 2);
    await leaver.leave();
    await reaches('order:7', 1, 1);
    finish.open();
    await held.release();
    expect((await stayer).status).toBe(201);
    expect(events).toEqual(['refund 7 starts', 'refund 7 ends']);
    expect(complaints()).toEqual([]);
  });

  it('does not queue for a client that left while a guard ran', async () => {
    const [guarding, admit] = [gate(), gate()];
    const guard = { canActivate: () => (guarding.open(), admit.then(() => true)) };
    const { events, finish, controllers } = orders(UseGuards(guard));
    const { http, locks, reaches, connect } = await start({ controllers });
    const held = await locks.acquire('order:7');
    const leaver = connect('POST', '/orders/7/pay');
    await guarding;
    await leaver.leave();
    admit.open();
    const stayer = send(http.post('/refunds/7'));
    await reaches('order:7', 1, 1);
    finish.open();
    await held.release();
    await stayer;
    expect(events).toEqual(['refund 7 starts', 'refund 7 ends']);
  });

  it('finishes the work, and locked services that it calls, after the client has left', async () => {
    const events: string[] = [];
    const proceed = gate();
    @Injectable()
    class Ledger {
      constructor(private readonly locks: LockService) {}
      @Locked('ledger')
      async book() {
        events.push(`booked under ${this.locks.current().key}`);
      }
    }
    @Controller()
    class Checkout {
      constructor(
        private readonly ledger: Ledger,
        private readonly locks: LockService,
      ) {}
      @Post('pay')
      @Locked('order')
      async pay() {
        events.push('started');
        await proceed;
        await this.ledger.book();
        events.push(`ended, signal fired: ${this.locks.current().signal.aborted}`);
      }
    }
    const { locks, reaches, connect } = await start({ controllers: [Checkout], providers: [Ledger] });
    const ledger = await locks.acquire('ledger');
    const caller = connect('POST', '/pay');
    await eventually(() => expect(events).toEqual(['started']));
    await caller.leave();
    proceed.open();
    await reaches('ledger', 1, 1);
    await reaches('order', 1);
    await ledger.release();
    await reaches('order', 0);
    expect(events).toEqual(['started', 'booked under ledger', 'ended, signal fired: false']);
  });

  it.each(['book', 'pay'])('does not cancel a nested call of the route method %s', async (inner) => {
    const events: string[] = [];
    @Controller()
    class Checkout {
      @Post('pay')
      @Locked((key?: string) => key ?? 'order')
      async pay(key?: string) {
        if (!key) await this[inner]('ledger');
        events.push(key ? 'booked' : 'paid');
      }
      @Post('book')
      @Locked('ledger')
      async book() {
        events.push('booked');
      }
    }
    const { locks, reaches, connect } = await start({ controllers: [Checkout] });
    const ledger = await locks.acquire('ledger');
    const caller = connect('POST', '/pay');
    await reaches('ledger', 1, 1);
    await caller.leave();
    await ledger.release();
    await reaches('order', 0);
    expect(events).toEqual(['booked', 'paid']);
  });

  it('cancels only the request whose client left, when pipes let a later one overtake it', async () => {
    const served: string[] = [];
    const [piping, slowPipe] = [gate(), gate()];
    const pipe = {
      transform: async (name: string) => (name === 'slow' && (piping.open(), await slowPipe), name),
    };
    @Controller()
    class Queue {
      @Post(':name')
      @Locked('queue')
      async serve(@Param('name', pipe) name: string) {
        served.push(name);
      }
    }
    const { http, locks, reaches, connect } = await start({ controllers: [Queue] });
    const held = await locks.acquire('queue');
    const slow = connect('POST', '/slow');
    await piping;
    const quick = send(http.post('/quick'));
    await reaches('queue', 1, 1);
    slowPipe.open();
    await reaches('queue', 1, 2);
    await slow.leave();
    await reaches('queue', 1, 1);
    await held.release();
    expect((await quick).status).toBe(201);
    expect(served).toEqual(['quick']);
  });

  it('releases before it answers: 50 requests in a row on a wait: 0 route all succeed', async () => {
    @Controller()
    class Probe {
      @Get('testLock')
      @Locked('lockKey', { wait: 0 })
      async test() {
        return 'ok';
      }
    }
    // Two instances, since one connection would put the release ahead of the next claim anyway.
    const instances = [await start({ controllers: [Probe] }), await start({ controllers: [Probe] })];
    const statuses = [];
    for (let i = 0; i < 50; i++) statuses.push((await instances[i % 2].http.get('/testLock')).status);
    expect(statuses).toEqual(Array(50).fill(200));
  });

  it("passes on the handler's own exception and frees the lock", async () => {
    @Controller()
    class Missing {
      @Get()
      @Locked('order')
      async find() {
        throw new NotFoundException('No such order');
      }
    }
    const { http, isFree } = await start({ controllers: [Missing] });
    const response = await http.get('/').expect(404, new NotFoundException('No such order').getResponse());
    expect(response.headers['retry-after']).toBeUndefined();
    expect(await isFree('order')).toBe(true);
  });

  it('works above and below @Post, @HttpCode and @UseGuards', async () => {
    const guard = { canActivate: (context) => context.switchToHttp().getRequest().headers.user === 'ann' };
    @Controller()
    class Stacked {
      constructor(private readonly locks: LockService) {}
      @Locked('above:{param.id}')
      @Post('above/:id')
      @HttpCode(202)
      @UseGuards(guard)
      async above(@Param('id') id: string) {
        return { id, key: this.locks.current().key };
      }
      @Post('below/:id')
      @HttpCode(202)
      @UseGuards(guard)
      @Locked('below:{param.id}')
      async below(@Param('id') id: string) {
        return { id, key: this.locks.current().key };
      }
    }
    const { http } = await start({ controllers: [Stacked] });
    for (const place of ['above', 'below']) {
      await http.post(`/${place}/1`).expect(403);
      await http
        .post(`/${place}/1`)
        .set('user', 'ann')
        .expect(202, { id: '1', key: `${place}:1` });
    }
  });

  it('takes LockInterceptor by hand, which adds Retry-After to its other routes', async () => {
    @Controller()
    @UseInterceptors(LockInterceptor)
    class Mixed {
      @Get('locked')
      @Locked('key', { wait: 0 })
      async locked() {
        return 'locked';
      }
      @Get('calls')
      calls() {
        return this.locked();
      }
      @Get('plain')
      plain() {
        return 'plain';
      }
    }
    const { app, http, locks } = await start({ controllers: [Mixed] });
    expect(app.get(LockInterceptor)).toBeInstanceOf(LockInterceptor);
    await http.get('/locked').expect(200, 'locked');
    await locks.acquire('key', { renew: false });
    await http.get('/locked').expect(409).expect('retry-after', /^\d+$/);
    await http.get('/plain').expect(200, 'plain');
    await http.get('/calls').expect(409).expect('retry-after', /^\d+$/);
  });
});

it('never runs the request of an HTTP/2 client that left, before or in the queue', async () => {
  const served: string[] = [];
  const [piping, slowPipe] = [gate(), gate()];
  const pipe = {
    transform: async (name: string) => (name === 'early' && (piping.open(), await slowPipe), name),
  };
  @Controller()
  class Queue {
    @Get(':name')
    @Locked('queue', { wait: '30s' })
    async serve(@Param('name', pipe) name: string) {
      served.push(name);
    }
  }
  const spec = {
    platform: 'fastify',
    fastify: { http2: true },
    lock: redis.options,
    controllers: [Queue],
  } as AppSpec;
  const { url, locks, reaches } = await startApp(spec);
  const session = connectHttp2(url);
  afterTest(() => session.destroy());
  const held = await locks.acquire('queue');
  const [early, queued] = ['/early', '/queued'].map((path) => session.request({ ':path': path }));
  await Promise.all([piping, reaches('queue', 1, 1)]);
  early.destroy();
  queued.destroy();
  await reaches('queue', 1, 0);
  slowPipe.open();
  const answered = once(session.request({ ':path': '/stays' }), 'response');
  await reaches('queue', 1, 1);
  await held.release();
  await answered;
  expect(served).toEqual(['stays']);
});

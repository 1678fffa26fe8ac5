// A transaction that is opened around @Idempotent, by a decorator or an interceptor.
import { ApolloDriver } from '@nestjs/apollo';
import { Controller, Get, Injectable, NestInterceptor, Post, Scope, UseInterceptors } from '@nestjs/common';
import { APP_INTERCEPTOR, LazyModuleLoader, NestFactory } from '@nestjs/core';
import { GraphQLModule, Mutation, Query, Resolver } from '@nestjs/graphql';
import { ClientProxyFactory, MessagePattern, Transport } from '@nestjs/microservices';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { Idempotent, Locked, LockLostError, LockService, ResultNotKeptError } from 'nestjs-locked';
import {
  concatMap,
  concatWith,
  defer,
  firstValueFrom,
  from,
  ignoreElements,
  lastValueFrom,
  Observable,
  merge,
  NEVER,
  of,
  race,
  retry,
  startWith,
  toArray,
} from 'rxjs';
import { io } from 'socket.io-client';
import { around } from '../around';
import { afterTest, eventually, failureOf, gate, logger, moduleOf } from '../harness';
import { AppSpec, startApp, startContext, useRedis } from '../harness';
import { host, reservePort } from '../../support/network/ports';
import { storedResults } from '../replay/helpers';

const redis = useRedis();
const REFUSED = new Error('The commit was refused');
const refuse = () => Promise.reject(REFUSED);
let runs: number;
let during: () => unknown;
let commit: () => unknown;
beforeEach(() => {
  runs = 0;
  during = commit = () => {};
});

async function work() {
  const run = ++runs;
  await during();
  return { run };
}

const committed = async <T>(value: T) => (await commit(), value);
const transactional = around(async (proceed, args) => committed(await proceed(...args)));
const transaction: NestInterceptor = { intercept: (_, next) => next.handle().pipe(concatMap(committed)) };

/** As MikroORM's decorators are. */
const keepsNoMetadata: MethodDecorator = (_prototype, _name, descriptor: PropertyDescriptor) => {
  const original = descriptor.value;
  descriptor.value = async function (...args: unknown[]) {
    return committed(await original.apply(this, args));
  };
};

const loseLock = (locks: LockService) => async () => {
  const { key, signal } = locks.current();
  await locks.forceRelease(key);
  await eventually(() => expect(signal.aborted).toBe(true));
};

async function startMicroservice(spec: AppSpec) {
  const { port, release } = await reservePort();
  afterTest(release);
  const address = { transport: Transport.TCP as const, options: { host, port } };
  const app = await NestFactory.createMicroservice(moduleOf({ lock: redis.options, ...spec }), {
    ...address,
    logger,
  });
  afterTest(() => app.close());
  spec.setup?.(app as any);
  await app.listen();
  const client = ClientProxyFactory.create(address);
  afterTest(() => client.close());
  const ask = (pattern: string) => lastValueFrom(client.send(pattern, {}), { defaultValue: undefined });
  return { ask, locks: app.get(LockService) };
}

describe('a decorator above it', () => {
  @Injectable()
  class Payments {
    @transactional
    @Idempotent('pay')
    async pay() {
      return work();
    }
    @keepsNoMetadata
    @Idempotent('pay')
    async payBare() {
      return work();
    }
    @Locked('order', { wait: '30s' })
    @transactional
    @Idempotent('pay')
    async payLocked() {
      return work();
    }
    @around((proceed) => proceed().pipe(concatMap(committed)))
    @Idempotent('pay')
    payStream(): Observable<object> {
      return defer(work);
    }
    @around((proceed) => proceed().catch(() => proceed()))
    @transactional
    @Idempotent('pay')
    async payOrRetry() {
      return work();
    }
    @around((proceed) => Promise.race([proceed(), Promise.resolve(commit()).then(refuse)]))
    @Idempotent('pay')
    async payInTime() {
      return work();
    }
    @around((proceed) => (void proceed(), Promise.resolve(commit()).then(() => proceed())))
    @Idempotent('pay')
    async payOrTryAgain() {
      return work();
    }
    @around((proceed) => from(proceed()))
    @Locked('order')
    async payEagerly(): Promise<any> {
      return work();
    }
    @around(async (proceed) => Object.assign(await proceed(), { seen: ++runs }))
    @Idempotent('pay')
    async payAndMark() {
      return work();
    }
    @around(async (proceed) => Object.keys(await proceed()))
    @Idempotent('pay')
    async fieldsOfPayment() {
      return work();
    }
    @around((proceed, args) => proceed(...args))
    @Idempotent('pay')
    undeclared(...args: unknown[]): any {
      return of(args);
    }
    @around((proceed) => merge(proceed(), NEVER))
    @Idempotent('pay')
    payEndlessly(): Observable<object> {
      return defer(work);
    }
    @transactional
    @Idempotent('part:{0}')
    async payParts(parts: number) {
      if (parts > 1) await this.payParts(parts - 1);
      return work();
    }
  }
  async function start() {
    const { app, locks, isFree } = await startContext({ lock: redis.options, providers: [Payments] });
    const payments = app.get(Payments);
    const call = (name: string) => {
      const result = payments[name]();
      return result instanceof Observable ? firstValueFrom(result) : result;
    };
    return { payments, call, locks, isFree };
  }

  describe.each(['pay', 'payBare', 'payLocked', 'payStream'])('%s', (name) => {
    it('the caller is answered once the result is stored and the lock released', async () => {
      const { call, isFree } = await start();
      expect([await call(name), await isFree('idempotent:pay')]).toEqual([{ run: 1 }, true]);
    });

    it('a duplicate waits for the commit', async () => {
      const [a, b] = [await start(), await start()];
      const [committing, finish] = [gate(), gate()];
      commit = () => (committing.open(), finish);
      const first = a.call(name);
      await committing;
      const duplicate = b.call(name);
      expect([await storedResults(redis.server), await a.isFree('idempotent:pay')]).toEqual([[], false]);
      finish.open();
      expect([await first, await duplicate]).toEqual([{ run: 1 }, { run: 1 }]);
    });

    it('a failed commit is not replayed as a success', async () => {
      const [a, b] = [await start(), await start()];
      commit = refuse;
      expect(await failureOf(a.call(name))).toBe(REFUSED);
      commit = () => {};
      expect(await failureOf(b.call(name))).toBeInstanceOf(ResultNotKeptError);
      expect(runs).toBe(1);
    });
  });

  it('a lost lock keeps it from committing, and is not replayed as a success', async () => {
    const { payments, locks } = await start();
    during = loseLock(locks);
    commit = jest.fn();
    expect(await failureOf(payments.pay())).toBeInstanceOf(LockLostError);
    await eventually(async () => expect(await storedResults(redis.server)).toHaveLength(1));
    expect(await failureOf(payments.pay())).toBeInstanceOf(ResultNotKeptError);
    expect(commit).not.toHaveBeenCalled();
  });

  it('a second try after a failed commit does not wait for the first, nor gets its value', async () => {
    const { payments } = await start();
    commit = jest.fn().mockImplementationOnce(refuse);
    expect(await failureOf(payments.payOrRetry())).toBeInstanceOf(ResultNotKeptError);
  });

  it('a second try after work that threw has its own commit watched', async () => {
    const { payments } = await start();
    during = jest.fn().mockImplementationOnce(refuse);
    commit = jest.fn().mockImplementationOnce(refuse);
    expect(await failureOf(payments.payOrRetry())).toBe(REFUSED);
    expect(await failureOf(payments.pay())).toBeInstanceOf(ResultNotKeptError);
    expect(runs).toBe(2);
  });

  it('after a timeout the work goes on, and its result is remembered', async () => {
    const { payments } = await start();
    const [working, finish] = [gate(), gate()];
    during = () => (working.open(), finish);
    commit = () => working;
    expect(await failureOf(payments.payInTime())).toBe(REFUSED);
    finish.open();
    expect(await payments.pay()).toEqual({ run: 1 });
  });

  it('a second try during the work gets the result of the first', async () => {
    const { payments, locks } = await start();
    const working = gate();
    // The work lasts until the second try has read that there is no result yet.
    during = async () => (working.open(), await locks.inspect('pay'), locks.inspect('pay'));
    commit = () => working;
    expect(await payments.payOrTryAgain()).toEqual({ run: 1 });
  });

  it('keeps no lock for a stream of its own that nobody subscribes to', async () => {
    const { payments, isFree } = await start();
    const working = gate();
    during = working.open;
    void payments.payEagerly();
    await working;
    await eventually(async () => expect(await isFree('order')).toBe(true));
  });

  it('keeps no lock that it takes itself', async () => {
    const { payments, locks, isFree } = await start();
    commit = jest.fn(() => locks.withLock('audit', () => {}).then(() => isFree('audit')));
    await payments.pay();
    expect(await (commit as jest.Mock).mock.results[0].value).toBe(true);
  });

  it('what it does to the value is not remembered', async () => {
    const { payments } = await start();
    expect(await payments.payAndMark()).toEqual({ run: 1, seen: 2 });
    expect(await payments.fieldsOfPayment()).toEqual(['run']);
  });

  it('the method gets only its arguments, and one with no declared type still gives a stream', async () => {
    const { payments } = await start();
    expect(await lastValueFrom(payments.undeclared('a'))).toEqual(['a']);
  });

  it('a call that the method makes has a commit of its own', async () => {
    const { payments } = await start();
    commit = jest
      .fn()
      .mockImplementationOnce(() => {})
      .mockImplementationOnce(refuse);
    expect(await failureOf(payments.payParts(2))).toBe(REFUSED);
    expect(await payments.payParts(1)).toEqual({ run: 1 });
  });

  it('a subscriber that leaves during the commit gets the result on its retry', async () => {
    const { payments } = await start();
    const [committing, finish] = [gate(), gate()];
    commit = () => (committing.open(), finish);
    const subscription = payments.payStream().subscribe();
    await committing;
    subscription.unsubscribe();
    finish.open();
    expect(await payments.pay()).toEqual({ run: 1 });
  });

  it('each subscription has its commit watched', async () => {
    const { payments } = await start();
    during = jest.fn().mockImplementationOnce(refuse);
    commit = jest.fn().mockImplementationOnce(refuse);
    expect(await failureOf(lastValueFrom(payments.payStream().pipe(retry(1))))).toBe(REFUSED);
    expect(await failureOf(payments.pay())).toBeInstanceOf(ResultNotKeptError);
  });

  it('a stream that has emitted and never ends counts as a success', async () => {
    const { payments, call } = await start();
    expect([await call('payEndlessly'), await payments.pay()]).toEqual([{ run: 1 }, { run: 1 }]);
  });

  it('keeps what it offers on the method', async () => {
    const clear = () => {};
    class Cached {
      @((_prototype, _name, descriptor) => void Object.assign(descriptor.value, { clear }))
      @transactional
      @Idempotent('pay')
      async pay() {}
    }
    expect((await start()).locks.bind(new Cached()).pay).toHaveProperty('clear', clear);
  });

  it('is watched in a module that is loaded later', async () => {
    const { app } = await startContext();
    class Later {
      @transactional
      @Idempotent('pay')
      async pay() {}
    }
    const loaded = await app.get(LazyModuleLoader).load(() => ({ module: class {}, providers: [Later] }));
    commit = jest.fn().mockImplementationOnce(refuse);
    expect(await failureOf(loaded.get(Later).pay())).toBe(REFUSED);
    expect(await failureOf(loaded.get(Later).pay())).toBeInstanceOf(ResultNotKeptError);
  });

  it('is watched on an instance that is bound by hand', async () => {
    class ByHand {
      @transactional
      @Idempotent('pay')
      async pay() {}
    }
    const byHand = (await start()).locks.bind(new ByHand());
    commit = jest.fn().mockImplementationOnce(refuse);
    expect(await failureOf(byHand.pay())).toBe(REFUSED);
    expect(await failureOf(byHand.pay())).toBeInstanceOf(ResultNotKeptError);
  });
});

describe.each(['method', 'class', 'module', 'scoped', 'application'])('an interceptor of the %s', (place) => {
  const on = (here: string): any => (here === place ? UseInterceptors(transaction) : () => {});
  const scope = place === 'scoped' ? Scope.REQUEST : Scope.DEFAULT;
  const providers = ['module', 'scoped'].includes(place)
    ? [{ provide: APP_INTERCEPTOR, scope, useFactory: () => transaction }]
    : [];
  const setup = (app) => place === 'application' && app.useGlobalInterceptors(transaction);

  async function overRpc() {
    @Controller()
    @on('class')
    class Payments {
      @MessagePattern('pay')
      @Idempotent('pay')
      @on('method')
      async pay() {
        return work();
      }
    }
    const { ask, locks } = await startMicroservice({ controllers: [Payments], providers, setup });
    const pay = () =>
      ask('pay').then(
        ({ run }) => run,
        ({ code }) => code,
      );
    return { pay, locks };
  }

  async function overGraphql() {
    @Resolver()
    @on('class')
    class Payments {
      @Query(() => String)
      ping() {
        return 'pong';
      }
      @Mutation(() => Number)
      @on('method')
      @Idempotent('pay')
      async pay() {
        return (await work()).run;
      }
    }
    const imports = [
      GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false }),
    ];
    const { http, locks } = await startApp({
      lock: redis.options,
      imports,
      providers: [Payments, ...providers],
      setup,
    });
    const pay = async () => {
      const { data, errors } = (await http.post('/graphql').send({ query: 'mutation { pay }' })).body;
      return data?.pay ?? errors[0].extensions.code;
    };
    return { pay, locks };
  }

  async function overHttp() {
    @Controller()
    @on('class')
    class Payments {
      @Post()
      @on('method')
      @Idempotent('pay')
      async pay() {
        return work();
      }
    }
    const { http, locks } = await startApp({
      lock: redis.options,
      controllers: [Payments],
      providers,
      setup,
    });
    return { pay: () => http.post('/').then(({ body }) => body.run ?? body.code), locks };
  }

  describe.each([
    ['messages', overRpc],
    ['GraphQL', overGraphql],
    ['a route', overHttp],
  ])('on %s', (_, start) => {
    it('a committed call is replayed', async () => {
      const { pay } = await start();
      expect([await pay(), await pay()]).toEqual([1, 1]);
    });

    it('a failed commit is not replayed as a success', async () => {
      const { pay } = await start();
      commit = jest.fn().mockImplementationOnce(refuse);
      expect(await pay()).not.toBe(1);
      expect([await pay(), runs]).toEqual(['RESULT_NOT_KEPT', 1]);
    });

    it('nor is a call that a lost lock kept from committing', async () => {
      const { pay, locks } = await start();
      during = loseLock(locks);
      expect(await pay()).toBe('LOCK_LOST');
      await eventually(async () => expect(await storedResults(redis.server)).toHaveLength(1));
      expect([await pay(), runs]).toEqual(['RESULT_NOT_KEPT', 1]);
    });
  });
});

describe.each(['route', 'message'])('on a %s that an interceptor times out during the work', (kind) => {
  async function start() {
    const [working, finish] = [gate(), gate()];
    during = () => (working.open(), finish);
    let impatient = true;
    const timeUp = () => ((impatient = false), working.then(refuse));
    @Controller()
    class Payments {
      @(kind === 'route' ? Post() : MessagePattern('pay'))
      @UseInterceptors({
        intercept: (_, next) => (impatient ? race(next.handle(), timeUp()) : next.handle()),
      })
      @transactional
      @Idempotent('pay')
      async pay() {
        return work();
      }
    }
    const spec = { lock: redis.options, controllers: [Payments] };
    const { http, ask }: any = await (kind === 'route' ? startApp(spec) : startMicroservice(spec));
    const pay = () => http?.post('/').then(({ body }) => body) ?? ask('pay').catch((error) => error);
    expect(await pay()).not.toHaveProperty('run');
    finish.open();
    return pay;
  }

  it("a decorator's commit is replayed", async () => {
    expect(await (await start())()).toEqual({ run: 1 });
  });

  it("a decorator's failed commit is not replayed as a success", async () => {
    commit = jest.fn().mockImplementationOnce(refuse);
    expect(await (await start())()).toMatchObject({ code: 'RESULT_NOT_KEPT' });
  });
});

it("a socket that closes during the work does not cost it an interceptor's commit", async () => {
  @WebSocketGateway()
  class Payments {
    left = gate();
    handleDisconnect() {
      this.left.open();
    }
    @SubscribeMessage('pay')
    @UseInterceptors(transaction)
    @Idempotent('pay')
    async pay() {
      return work();
    }
  }
  const { app, url } = await startApp({ lock: redis.options, providers: [Payments] });
  const socket = io(url, { transports: ['websocket'] });
  afterTest(() => socket.close());
  during = () => (socket.close(), app.get(Payments).left.then(() => new Promise(setImmediate)));
  commit = jest.fn();
  socket.emit('pay');
  await eventually(async () => expect(await storedResults(redis.server)).toHaveLength(1));
  expect(commit).toHaveBeenCalledTimes(1);
});

it('on a message handler, a decorator sees only the arguments, and need not keep metadata', async () => {
  const counts = [];
  @Controller()
  class Payments {
    @MessagePattern('pay')
    @around((proceed, args) => (counts.push(args.length), proceed(...args)))
    @Idempotent('pay')
    async pay() {}
    @MessagePattern('refund')
    @UseInterceptors({ intercept: (_, next) => next.handle().pipe(concatMap(() => runs++ || refuse())) })
    @keepsNoMetadata
    @Idempotent('refund')
    async refund() {}
  }
  const { ask } = await startMicroservice({ controllers: [Payments] });
  await ask('pay');
  expect(counts).toEqual([1]);
  await failureOf(ask('refund'));
  await failureOf(ask('refund'));
  expect(runs).toBe(1);
});

it('what a stream emits before the method has returned is not held back', async () => {
  @Injectable()
  class Payments {
    @around((proceed) => proceed().pipe(startWith('accepted')))
    @Idempotent('pay')
    pay(): Observable<unknown> {
      return defer(work);
    }
  }
  const { app } = await startContext({ providers: [Payments] });
  const accepted = gate();
  during = () => accepted;
  const seen = app
    .get(Payments)
    .pay()
    .pipe(
      concatMap(async (value) => (accepted.open(), value)),
      toArray(),
    );
  expect(await lastValueFrom(seen)).toEqual(['accepted', { run: 1 }]);
});

it('an application with no global interceptor gets none from us', async () => {
  @Controller()
  class Payments {
    @Post()
    @Idempotent('pay')
    async pay() {}
    @Get()
    stack() {
      return new Error().stack;
    }
  }
  const isIntercepted = async (setup) => {
    const { http } = await startApp({ controllers: [Payments], setup });
    return /rxjs|nextFn/.test((await http.get('/')).text);
  };
  expect(await isIntercepted((app) => app.useGlobalInterceptors(transaction))).toBe(true);
  expect(await isIntercepted(() => {})).toBe(false);
});

it("on a microservice, a lock lasts until a global interceptor's commit, although a timeout has answered", async () => {
  const [working, finish, committing, mayCommit] = [gate(), gate(), gate(), gate()];
  during = () => (working.open(), finish);
  commit = () => (committing.open(), mayCommit);
  @Controller()
  class Wallets {
    @MessagePattern('debit')
    @Locked('wallet')
    async debit() {
      return work();
    }
  }
  const timeout = { intercept: (_, next) => race(next.handle(), working.then(refuse)) };
  const setup = (app) => app.useGlobalInterceptors(timeout, transaction);
  const { ask, locks } = await startMicroservice({ controllers: [Wallets], setup });
  const holders = async () => (await locks.inspect('wallet')).holders.length;
  await failureOf(ask('debit'));
  finish.open();
  await committing;
  expect(await holders()).toBe(1);
  mayCommit.open();
  await eventually(async () => expect(await holders()).toBe(0));
});

it('after a timeout, a commit that follows the value and fails leaves no success to replay', async () => {
  const [working, finish] = [gate(), gate()];
  during = () => (working.open(), finish);
  commit = jest.fn().mockImplementationOnce(() => new Promise(setImmediate).then(refuse));
  let timeouts = 1;
  const timeout = {
    intercept: (_, next) => (timeouts-- > 0 ? race(next.handle(), working.then(refuse)) : next.handle()),
  };
  const commitsLast = {
    intercept: (_, next) =>
      next.handle().pipe(concatWith(defer(async () => commit()).pipe(ignoreElements()))),
  };
  @Controller()
  class Payments {
    @Post()
    @UseInterceptors(timeout, commitsLast)
    @Idempotent('payment')
    async pay() {
      return work();
    }
  }
  const { http } = await startApp({ controllers: [Payments], lock: redis.options });
  expect((await http.post('/')).status).toBe(500);
  finish.open();
  expect((await http.post('/')).status).toBe(410);
});

/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { ApolloDriver } from '@nestjs/apollo';
import { BullModule, Processor, WorkerHost } from '@nestjs/bullmq';
import { ClassSerializerInterceptor, Controller, Post, UseGuards, UseInterceptors } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Args, GraphQLModule, Mutation, Query, Resolver } from '@nestjs/graphql';
import { ClientProxyFactory, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { Job, Queue } from 'bullmq';
import { Exclude } from 'class-transformer';
import { Idempotent, LockDeadlockError, LockEvent, ResultNotKeptError } from 'nestjs-locked';
import { instrumentLocks } from 'nestjs-locked/otel';
import { lastValueFrom, merge } from 'rxjs';
import { around } from '../around';
import {
  afterTest,
  eventually,
  failureOf,
  gate,
  logged,
  logger,
  moduleOf,
  platforms,
  startApp,
  startContext,
  useRedis,
} from '../harness';
import { host, reservePort } from '../../support/network/ports';
import { signIn, storedResults } from './helpers';

const redis = useRedis();
const twice = async <T>(start: () => Promise<T>) => [await start(), await start()];
let runs: number;
beforeEach(() => void (runs = 0));

class Receipt {
  run = ++runs;
  @Exclude() cvc = 'secret';
  card = '4242';
}

describe.each(platforms)('over GraphQL on %s', (platform) => {
  @Resolver()
  @UseGuards(signIn)
  class Orders {
    @Query(() => String)
    ping() {
      return 'pong';
    }
    @Mutation(() => String)
    @Idempotent('pay:{user.id}:{header.idempotency-key}:{0}')
    async payEach(@Args('id') id: number) {
      return `paid ${id} in run ${++runs}`;
    }
    @Mutation(() => String)
    @Idempotent('order:{user.id}:{header.idempotency-key}')
    async pay(@Args('id') id: number) {
      return `paid ${id} in run ${++runs}`;
    }
    @Mutation(() => String)
    @Idempotent('order:{user.id}:{header.idempotency-key}')
    async refund(@Args('id') id: number) {
      return `refunded ${id} in run ${++runs}`;
    }
    @Mutation(() => String)
    @UseInterceptors({ intercept: (_, next) => merge(next.handle(), next.handle()) })
    @Idempotent('twice:{user.id}')
    async triedTwice() {
      return `run ${++runs}`;
    }
    @Mutation(() => String)
    @Idempotent('anyone:{0}')
    async anyone(@Args('id') id: number) {
      return `paid ${id}`;
    }
  }
  async function start() {
    const { http } = await startApp({
      platform,
      lock: redis.options,
      imports: [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })],
      providers: [Orders],
    });
    return async (fields: string, key = 'k') => {
      const request = http.post('/graphql').set({ Authorization: 'ann', 'Idempotency-Key': key });
      const { data, errors } = (await request.send({ query: `mutation { ${fields} }` })).body;
      return errors?.[0].extensions.code ?? data;
    };
  }

  it('two aliased mutations each run once if the key tells them apart', async () => {
    for (const call of await twice(start)) {
      const data = await call('one: payEach(id: 1) two: payEach(id: 2)');
      expect(data).toEqual({ one: 'paid 1 in run 1', two: 'paid 2 in run 2' });
    }
  });

  it('two tries at once both have the request, and share one run', async () => {
    const call = await start();
    expect([await call('triedTwice'), runs]).toEqual([{ triedTwice: 'run 1' }, 1]);
  });

  it("a mutation never gets another's result, nor a signed-in user a shared one", async () => {
    const call = await start();
    expect(await call('one: pay(id: 1) two: pay(id: 2)', 'aliases')).toBe('IDEMPOTENCY_MISMATCH');
    expect(await call('pay(id: 1) refund(id: 1)', 'resolvers')).toBe('IDEMPOTENCY_MISMATCH');
    expect(await call('anyone(id: 1)')).toBe('INTERNAL_SERVER_ERROR');
    expect(runs).toBe(2);
  });
});

it('a message handler under ClassSerializerInterceptor replays what it first showed', async () => {
  @Controller()
  @UseInterceptors(ClassSerializerInterceptor)
  class Orders {
    @MessagePattern('pay')
    @around(async (proceed, args) => proceed(...args))
    @Idempotent('pay:{payload.id}', { fingerprint: (order: { sum: number }) => order.sum })
    async pay(@Payload() _order: { sum: number }) {
      return new Receipt();
    }
  }
  const [a, b] = await twice(async () => {
    const { port, release } = await reservePort();
    afterTest(release);
    const address = { transport: Transport.TCP as const, options: { host, port } };
    const root = moduleOf({ lock: redis.options, controllers: [Orders] });
    const app = await NestFactory.createMicroservice(root, { ...address, logger });
    afterTest(() => app.close());
    await app.listen();
    const client = ClientProxyFactory.create(address);
    afterTest(() => client.close());
    return (sum: number) => lastValueFrom(client.send('pay', { id: 7, sum }));
  });
  for (const pay of [a, b]) expect(await pay(5)).toEqual({ run: 1, card: '4242' });
  expect(await failureOf(b(6))).toMatchObject({ code: 'IDEMPOTENCY_MISMATCH' });
  expect(await storedResults(redis.server)).toEqual([expect.not.stringContaining('secret')]);
});

it('BullMQ jobs for one payment share one run, after an attempt that threw', async () => {
  @Processor('payments', { concurrency: 2 })
  class Payments extends WorkerHost {
    @Idempotent('payment:{0.data.id}')
    async process(_job: Job) {
      if (++runs === 1) throw new Error('The provider is down');
      return { run: runs };
    }
  }
  const connection = { host, port: redis.server.port };
  const imports = () => [BullModule.forRoot({ connection }), BullModule.registerQueue({ name: 'payments' })];
  await twice(() => startContext({ lock: redis.options, imports: imports(), providers: [Payments] }));
  const queue = new Queue('payments', { connection });
  afterTest(() => queue.close());
  await queue.addBulk(Array(6).fill({ name: 'pay', data: { id: 7 }, opts: { attempts: 2 } }));
  await eventually(async () => expect(await queue.getCompletedCount()).toBe(6));
  expect((await queue.getCompleted()).map((job) => job.returnvalue)).toEqual(Array(6).fill({ run: 2 }));
});

it("the module's maxHold does not end an idempotent run", async () => {
  const { locks } = await startContext({ lock: { ...redis.options, maxHold: 20 } });
  const work = () => new Promise((resolve) => setTimeout(resolve, 100, 'done'));
  expect(await locks.idempotent('slow', work)).toBe('done');
});

describe('a result that is an instance', () => {
  async function replayOf(value: unknown) {
    const { locks } = await startContext();
    await locks.idempotent('key', () => value);
    return locks.idempotent('key', () => 'again');
  }

  it('keeps its maps, and the functions in its fields are not called', async () => {
    class Cart {
      items = new Map([['tea', new Receipt()]]);
      refund = jest.fn();
    }
    const cart = new Cart();
    const { items, ...rest }: any = await replayOf(cart);
    expect([[...items], rest]).toEqual([[['tea', { run: 1, card: '4242' }]], {}]);
    expect(cart.refund).not.toHaveBeenCalled();
  });

  it("is not kept where class-transformer's storage is another copy, as in a bundle", async () => {
    await jest.isolateModulesAsync(async () => {
      const transformer = jest.requireActual('class-transformer/bundles/class-transformer.umd.js');
      jest.doMock('class-transformer', () => transformer);
      afterTest(() => jest.dontMock('class-transformer'));
      const { LockService, MemoryLockStore } = jest.requireActual('nestjs-locked');
      jest.requireActual('@nestjs/common').Logger.overrideLogger(logger);
      class User {
        password = 'secret';
      }
      transformer.Exclude()(User.prototype, 'password');
      const locks = new LockService({ store: new MemoryLockStore() });
      afterTest(() => locks.close());
      await locks.idempotent('key', () => new User());
      await expect(locks.idempotent('key', () => 'again')).rejects.toThrow(ResultNotKeptError);
      expect(logged(/User.*bundle/)).toHaveLength(1);
    });
  });

  it('is what its toJSON gives, less what its decorators hide', async () => {
    class Path {
      toJSON = () => ['a', 'b'];
    }
    class Both extends Receipt {
      pin = 'secret';
      toJSON() {
        return { ...this, pin: undefined, kind: 'receipt' };
      }
    }
    expect(await replayOf([new Path(), new URL('http://shop/'), new Both()])).toEqual([
      ['a', 'b'],
      'http://shop/',
      { run: 1, card: '4242', kind: 'receipt' },
    ]);
  });
});

it('a stored result that cannot be read still counts as done', async () => {
  const { locks } = await startContext({ lock: redis.options });
  await redis.server.client.set('test:~locked:result:key', `${Date.now() + 60_000} run - /38=`);
  await expect(locks.idempotent('key', () => 'again')).rejects.toThrow(ResultNotKeptError);
});

it('work that waits for its own result is told of the deadlock', async () => {
  const { locks } = await startContext();
  const inner = () => locks.idempotent('key', () => 1, { wait: 0 });
  await expect(locks.idempotent('key', inner)).rejects.toThrow(LockDeadlockError);
});

describe('for operators and clients', () => {
  @Controller()
  class Payments {
    @Post('pay')
    @Idempotent('pay:{header.Idempotency-Key}', { shared: true })
    async pay() {}
  }

  it('Swagger documents the header and the 422', async () => {
    let document: any;
    const setup = (app) => (document = SwaggerModule.createDocument(app, new DocumentBuilder().build()));
    await startApp({ controllers: [Payments], setup });
    const { parameters, responses } = document.paths['/pay'].post;
    expect(parameters).toMatchObject([{ name: 'Idempotency-Key', in: 'header', required: true }]);
    expect(Object.keys(responses)).toEqual(['201', '409', '422', '503']);
  });

  function listen(name: string) {
    const events: LockEvent[] = [];
    const listener = (event: any) => events.push(event);
    subscribe(`nestjs-locked:${name}`, listener);
    afterTest(() => unsubscribe(`nestjs-locked:${name}`, listener));
    return events;
  }

  it('events and metrics tell a run from a replay and a mismatch', async () => {
    const reader = new (class extends MetricReader {
      async onForceFlush() {}
      async onShutdown() {}
    })();
    afterTest(instrumentLocks({ meterProvider: new MeterProvider({ readers: [reader] }) }));
    const events = listen('idempotent');
    const { http } = await startApp({ controllers: [Payments] });
    for (const sum of [5, 5, 5, 6]) await http.post('/pay').set('Idempotency-Key', 'k').send({ sum });

    expect(events.map(({ outcome }) => outcome)).toEqual(['run', 'replay', 'replay', 'mismatch']);
    const [{ metrics }] = (await reader.collect()).resourceMetrics.scopeMetrics;
    const { dataPoints } = metrics.find(({ descriptor }) => descriptor.name === 'lock.idempotent');
    expect(dataPoints.map(({ attributes, value }) => [...Object.values(attributes), value])).toEqual([
      ['Payments.pay', 'run', 1],
      ['Payments.pay', 'replay', 2],
      ['Payments.pay', 'mismatch', 1],
    ]);
  });

  it('a duplicate that gives up beside its runner leaves a `busy` event', async () => {
    const events = listen('busy');
    const { locks } = await startContext();
    const finish = gate();
    const first = locks.idempotent('key', () => finish);
    await failureOf(locks.idempotent('key', () => {}, { wait: 0, label: 'fill' }));
    finish.open();
    await first;
    expect(events).toMatchObject([{ key: 'idempotent:key', label: 'fill' }]);
  });
});

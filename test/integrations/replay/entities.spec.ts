// What a duplicate gets of the objects that real packages make. No database is contacted.
import {
  ClassSerializerInterceptor,
  Controller,
  Inject,
  Injectable,
  Post,
  Scope,
  SerializeOptions,
  UseInterceptors,
} from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { Exclude, Expose, Transform, Type } from 'class-transformer';
import Decimal from 'decimal.js';
import { DateTime } from 'luxon';
import { model, Schema, Types } from 'mongoose';
import { Idempotent, LockService, ResultNotKeptError } from 'nestjs-locked';
import { BaseEntity, Column, Entity, ManyToOne, OneToMany, PrimaryColumn } from 'typeorm';
import { failureOf, logged, startApp, startContext, useRedis } from '../../nest/harness';
import { storedResults, valueOrStatus } from '../../nest/replay/helpers';

const redis = useRedis();
const ID = '0123456789abcdef01234567';

/** What a duplicate on another instance gets: the value, or the status of its refusal. */
async function replayOf(value: unknown, types?: any[], callTypes?: any[]): Promise<any> {
  const start = () => startContext({ lock: { ...redis.options, types } });
  const [a, b] = [await start(), await start()];
  expect(await a.locks.idempotent('key', () => value, { types: callTypes })).toBe(value);
  return valueOrStatus(b.locks.idempotent('key', () => 'a second run', { types: callTypes }));
}

/** The status and text of two answers from a route that serializes what an idempotent service gives. */
async function answersFor(make: () => unknown, serializing = {}, types?: any[]) {
  @Injectable()
  class Service {
    @Idempotent('key')
    async make() {
      return make();
    }
  }
  @Controller()
  class Route {
    constructor(private readonly service: Service) {}
    @Post()
    @UseInterceptors(ClassSerializerInterceptor)
    @SerializeOptions(serializing)
    post() {
      return this.service.make();
    }
  }
  const { http } = await startApp({
    lock: { ...redis.options, types },
    controllers: [Route],
    providers: [Service],
  });
  const answers = [await http.post('/'), await http.post('/')];
  return answers.map(({ status, text }) => (status === 201 ? text : status));
}

describe('a TypeORM entity', () => {
  @Entity()
  class Customer extends BaseEntity {
    @PrimaryColumn() id: number = 7;
    @Column() joined: Date = new Date(0);
    @Column() @Exclude() password: string = 'secret';
    @OneToMany(() => Payment, (payment) => payment.customer) payments: Payment[];
  }
  @Entity()
  class Payment {
    @PrimaryColumn() id: number = 1;
    @Column() @Transform(({ value }) => value / 100, { toPlainOnly: true }) cents: number = 1999;
    @ManyToOne(() => Customer) customer: Customer;
  }
  @Entity()
  class Profile {
    @PrimaryColumn() @Expose() id: number = 7;
    @Column() riskScore: number = 93;
  }

  it('comes back with its columns, and its excluded column is never stored', async () => {
    expect(await replayOf(new Customer())).toEqual({ id: 7, joined: new Date(0) });
    expect(await storedResults(redis.server)).toEqual([expect.not.stringContaining('secret')]);
  });

  it('whose cents are shown as euros is not kept, and the first call logs its class', async () => {
    const { locks } = await startContext();
    await locks.idempotent('key', () => new Payment());
    expect(logged(/Payment.*`types`/s)).toHaveLength(1);
    expect(await failureOf(locks.idempotent('key', () => 'again'))).toBeInstanceOf(ResultNotKeptError);
  });

  it('whose cents are shown as euros comes back with its cents if it is in `types`', async () => {
    const payment = await replayOf(new Payment(), [Payment]);
    expect([payment instanceof Payment, payment.cents]).toEqual([true, 1999]);
  });

  it('in `types` is shown as at first, with its relation, whose excluded column is never stored', async () => {
    const make = () => Object.assign(new Payment(), { customer: new Customer() });
    const text = '{"id":1,"cents":19.99,"customer":{"id":7,"joined":"1970-01-01T00:00:00.000Z"}}';
    expect(await answersFor(make, {}, [Payment, Customer])).toEqual([text, text]);
    expect(await storedResults(redis.server)).toEqual([expect.not.stringContaining('secret')]);
  });

  it('on a route that shows only exposed fields shows a retry no others, even if it exposes none', async () => {
    const make = () => [new Profile(), new Customer()];
    const text = '[{"id":7},{}]';
    expect(await answersFor(make, { excludeExtraneousValues: true })).toEqual([text, text]);
  });

  it('whose @Type() hides a field of a plain object never shows that field to a retry', async () => {
    class Order {
      @Type(() => Customer) customer = { id: 7, password: 'secret' };
    }
    const [first, retry] = await answersFor(() => new Order());
    expect(first).not.toContain('secret');
    expect(retry).toBe(first);
    expect(String(await storedResults(redis.server))).not.toContain('secret');
  });
});

describe('a Decimal and an ObjectId', () => {
  class Unmarked {
    total = new Decimal('19.99');
    id = new Types.ObjectId(ID);
  }
  class Marked extends Unmarked {
    @Exclude() cvc = 'secret';
  }

  it.each(Object.entries({ Unmarked, Marked }))(
    'come back as their JSON from the class %s',
    async (_, Invoice) => {
      expect(await replayOf(new Invoice())).toEqual({ total: '19.99', id: ID });
    },
  );

  it.each([
    ['the module', [Decimal, Types.ObjectId], undefined],
    ['the call', undefined, [Decimal, Types.ObjectId]],
    ['both', [Decimal], [Types.ObjectId]],
  ])('come back as instances with `types` on %s', async (_, types, callTypes) => {
    const { total, id, ...rest } = await replayOf(new Marked(), types, callTypes);
    expect([total.plus('0.01').toFixed(2), id.equals(ID), id.toHexString(), rest]).toEqual([
      '20.00',
      true,
      ID,
      {},
    ]);
  });

  it('give 410 on an instance that lacks their entry in `types`', async () => {
    const a = await startContext({ lock: { ...redis.options, types: [Decimal] } });
    const b = await startContext({ lock: redis.options });
    await a.locks.idempotent('key', () => new Decimal(5));
    expect(await valueOrStatus(b.locks.idempotent('key', () => 'again'))).toBe(410);
  });

  it('are different fingerprints when they differ', async () => {
    const { locks } = await startContext();
    const pay = (total: string, id: string) => {
      const fingerprint = [new Decimal(total), new Types.ObjectId(id)];
      return valueOrStatus(locks.idempotent('key', () => 'paid', { fingerprint }));
    };
    const answers = [await pay('1.5', ID), await pay('1.50', ID), await pay('15', ID)];
    expect([...answers, await pay('1.5', ID.replace('0', 'f'))]).toEqual(['paid', 'paid', 422, 422]);
  });
});

describe('behind ClassSerializerInterceptor', () => {
  const invoice = () => ({ total: new Decimal('19.99'), id: new Types.ObjectId(ID) });
  class Customer {
    id = 7;
    @Exclude() password = 'secret';
    get name() {
      return 'Ann';
    }
  }
  class CustomerView {
    @Expose() name: string;
    @Expose() password: string;
  }
  const view = { type: CustomerView, excludeExtraneousValues: true };

  it('a Decimal, whose internals the first answer shows, gives 410, and the log names it', async () => {
    expect(await answersFor(invoice)).toEqual([expect.stringContaining('"d":[19,'), 410]);
    expect(logged(/Decimal .*ClassSerializerInterceptor.*`types`/)).toHaveLength(1);
  });

  it('a Decimal and an ObjectId that their marks turn into text give the first answer', async () => {
    class Invoice {
      @Type(() => String) total = new Decimal('19.99');
      @Transform(({ value }) => value.toString()) id = new Types.ObjectId(ID);
    }
    expect(await answersFor(() => new Invoice())).toEqual(Array(2).fill(`{"total":"19.99","id":"${ID}"}`));
  });

  it('a Decimal and an ObjectId in `types` give the first answer', async () => {
    const [first, retry] = await answersFor(invoice, {}, [Decimal, Types.ObjectId]);
    expect([first, retry]).toEqual([expect.stringContaining('total'), first]);
  });

  it("an entity whose getter the serializer's `type` reads gives 410, and the log names it", async () => {
    const make = () => Object.assign(new Customer(), { password: undefined });
    expect(await answersFor(make, view)).toEqual(['{"name":"Ann"}', 410]);
    expect(logged(/Customer .*`type`.*`types`/)).toHaveLength(1);
    await redis.server.client.unlink('test:~locked:result:key');
    expect(await answersFor(make, view, [Customer])).toEqual(['{"name":"Ann"}', '{"name":"Ann"}']);
  });

  it("an entity in `types` gives 410 if the serializer's `type` may show its excluded field", async () => {
    const answers = await answersFor(() => new Customer(), view, [Customer]);
    expect(answers).toEqual(['{"name":"Ann","password":"secret"}', 410]);
  });

  it("an entity in `types` that is itself the serializer's `type` gives the first answer", async () => {
    const answers = await answersFor(() => new Customer(), { type: Customer }, [Customer]);
    expect(answers).toEqual(['{"id":7}', '{"id":7}']);
  });

  class Subclass extends ClassSerializerInterceptor {}
  const made = () => new ClassSerializerInterceptor({ getAllAndOverride: () => undefined });
  const provided = (more: object) => ({ providers: [{ provide: APP_INTERCEPTOR, ...more }] });

  it.each<[string, any]>([
    ['with useGlobalInterceptors', { setup: (app) => app.useGlobalInterceptors(made()) }],
    ['as APP_INTERCEPTOR', provided({ useClass: ClassSerializerInterceptor })],
    ['for each request', provided({ useClass: ClassSerializerInterceptor, scope: Scope.REQUEST })],
    ['as an instance on a controller', { bound: [made()] }],
    ['as a subclass on a controller', { bound: [Subclass] }],
  ])('a Decimal gives 410 where the serializer is bound %s', async (_, { bound = [], ...spec }) => {
    @Controller()
    @UseInterceptors(...bound)
    class Route {
      @Inject(LockService) locks: LockService;
      @Post() post() {
        return this.locks.idempotent('key', invoice);
      }
    }
    const { http } = await startApp({ controllers: [Route], ...spec });
    await http.post('/').expect(201, /"d":/);
    await http.post('/').expect(410);
  });
});

describe('a Mongoose document', () => {
  const schema = new Schema({ cents: Number, at: Date, pin: String, lines: [{ item: String }] });
  schema.set('toJSON', { transform: (_, shown) => ({ ...shown, pin: undefined }) });
  const Order = model('Order', schema);
  const order = () => new Order({ _id: ID, cents: 1999, at: 0, pin: 'secret', lines: [{ item: 'tea' }] });

  it('comes back as its JSON, less what that hides', async () => {
    const first = order();
    expect(JSON.stringify(await replayOf(first))).toBe(JSON.stringify(first));
    expect(await storedResults(redis.server)).toEqual([expect.not.stringContaining('secret')]);
  });

  it('comes back with its bytes and its maps', async () => {
    const File = model('File', new Schema({ bytes: Buffer, meta: { type: Map, of: String } }));
    const file = new File({ bytes: Buffer.from('a'), meta: { order: '7' } });
    const first = { file, meta: file.meta };
    expect(JSON.stringify(await replayOf(first))).toBe(JSON.stringify(first));
  });

  it('is not made again from its fields, since its toJSON would then show less', async () => {
    expect(await replayOf(order(), [Order, model('Other', schema)])).toBe(410);
  });

  it('comes back as a document with a pair of functions', async () => {
    const entry = {
      type: Order,
      store: (document) => document.toObject(),
      restore: (stored) => Order.hydrate(stored),
    };
    const first = order();
    const copy = await replayOf(first, [entry]);
    expect([copy instanceof Order, copy.id, copy.pin]).toEqual([true, ID, 'secret']);
    expect(JSON.parse(JSON.stringify(copy))).toEqual(JSON.parse(JSON.stringify(first)));
  });

  it('whose model alone is in `types` comes back whole, or not at all', async () => {
    const first = order();
    const copy = await replayOf(first, [Order]);
    expect([JSON.stringify(first), '410']).toContain(JSON.stringify(copy));
  });
});

it("a Luxon date in types is not made again by its constructor, which would give the replay's time", async () => {
  const clock = jest.spyOn(Date, 'now').mockReturnValue(Date.now());
  const replayed = await replayOf({ paidAt: DateTime.now() }, [DateTime]).finally(() => clock.mockRestore());
  expect(replayed).toBe(410);
});

it('a Decimal that @Transform() turns into cents is not kept', async () => {
  class Fee {
    @Transform(({ value }) => value.times(100).toNumber()) amount = new Decimal('1.5');
  }
  expect(await replayOf(new Fee())).toBe(410);
});

it('a keepIf that gives nothing for a success still remembers it', async () => {
  const { locks } = await startContext();
  const keepIf = ({ error }: any) => error?.declined;
  await locks.idempotent('key', () => 'first', { keepIf });
  expect(await locks.idempotent('key', () => 'a second run', { keepIf })).toBe('first');
});

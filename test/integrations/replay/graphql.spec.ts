/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
import { ApolloDriver } from '@nestjs/apollo';
import { UseGuards } from '@nestjs/common';
import {
  Args,
  createUnionType,
  Field,
  GraphQLModule,
  ID,
  InterfaceType,
  Mutation,
  ObjectType,
  Query,
  Resolver,
} from '@nestjs/graphql';
import { Exclude } from 'class-transformer';
import { model, Schema } from 'mongoose';
import { Idempotent } from 'nestjs-locked';
import { complaints, startApp, startContext, useRedis } from '../../nest/harness';
import { signIn, valueOrStatus } from '../../nest/replay/helpers';

const redis = useRedis();
const KEY = 'pay:{user.id}:{header.idempotency-key}';

let runs: number;
beforeEach(() => void (runs = 0));

@InterfaceType()
abstract class Numbered {
  @Field() run: number = ++runs;
}

@ObjectType({ implements: Numbered })
class Paid extends Numbered {
  cents = 1999;
  @Field() at: Date = new Date(0);
  @Field()
  get euros(): string {
    return (this.cents / 100).toFixed(2);
  }
}

@ObjectType()
class Declined {
  @Field() reason: string = `declined in run ${++runs}`;
}

@ObjectType()
class Basket {
  @Field(() => [Paid]) payments = [new Paid()];
}

@ObjectType()
class Order {
  @Field(() => ID) id: string;
  @Field() run: number;
  @Field() label: string;
  @Field() at: Date;
}

class Entity {
  run = ++runs;
  get label() {
    return `Order ${this.run}`;
  }
}

const Outcome = createUnionType({ name: 'Outcome', types: () => [Paid, Declined] as const });

const schema = new Schema({ run: Number, at: Date });
schema.virtual('label').get(function () {
  return `Order ${this.run}`;
});
const OrderModel = model('Order', schema);

@Resolver()
@UseGuards(signIn)
class Payments {
  @Query(() => String)
  ping() {
    return 'pong';
  }
  @Mutation(() => Outcome)
  @Idempotent(KEY)
  async union() {
    return new Declined();
  }
  @Mutation(() => Numbered)
  @Idempotent(KEY)
  async numbered() {
    return new Paid();
  }
  @Mutation(() => Paid)
  @Idempotent(KEY)
  async pay(@Args('order') _order: number) {
    return new Paid();
  }
  @Mutation(() => Order)
  @Idempotent(KEY)
  async entity() {
    return new Entity();
  }
  @Mutation(() => Basket)
  @Idempotent(KEY)
  async basket() {
    return new Basket();
  }
  @Mutation(() => Order)
  @Idempotent(KEY)
  async document() {
    return new OrderModel({ run: ++runs, at: 0 });
  }
  @Mutation(() => Paid)
  @Idempotent(KEY, { fingerprint: (order: number) => order })
  async payOwn(@Args('order') _order: number) {
    return new Paid();
  }
  @Mutation(() => Paid)
  @Idempotent('order:{user.id}:{0}')
  async payOrder(@Args('order') _order: number) {
    return new Paid();
  }
}

async function start() {
  const { http } = await startApp({
    lock: redis.options,
    imports: [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })],
    providers: [Payments],
  });
  return async (fields: string) => {
    const request = http.post('/graphql').set({ Authorization: 'ann', 'Idempotency-Key': 'k' });
    const { data, errors } = (await request.send({ query: `mutation { ${fields} }` })).body;
    return errors?.map(({ path, extensions }) => `${path} ${extensions.code}`) ?? data;
  };
}

const at = '1970-01-01T00:00:00.000Z';

it.each([
  ['a member of a union', 'union { ... on Declined { reason } }', { reason: 'declined in run 1' }],
  ['a type behind an interface', 'numbered { __typename run }', { __typename: 'Paid', run: 1 }],
  ['a type with a getter', 'pay(order: 7) { run euros at }', { run: 1, euros: '19.99', at }],
  ['such a type inside another', 'basket { payments { euros } }', { payments: [{ euros: '19.99' }] }],
  [
    'a Mongoose document',
    'document { id run label at }',
    { id: expect.stringMatching(/^\w{24}$/), run: 1, label: 'Order 1', at },
  ],
])('a retry gets the first answer of a resolver that returns %s', async (_, fields, answer) => {
  const [a, b] = [await start(), await start()];
  const first = await a(`answer: ${fields}`);
  expect(first).toEqual({ answer });
  expect([await b(`answer: ${fields}`), runs, complaints()]).toEqual([first, 1, []]);
});

it.each(['pay', 'payOwn'])(
  'the second of two aliases of %s with equal arguments gets 422, on a retry too',
  async (name) => {
    const call = await start();
    const fields = `one: ${name}(order: 7) { run } two: ${name}(order: 7) { run }`;
    const refusal = ['two IDEMPOTENCY_MISMATCH'];
    expect([await call(fields), await call(fields), runs]).toEqual([refusal, refusal, 1]);
  },
);

it('a key that the client did not choose is shared by aliases', async () => {
  const call = await start();
  const data = await call('one: payOrder(order: 7) { run } two: payOrder(order: 7) { run }');
  expect(data).toEqual({ one: { run: 1 }, two: { run: 1 } });
});

it('an entity whose getter is a field of the schema gives a duplicate 410, and not null', async () => {
  const mutate = await start();
  expect(await mutate('entity { label }')).toEqual({ entity: { label: 'Order 1' } });
  expect(await mutate('entity { label }')).toEqual(['entity RESULT_NOT_KEPT']);
});

it('so does such an entity from a service, which cannot know that a resolver calls it', async () => {
  await start();
  const { locks } = await startContext();
  const call = () => valueOrStatus(locks.idempotent('key', () => new Entity()));
  expect([(await call()).label, await call()]).toEqual(['Order 1', 410]);
});

it('a field of the schema that is under @Exclude() gives 410, since it is never stored', async () => {
  class Labelled {
    @Exclude() label = 'secret';
  }
  await start();
  const { locks } = await startContext();
  const call = () => valueOrStatus(locks.idempotent('key', () => new Labelled(), { types: [Labelled] }));
  expect([(await call()).label, await call()]).toEqual(['secret', 410]);
});

it('@Idempotent on a resolver class, where it would cover nothing, is refused', () => {
  class Orders {
    @Mutation(() => String)
    async order() {}
  }
  expect(() => Idempotent(KEY)(Orders)).toThrow(/Put it on each mutation/);
});

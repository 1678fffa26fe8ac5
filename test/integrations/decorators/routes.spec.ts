import { ApolloDriver } from '@nestjs/apollo';
import { Controller, Get, Param, UseGuards } from '@nestjs/common';
import { Args, GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { Idempotent, Locked, RateLimited } from 'nestjs-locked';
import { Memoize } from 'typescript-memoize';
import { memoizeAsync, throttleAsync } from 'utils-decorators';
import { complaints, eventually, gate, send, startApp, useRedis } from '../../nest/harness';
import { signIn } from '../../nest/replay/helpers';
import { watchedWork } from '../../support/overlaps';
import { caches, placements, retry, stack, wrappers } from './packages';

const redis = useRedis();
const users = ['ann', 'bob', 'cy', 'di'];

type Work = (item: string) => unknown;

/** `call(user, item)` gives the method's result, or the code of a refusal. */
async function startRoute(decorators: unknown[], work: Work) {
  @Controller()
  @UseGuards(signIn)
  class Shop {
    @Get(':item')
    @stack(...decorators)
    async buy(@Param('item') item: string, ...extra: unknown[]) {
      expect(extra).toEqual([]);
      await work(item);
      return { bought: item };
    }
  }
  const started = await startApp({ lock: redis.options, controllers: [Shop] });
  async function call(user: string, item: string) {
    const { body } = await started.http.get(`/${item}`).set('Authorization', user);
    return body.bought ?? body.code ?? body;
  }
  return { ...started, call };
}

async function startResolver(decorators: unknown[], work: Work) {
  @Resolver()
  @UseGuards(signIn)
  class Shop {
    @Query(() => String)
    @stack(...decorators)
    async buy(@Args('item') item: string, ...extra: unknown[]) {
      expect(extra).toEqual([]);
      await work(item);
      return item;
    }
  }
  const imports = [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })];
  const started = await startApp({ lock: redis.options, imports, providers: [Shop] });
  async function call(user: string, item: string) {
    const query = `{ buy(item: "${item}") }`;
    const { body } = await started.http.post('/graphql').set('Authorization', user).send({ query });
    return body.data?.buy ?? body.errors[0].extensions.code;
  }
  return { ...started, call };
}

describe.each([
  ['a route', startRoute],
  ['a resolver', startResolver],
])('on %s', (_, start) => {
  describe.each(placements({ ...wrappers, ...caches }))('with $name', ({ around }) => {
    it('one request at a time holds the lock, on two instances', async () => {
      const { seen, work } = watchedWork();
      const instance = () => start(around(Locked('shop', { wait: '30s' })), work);
      const fleet = [await instance(), await instance()];
      const answers = await Promise.all(users.map((user, n) => fleet[n % 2].call(user, user)));
      expect([answers, seen]).toEqual([users, { runs: 4, overlaps: 0 }]);
    });

    it('each user has their own lock and their own limit', async () => {
      const limit = RateLimited('calls:{user.id}', { limit: 1, per: '1h' });
      const { call, locks } = await start(around(Locked('cart:{user.id}', { wait: 0 }), limit), () => {});
      await locks.acquire('cart:bob', { renew: false });
      await locks.rateLimit('calls:cy', { limit: 1, per: '1h' });
      const answers = await Promise.all(users.map((user) => call(user, user)));
      expect(answers).toEqual(['ann', 'LOCK_BUSY', 'RATE_LIMITED', 'di']);
      expect(await call('ann', 'more')).toBe('RATE_LIMITED');
    });

    it('each user gets their own result, and gets it again', async () => {
      const { seen, work } = watchedWork();
      const { call } = await start(around(Idempotent('order:{user.id}')), work);
      expect(await Promise.all(users.map((user) => call(user, user)))).toEqual(users);
      expect(await Promise.all(users.map((user) => call(user, `again-${user}`)))).toEqual(users);
      expect([seen.runs, complaints()]).toEqual([4, []]);
    });
  });

  it.each(Object.entries(wrappers))('with %s between two of ours, both know the user', async (_, other) => {
    const decorators = [Idempotent('order:{user.id}'), other(), Locked('cart:{user.id}', { wait: 0 })];
    const { call, locks } = await start(decorators, watchedWork().work);
    await locks.acquire('cart:bob', { renew: false });
    const expected = ['ann', 'LOCK_BUSY', 'cy', 'di'];
    expect(await Promise.all(users.map((user) => call(user, user)))).toEqual(expected);
    expect(await Promise.all(users.map((user) => call(user, 'again')))).toEqual(expected);
  });

  it("a second try of @Retryable still has its request's user", async () => {
    const tried = new Set<string>();
    const { call } = await start([retry(), Idempotent('order:{user.id}')], (item) => {
      if (tried.has(item)) return;
      tried.add(item);
      throw new Error('The first try fails');
    });
    expect(await Promise.all(users.map((user) => call(user, user)))).toEqual(users);
    expect(await Promise.all(users.map((user) => call(user, 'again')))).toEqual(users);
  });
});

it.each(Object.entries(wrappers))('below %s, a refusal has its Retry-After', async (_, other) => {
  const { http, locks } = await startRoute([other(), Locked('shop', { wait: 0 })], () => {});
  await locks.acquire('shop', { renew: false });
  await Promise.all(users.map(() => http.get('/tea').expect(409).expect('Retry-After', /^\d+$/)));
});

it('below @throttleAsync, of two equal requests only the one whose client left leaves the queue', async () => {
  const { seen, work } = watchedWork();
  const decorators = [throttleAsync(2), Locked('shop', { wait: '30s' })];
  const { http, locks, connect, reaches } = await startRoute(decorators, work);
  const held = await locks.acquire('shop');
  const staying = send(http.get('/tea'));
  const leaving = connect('GET', '/tea');
  await reaches('shop', 1, 2);
  await leaving.leave();
  await reaches('shop', 1, 1);
  await held.release();
  expect([(await staying).status, seen.runs]).toEqual([200, 1]);
});

describe('on a route with no parameters', () => {
  async function start(...decorators: unknown[]) {
    const calls: unknown[][] = [];
    const mayEnd = gate();
    @Controller()
    @UseGuards(signIn)
    class Prices {
      @Get()
      @stack(...decorators)
      async all(...args: unknown[]) {
        calls.push(args);
        await mayEnd;
        return 'prices';
      }
    }
    const { http, isFree } = await startApp({ lock: redis.options, controllers: [Prices] });
    const ask = () => send(http.get('/').set('Authorization', 'ann').expect(200, 'prices'));
    return { ask, calls, mayEnd, isFree };
  }

  describe.each(['prices', 'prices:{user.id}'])('and the key %s', (key) => {
    it.each([
      ['@Memoize', Memoize],
      ['@memoizeAsync', memoizeAsync],
    ])('%s above ours still answers from its cache', async (_, cache) => {
      const { ask, calls, mayEnd } = await start(cache(), Locked(key));
      mayEnd.open();
      for (let times = 0; times < 3; times++) await ask();
      expect(calls).toEqual([[]]);
    });

    it('an argument that a decorator above ours puts first arrives', async () => {
      const withClient = (_prototype, _name, descriptor: PropertyDescriptor) => {
        const method = descriptor.value;
        descriptor.value = function (...args: unknown[]) {
          return method.call(this, 'client', ...args);
        };
      };
      const { ask, calls, mayEnd, isFree } = await start(withClient, Locked(key));
      const answer = ask();
      await eventually(() => expect(calls).toHaveLength(1));
      const free = await isFree(key.replace('{user.id}', 'ann'));
      mayEnd.open();
      await answer;
      expect([calls, free]).toEqual([[['client']], false]);
    });
  });
});

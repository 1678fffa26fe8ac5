import { Injectable } from '@nestjs/common';
import { bind } from 'bind-decorator';
import { Idempotent, Locked, RateLimited, RunOnce } from 'nestjs-locked';
import { NEVER } from 'rxjs';
import { timeout, TimeoutError } from 'utils-decorators';
import { complaints, eventually, failureOf, gate, startContext, useRedis } from '../../nest/harness';
import { watchedWork } from '../../support/overlaps';
import { caches, Placement, placements, retry, stack, wrappers } from './packages';

const redis = useRedis();
const users = ['ann', 'bob', 'cy', 'di'];

async function start(decorators: unknown[], work: (user: string) => unknown) {
  @Injectable()
  class Shop {
    readonly greeting = 'for';

    @stack(...decorators)
    async buy(user: string, ...extra: unknown[]) {
      expect(extra).toEqual([]);
      await work(user);
      return `${this.greeting} ${user}`;
    }
  }
  const started = await startContext({ lock: redis.options, providers: [Shop] });
  const shop = started.app.get(Shop);
  return { ...started, shop, call: (user: string) => shop.buy(user).catch((error) => error.code ?? error) };
}

const own = users.map((user) => `for ${user}`);
const bound: Placement = { name: '@bind above ours', around: (...ours) => [bind, ...ours] };

describe.each([...placements({ ...wrappers, ...caches }), bound])('on a service with $name', ({ around }) => {
  it('one call at a time holds the lock, on two instances', async () => {
    const { seen, work } = watchedWork();
    const instance = () => start(around(Locked('shop', { wait: '30s' })), work);
    const fleet = [await instance(), await instance()];
    const answers = await Promise.all(users.map((user, n) => fleet[n % 2].call(user)));
    expect([answers, seen]).toEqual([own, { runs: 4, overlaps: 0 }]);
  });

  it('each call has its own lock and its own limit', async () => {
    const limit = RateLimited('calls:{0}', { limit: 1, per: '1h' });
    const { call, locks } = await start(around(Locked('cart:{0}', { wait: 0 }), limit), () => {});
    await locks.acquire('cart:bob', { renew: false });
    await locks.rateLimit('calls:cy', { limit: 1, per: '1h' });
    expect(await Promise.all(users.map(call))).toEqual(['for ann', 'LOCK_BUSY', 'RATE_LIMITED', 'for di']);
  });

  it('each call runs once, and the other instance gets its result', async () => {
    const { seen, work } = watchedWork();
    const instance = () => start(around(Idempotent('order:{0}')), work);
    for (const { call } of [await instance(), await instance()]) {
      expect(await Promise.all(users.map(call))).toEqual(own);
    }
    expect([seen.runs, complaints()]).toEqual([4, []]);
  });
});

it.each(Object.entries(wrappers))(
  'below %s, a stream that nobody reads leaves no lock behind',
  async (_, other) => {
    @Injectable()
    class Feed {
      @stack(other(), Locked('feed'))
      async watch() {
        return NEVER;
      }
    }
    const { app, reaches } = await startContext({ lock: redis.options, providers: [Feed] });
    await app.get(Feed).watch();
    await reaches('feed', 0);
  },
);

describe('@bind', () => {
  it.each([
    ['@Locked', () => Locked('shop')],
    ['@Idempotent', () => Idempotent('shop')],
    ['@RateLimited', () => RateLimited('shop', { limit: 1, per: '1h' })],
    ['@RunOnce', () => RunOnce('shop', { per: '1h' })],
  ])('above %s lets the method be passed around without its instance', async (_, ours) => {
    const { buy } = (await start([bind, ours()], () => {})).shop;
    expect(await buy('ann')).toBe('for ann');
  });

  it('below ours is refused as the class is defined, with a message that names the method', async () => {
    const error = await failureOf(start([Locked('shop'), bind], () => {}));
    expect(error.message).toMatch(/@Locked.*buy/);
  });
});

describe('@timeout', () => {
  it('above ours leaves the lock with the work that it gave up on', async () => {
    const mayEnd = gate();
    const work = jest.fn(() => mayEnd);
    const { shop, locks, reaches } = await start([timeout(50), Locked('shop')], work);
    expect(await failureOf(shop.buy('ann'))).toBeInstanceOf(TimeoutError);
    await eventually(() => expect(work).toHaveBeenCalled());
    expect(await locks.tryAcquire('shop')).toBeNull();
    mayEnd.open();
    await reaches('shop', 0);
  });

  it('above @Idempotent lets a retry have the result of the work that it gave up on', async () => {
    const mayEnd = gate();
    const work = jest.fn(() => mayEnd);
    const { shop } = await start([timeout(50), Idempotent('order:{0}')], work);
    const other = await start([Idempotent('order:{0}')], work);
    expect(await failureOf(shop.buy('ann'))).toBeInstanceOf(TimeoutError);
    await eventually(() => expect(work).toHaveBeenCalled());
    mayEnd.open();
    expect([await other.call('ann'), work.mock.calls.length]).toEqual(['for ann', 1]);
  });

  it('below ours ends the call, and so frees the lock', async () => {
    const mayEnd = gate();
    const { shop, isFree } = await start([Locked('shop'), timeout(50)], () => mayEnd);
    expect(await failureOf(shop.buy('ann'))).toBeInstanceOf(TimeoutError);
    expect(await isFree('shop')).toBe(true);
  });
});

describe('@Retryable', () => {
  it.each(placements({ it: retry }))('with $name, every try holds the lock', async ({ around }) => {
    const holders: number[] = [];
    const { call, locks, isFree } = await start(around(Locked('shop', { wait: 0 })), async () => {
      holders.push((await locks.inspect('shop')).holders.length);
      if (holders.length < 3) throw new Error('Try again');
    });
    expect([await call('ann'), holders, await isFree('shop')]).toEqual(['for ann', [1, 1, 1], true]);
  });

  it.each(placements({ it: retry }))(
    'with $name, the try that succeeds is remembered',
    async ({ around }) => {
      const work = jest.fn().mockRejectedValueOnce(new Error('Try again'));
      const { call } = await start(around(Idempotent('order:{0}')), work);
      expect([await call('ann'), await call('ann'), work.mock.calls.length]).toEqual([
        'for ann',
        'for ann',
        2,
      ]);
    },
  );

  it('above ours gets a lock that was busy at its first try', async () => {
    const doRetry = jest.fn(() => Boolean(held.release()));
    const decorators = [retry({ maxAttempts: 100, backOff: 20, doRetry }), Locked('shop', { wait: 0 })];
    const { call, locks } = await start(decorators, () => {});
    const held = await locks.acquire('shop');
    expect(await call('ann')).toBe('for ann');
    expect(doRetry).toHaveBeenCalledWith(expect.objectContaining({ code: 'LOCK_BUSY' }));
  });
});

/* eslint-disable @typescript-eslint/no-unused-vars -- the keys read these arguments */
import { Controller, Get, Injectable, Req, UseGuards } from '@nestjs/common';
import { APP_GUARD } from '@nestjs/core';
import { Locked, LockService, RateLimited, SkipRateLimit } from 'nestjs-locked';
import { range } from '../../contract/helpers';
import { startProxy } from '../../support/network/proxy';
import { afterTest, eventually, gate, platforms, startApp, startContext, useRedis } from '../harness';

const redis = useRedis();
const plans = { free: 1, pro: 3, staff: Infinity, banned: 0 };
const signIn = {
  canActivate(context) {
    const request = context.switchToHttp().getRequest();
    const id = request.headers.from;
    if (id) request.user = { id, plan: { perMinute: plans[id] } };
    return id !== 'stranger';
  },
};
const left = async (locks: LockService, key: string, limit: number, per: string) =>
  (await locks.rateLimit(key, { limit, per, cost: 0 })).remaining;

async function statuses(count: number, request: () => PromiseLike<{ status: number }>) {
  const all = [];
  for (const _ of range(count)) all.push((await request()).status);
  return all;
}

describe('a limit by plan', () => {
  @Controller()
  @UseGuards(signIn)
  class Api {
    @Get('placeholder')
    @RateLimited('{user.id}', { limit: '{user.plan.perMinute}', per: '1m' })
    async placeholder() {}
    @Get('function')
    @RateLimited('{user.id}', { limit: async (request: any) => plans[request.user.id], per: '1m' })
    async asked(@Req() _request: any) {}
    @Get('address')
    @RateLimited('{ip}:{header.from}', { limit: '{user.plan.perMinute}', per: '1m' })
    async address() {}
  }

  it.each(['/placeholder', '/function', '/address'])('%s gives each caller its own', async (path) => {
    const { http } = await startApp({ lock: redis.options, controllers: [Api] });
    const four = (from: string) => statuses(4, () => http.get(path).set({ from }));
    expect(await four('free')).toEqual([200, 429, 429, 429]);
    expect(await four('pro')).toEqual([200, 200, 200, 429]);
    expect(await four('staff')).toEqual([200, 200, 200, 200]);
    expect(await four('banned')).toEqual([429, 429, 429, 429]);
    expect(await four('without a plan')).toEqual([500, 500, 500, 500]);
    expect((await http.get(path).set({ from: 'staff' })).headers).not.toHaveProperty('x-ratelimit-limit');
  });

  it('gives the number of permits too', async () => {
    const finish = gate();
    @Injectable()
    class Exports {
      @Locked('export:{0.id}', { limit: '{0.seats}' })
      async run(_tenant: { id: string; seats: number }) {
        await finish;
      }
    }
    const { app, reaches } = await startContext({ providers: [Exports] });
    const calls = [1, 3].flatMap((seats) =>
      range(4).map(() => app.get(Exports).run({ id: `t${seats}`, seats })),
    );
    await reaches('export:t1', 1, 3);
    await reaches('export:t3', 3, 1);
    finish.open();
    await Promise.all(calls);
    await expect(app.get(Exports).run({ id: 't', seats: 0 })).rejects.toThrow(
      /limit \{0.seats\} of Exports.run/,
    );
  });
});

describe.each(platforms)("the module's limits on %s", (platform) => {
  @Controller()
  class Plain {
    @Get('plain')
    plain() {}
    @SkipRateLimit()
    @Get('health')
    health() {}
    @Get('same')
    @RateLimited('api:{ip}', { limit: 2, per: '1h', counts: 'calls' })
    async same() {}
    @Get('busy')
    @Locked('busy', { wait: 0 })
    async busy() {}
  }
  @Controller('own')
  @SkipRateLimit()
  @RateLimited('own', { limit: 1, per: '1h' })
  class Own {
    @Get()
    limited() {}
    @Get('free')
    @SkipRateLimit()
    free() {}
  }
  const byAddress = { key: 'api:{ip}', limit: 3, per: '1h' };
  const start = (...rateLimits) =>
    startApp({
      platform,
      lock: { ...redis.options, rateLimits },
      controllers: [Plain, Own],
      providers: [{ provide: APP_GUARD, useValue: signIn }],
    });

  it('count every route before the guards, but for those that are exempt', async () => {
    const { http } = await start({ ...byAddress, skip: async (request) => request.headers.from === 'staff' });
    await http.get('/plain').set({ from: 'stranger' }).expect(403);
    expect(await statuses(3, () => http.get('/plain'))).toEqual([200, 200, 429]);
    await http.get('/plain').expect('retry-after', /^3\d\d\d$/);
    await http.get('/plain').set({ from: 'staff' }).expect(200);
    await http.get('/health').expect(200);
    expect(await statuses(2, () => http.get('/own'))).toEqual([200, 429]);
    await http.get('/own/free').expect(200);
  });

  it('count after the guards where they read the user, and a refusal there costs nothing', async () => {
    const byPlan = { key: '{user.id}', limit: (request) => request.user.plan.perMinute, per: '1m' };
    const { http, locks } = await start(byAddress, byPlan);
    expect(await statuses(4, () => http.get('/plain').set({ from: 'free' }))).toEqual([200, 429, 429, 429]);
    await locks.acquire('busy', { renew: false });
    await http.get('/busy').set({ from: 'pro' }).expect(409);
    expect([await left(locks, 'api:127.0.0.1', 3, '1h'), await left(locks, 'pro', 3, '1m')]).toEqual([2, 3]);
  });

  it('count a call once where its route has a stricter limit on the same key and `per`', async () => {
    const { http } = await start(byAddress);
    expect(await statuses(4, () => http.get('/same'))).toEqual([200, 200, 429, 429]);
    expect(await statuses(2, () => http.get('/plain'))).toEqual([200, 429]);
  });
});

it.each([
  [{}, /`rateLimits` must be an array/],
  [[{ limit: 1, per: '1m' }], /`key`.*rateLimits\[0\]/],
  [[{ key: 'a', limit: 1, per: '1m', skip: true }], /`skip`/],
  [[{ key: 'a', limit: 'a {user.plan}', per: '1m' }], /`limit` must be one placeholder/],
  [[{ key: '{header.authorization}', limit: 1, per: '1m' }], /credential/],
  [[{ key: (request) => request.ip, limit: 1, per: '1m' }], /needs `counts`.*rateLimits\[0\]/],
  [[{ key: '{ip}', limit: (request) => request.most, per: '1m' }], /needs `counts`/],
  [[{ key: '{body.username}', limit: 1, per: '1m' }], /needs `counts`/],
  [[{ key: '{header.x-api-key|hash}', limit: 1, per: '1m' }], /needs `counts`/],
  [[{ key: '{header.Authorization}', limit: 1, per: '1m' }], /\{user.id\}.*\|hash/],
  [[{ key: 'a', limit: 1, per: '1m', counts: 'failures', cost: 1 }], /`cost` must be left out/],
])('start-up refuses %j as `rateLimits`', (rateLimits: any, cause) =>
  expect(startContext({ lock: { ...redis.options, rateLimits } })).rejects.toThrow(cause),
);

describe.each(['calls', 'requests'] as const)('stacked limits that count %s', (counts) => {
  @Controller()
  @RateLimited('day', { limit: 100, per: '1d', counts })
  class Api {
    @Get()
    @RateLimited('minute', { limit: 10, per: '1m', counts })
    async get() {}
    @Get('twice')
    @RateLimited('same', { limit: 5, per: '1m', counts })
    @RateLimited('same', { limit: 3, per: '60s', counts })
    async twice() {}
    @Get('dear')
    @RateLimited('same', { limit: 5, per: '1m', counts })
    @RateLimited('same', { limit: 5, per: '1m', cost: 2, counts })
    async dear() {}
    @Get('locked')
    @RateLimited('minute', { limit: 10, per: '1m', counts })
    @Locked('busy', { wait: 0 })
    async locked() {}
  }

  it('use up nothing of the day for a request that the minute refuses', async () => {
    const apps = await Promise.all(range(2).map(() => startApp({ lock: redis.options, controllers: [Api] })));
    const all = await Promise.all(range(100).map((index) => apps[index % 2].http.get('/')));
    expect(all.filter(({ status }) => status === 200)).toHaveLength(10);
    expect(all.find(({ status }) => status === 429).headers['x-ratelimit-limit']).toBe('10');
    expect(await left(apps[0].locks, 'day', 100, '1d')).toBe(90);
  });

  it('count a call once if they have the same key and `per`, and the stricter holds', async () => {
    const { http } = await startApp({ lock: redis.options, controllers: [Api] });
    expect(await statuses(4, () => http.get('/twice'))).toEqual([200, 200, 200, 429]);
  });

  it('count the greater cost if they have the same key and `per`', async () => {
    const { http } = await startApp({ lock: redis.options, controllers: [Api] });
    expect(await statuses(3, () => http.get('/dear'))).toEqual([200, 200, 429]);
  });

  it('use up nothing for a call whose lock is busy', async () => {
    const { http, locks } = await startApp({ lock: redis.options, controllers: [Api] });
    await locks.acquire('busy', { renew: false });
    await http.get('/locked').expect(409);
    expect([await left(locks, 'day', 100, '1d'), await left(locks, 'minute', 10, '1m')]).toEqual([100, 10]);
  });
});

it('a call with three rate limits takes one round trip', async () => {
  @Injectable()
  class Mailer {
    @RateLimited('second', { limit: 100, per: '1s' })
    @RateLimited('minute', { limit: async () => 100, per: '1m' })
    @RateLimited('day', { limit: 100, per: '1d' })
    async send() {}
  }
  const proxy = await startProxy(redis.server);
  afterTest(() => proxy.stop());
  const { app } = await startContext({ lock: { ...redis.options, redis: proxy.url }, providers: [Mailer] });
  const { locks } = await startContext({ lock: redis.options });
  await app.get(Mailer).send();
  proxy.hold('replies');
  const call = app.get(Mailer).send();
  // All three are counted although no answer has come back.
  await eventually(async () => expect(await left(locks, 'day', 100, '1d')).toBe(98), 1000);
  proxy.heal();
  await call;
});

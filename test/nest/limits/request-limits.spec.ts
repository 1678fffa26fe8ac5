/* eslint-disable @typescript-eslint/no-unused-vars -- the keys read these arguments */
import { ApolloDriver } from '@nestjs/apollo';
import {
  Body,
  Controller,
  createParamDecorator,
  Get,
  Injectable,
  Ip,
  Post,
  Req,
  Session,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { APP_GUARD } from '@nestjs/core';
import { Args, GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { AuthGuard, PassportStrategy } from '@nestjs/passport';
import { Locked, LockUnavailableError, RateLimited } from 'nestjs-locked';
import { Strategy } from 'passport-local';
import { defer, EMPTY, Observable, retry } from 'rxjs';
import { decorate } from '../../../libs/lock/src/nest/decorators/decorate';
import { failure } from '../../../libs/lock/src/core/contract/store';
import { RedisRates } from '../../../libs/lock/src/stores/redis/features/redis-rates';
import { eventually, failureOf, platforms, startApp, startContext, useRedis } from '../harness';

const redis = useRedis();
const three = { limit: 3, per: '1h' };
const allow = { canActivate: () => true };
const signIn = {
  canActivate: (context) =>
    Boolean((context.getArgByIndex(0).user = { id: context.getArgByIndex(0).headers.from })),
};
const CurrentUser = createParamDecorator((_, context) => context.getArgByIndex(0).user);

async function statuses(count: number, send: (index: number) => PromiseLike<{ status: number }>) {
  const all = [];
  for (let index = 0; index < count; index++) all.push((await send(index)).status);
  return all;
}

describe.each(platforms)('a rate limit on %s', (platform) => {
  it.each([
    ['{ip}', 'login:{ip}', {}],
    ['an @Ip() argument', 'login:{0}', {}],
    ['a function of an @Ip() argument', (ip: string) => `login:${ip}`, {}],
    ['the name in the body', 'login:{body.username}', { counts: 'requests' }],
  ])(
    "by %s refuses the fourth wrong password before passport's guard sees it",
    async (_, key: any, counts) => {
      const checked = [];
      @Injectable()
      class Passwords extends PassportStrategy(Strategy) {
        validate(username: string, password: string) {
          checked.push(password);
          return password === 'right' && { username };
        }
      }
      @Controller()
      class Login {
        @Post('login')
        @RateLimited(key, { ...three, ...counts })
        @UseGuards(AuthGuard('local'))
        async login(@Ip() _ip: string, @Body() _body: object) {}
      }
      const { http } = await startApp({
        platform,
        lock: redis.options,
        controllers: [Login],
        providers: [Passwords],
      });
      const login = (password: string) => http.post('/login').send({ username: 'ann', password });

      await login('right').expect(201).expect('x-ratelimit-remaining', '2');
      expect(await statuses(20, () => login('wrong'))).toEqual([401, 401, ...Array(18).fill(429)]);
      const { headers, body } = await login('right').expect(429);
      expect(body.code).toBe('RATE_LIMITED');
      expect(Number(headers['retry-after'])).toBeGreaterThan(3500);
      expect(checked).toHaveLength(3);
    },
  );

  it('counts requests before global guards and pipes, however the path is spelt', async () => {
    const guard = { canActivate: jest.fn(() => false) };
    @Controller()
    class Login {
      @Get('login')
      @RateLimited('{ip}', { limit: 2, per: '1h' })
      async login() {}
    }
    const { http } = await startApp({
      platform,
      controllers: [Login],
      providers: [{ provide: APP_GUARD, useValue: guard }],
      fastify: { routerOptions: { caseSensitive: false, ignoreTrailingSlash: true } },
      setup: (app) => app.useGlobalGuards(guard),
    });
    const paths = ['/login', '/LOGIN/', '/login?x=1', '/Login', '/login/'];
    expect(await statuses(5, (index) => http.get(paths[index]))).toEqual([403, 403, 429, 429, 429]);
    await http.head('/login').expect(429);
    expect(guard.canActivate).toHaveBeenCalledTimes(2);
  });

  it("lets no stranger use up a signed-in user's limit", async () => {
    @Controller()
    class Search {
      @Get()
      @UseGuards(signIn, { canActivate: (context) => context.getArgByIndex(0).headers.password === 'right' })
      @RateLimited('{ip}:{user.id}', { limit: 1, per: '1h' })
      async search() {}
    }
    const { http } = await startApp({ platform, controllers: [Search] });
    const passwords = ['wrong', 'wrong', 'right', 'right'];
    const search = (index: number) => http.get('/').set({ from: 'ann', password: passwords[index] });
    expect(await statuses(4, search)).toEqual([403, 403, 200, 429]);
  });

  it('charges each call its cost, and sends the headers of the tightest limit', async () => {
    @Controller()
    class Mail {
      @Post()
      @RateLimited('all', { limit: 100, per: '1h' })
      @RateLimited('mail', { limit: 10, per: '1m', cost: (count: number) => count })
      @RateLimited('{ip}', { limit: 50, per: '1d', cost: 2 })
      async send(@Body('count') _count: number) {}
    }
    const { http } = await startApp({ platform, controllers: [Mail] });
    async function send(count: unknown) {
      const { status, headers } = await http.post('/').send({ count });
      return [
        status,
        ...['limit', 'remaining', 'reset'].map((name) => Number(headers[`x-ratelimit-${name}`])),
      ];
    }
    expect(await send(7)).toEqual([201, 10, 3, 60]);
    expect(await send(4)).toEqual([429, 10, 3, expect.closeTo(58, -1)]);
    expect(await send('3')).toEqual([201, 10, 0, expect.closeTo(58, -1)]);
    for (const count of [11, -1, 0.5, null])
      await http
        .post('/')
        .send({ count })
        .expect(400, /cost.*0 to 10/);
  });

  it.each(['{ip}', '{user.id}'])(
    'by %s on a controller counts all its routes together, and only requests',
    async (key) => {
      class Base {
        @Get('inherited')
        inherited() {
          return 'inherited';
        }
      }
      @RateLimited(key, three)
      @Controller()
      @UseGuards(signIn)
      class Limited extends Base {
        @Get('one')
        one() {
          return 'one';
        }
        @Get('two')
        two() {
          return `${this.one()} two`;
        }
      }
      @Controller('free')
      class Free extends Base {}
      const { http } = await startApp({ platform, controllers: [Limited, Free] });
      const get = (path: string) => http.get(path).set({ from: 'ann' });
      await get('/two').expect('one two');
      await get('/one').expect('one');
      await get('/inherited').expect('inherited');
      await get('/one').expect(429);
      expect((await get('/free/inherited').expect(200)).headers).not.toHaveProperty('x-ratelimit-limit');
    },
  );

  it.each(['{ip}', '{user.id}'])('by %s on a controller covers the routes of its subclasses', async (key) => {
    @RateLimited(key, three)
    @UseGuards(signIn)
    class Base {
      @Get('replaced')
      replaced() {}
    }
    @Controller()
    class Reports extends Base {
      @Get('replaced')
      replaced() {
        return super.replaced();
      }
      @Get('own')
      own() {}
    }
    // A second application must not count each request twice.
    await startContext({ controllers: [Reports] });
    const { http } = await startApp({ platform, controllers: [Reports] });
    const get = (index: number) => http.get(index % 2 ? '/own' : '/replaced').set({ from: 'ann' });
    expect(await statuses(5, get)).toEqual([200, 200, 200, 429, 429]);
  });

  it('counts each alias of a GraphQL resolver before its guard', async () => {
    @Resolver()
    class Login {
      @Query(() => String, { nullable: true })
      @UseGuards({ canActivate: (context) => context.getArgByIndex(1).name === 'ann' })
      @RateLimited('{ip}:{payload.name}', { limit: 2, per: '1h' })
      async login(@Args('name') name: string) {
        return name;
      }
    }
    const imports = [
      GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false }),
    ];
    const { http } = await startApp({ platform, imports, providers: [Login] });
    async function codes(name: string) {
      const query = `{ ${['a', 'b', 'c'].map((alias) => `${alias}: login(name: "${name}")`).join(' ')} }`;
      return (await http.post('/graphql').send({ query })).body.errors
        .map(({ extensions }) => extensions.code)
        .sort();
    }
    expect(await codes('bob')).toEqual(['FORBIDDEN', 'FORBIDDEN', 'RATE_LIMITED']);
    expect(await codes('ann')).toEqual(['RATE_LIMITED']);
  });
});

describe.each(['{ip}', 'calls'])('a call that is counted by %s and then gets 503', (key) => {
  const refuse = (): never => {
    throw new LockUnavailableError('inner');
  };
  let refusals: number;
  const orderKey = () => (refusals-- > 0 ? refuse() : 'order');
  @Controller()
  class Orders {
    @Get('refused')
    @RateLimited(key, three)
    @Locked('outer')
    @Locked(orderKey)
    async refused() {}
    @Get('retried')
    @UseInterceptors({ intercept: (_, next) => next.handle().pipe(retry(1)) })
    @RateLimited(key, three)
    @Locked(orderKey)
    async retried() {}
    @Get('started')
    @RateLimited(key, three)
    @Locked('outer')
    async started() {
      await this.inner();
    }
    @Get('refused-stream')
    @RateLimited(key, three)
    @Locked(orderKey)
    refusedStream(): Observable<void> {
      return EMPTY;
    }
    @Get('streamed')
    @Locked('outer')
    @RateLimited(key, three)
    streamed(): Observable<void> {
      return defer(() => this.inner());
    }
    @Locked(refuse)
    async inner() {}
  }

  it.each([
    ['has used up nothing if its method never started', '/refused', 503, 3],
    ['has used up nothing if its stream never started', '/refused-stream', 503, 3],
    ['counts once if an interceptor tries it again', '/retried', 200, 2],
    ['stays counted if its method had started', '/started', 503, 2],
    ['stays counted if its stream had started', '/streamed', 503, 2],
  ])('%s', async (_, path, status, remaining) => {
    refusals = 1;
    const { http, locks } = await startApp({ lock: redis.options, controllers: [Orders] });
    await http.get(path).expect(status);
    const peek = () => locks.rateLimit(key === 'calls' ? key : '127.0.0.1', { ...three, cost: 0 });
    await eventually(async () => expect((await peek()).remaining).toBe(remaining), 3000);
  });
});

it('a request whose second limit gets 503 has used up nothing of its first', async () => {
  @Controller()
  class Login {
    @Get()
    @RateLimited('first:{ip}', three)
    @RateLimited('second:{ip}', three)
    async login() {}
  }
  const { http, locks } = await startApp({ lock: redis.options, controllers: [Login] });
  await redis.server.client.set('test:~locked:rate:3600000:second:127.0.0.1', 'no window');
  await http.get('/').expect(503).expect('x-ratelimit-remaining', '2');
  const peek = () => locks.rateLimit('first:127.0.0.1', { ...three, cost: 0 });
  await eventually(async () => expect((await peek()).remaining).toBe(3), 3000);
});

describe.each(['{ip}', 'calls'])('a limit of thousands by %s', (template) => {
  const many = { limit: 10_000, per: '1h' };
  const key = template === 'calls' ? template : '127.0.0.1';
  const entries = () => redis.server.client.zcard(`${redis.options.prefix}~locked:rate:3600000:${key}`);
  let meanwhile: () => Promise<unknown>;
  @Controller()
  class Orders {
    @Get('refused')
    @RateLimited(template, many)
    @Pausing()
    async refused() {}
    @Get('served')
    @RateLimited(template, many)
    async served() {}
    @Get('forbidden')
    @UseGuards({ canActivate: () => false })
    @RateLimited(template, many)
    async forbidden() {}
  }
  /** As a lock does that waits through an outage. */
  function Pausing() {
    const run = async () => {
      await meanwhile();
      throw new LockUnavailableError('order');
    };
    return decorate({ name: 'Pausing', prepare: () => ({ run }) });
  }
  async function crowded() {
    const { http, locks } = await startApp({ lock: redis.options, controllers: [Orders] });
    const crowd = () => Promise.all(Array.from({ length: 1500 }, () => locks.rateLimit(key, many)));
    const remaining = async () => (await locks.rateLimit(key, { ...many, cost: 0 })).remaining;
    await remaining();
    await crowd();
    await remaining();
    return { http, crowd, remaining };
  }

  it('takes back a call that got 503, however many have come after it', async () => {
    const { http, crowd, remaining } = await crowded();
    meanwhile = crowd;
    // The outage is not over when the response ends.
    jest.spyOn(RedisRates.prototype, 'uncount').mockResolvedValueOnce(failure(new Error('away'), false));
    await http.get('/refused').expect(503);
    await eventually(async () => expect(await remaining()).toBe(7000), 3000);
  });

  it('keeps no entry for each request that has ended', async () => {
    const { http, remaining } = await crowded();
    await statuses(10, (index) => http.get(index % 2 ? '/served' : '/forbidden'));
    expect(await remaining()).toBe(template === 'calls' ? 8495 : 8490);
    // The one more is the ledger.
    await eventually(async () => expect(await entries()).toBe(1024 + 1), 3000);
  });
});

it('a limit of thousands keeps no entry for a GraphQL call that a guard turned away', async () => {
  const many = { limit: 10_000, per: '1h' };
  @Resolver()
  class Login {
    @Query(() => String, { nullable: true })
    @UseGuards({ canActivate: () => false })
    @RateLimited('{ip}', many)
    async login() {}
  }
  const imports = [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })];
  const { http, locks } = await startApp({ lock: redis.options, imports, providers: [Login] });
  for (let call = 0; call < 64; call++) await locks.rateLimit('127.0.0.1', { ...many, cost: 16 });
  await http.post('/graphql').send({ query: '{ login }' });
  const last = () => redis.server.client.zrange('test:~locked:rate:3600000:127.0.0.1', -1, -1);
  await eventually(async () => expect((await last())[0]).toMatch(/^#/), 25_000);
}, 40_000);

describe('start-up', () => {
  function start(key: any, options = {}) {
    @Controller()
    @UseGuards(allow)
    class Login {
      @Post()
      @RateLimited(key, { ...three, ...options })
      async login(
        @Req() _request: object,
        @Body() _body: object,
        @Ip() _ip: string,
        @CurrentUser() _user: object,
        @Session() _session: object,
      ) {}
    }
    return startContext({ controllers: [Login] });
  }

  it.each([
    ['{body.name}', {}, /needs `counts`/],
    ['{header.x-api-key|hash}', {}, /needs `counts`/],
    ['{0.query.name}', {}, /needs `counts`/],
    ['{ip}:{3.id}', {}, /needs `counts`/],
    ['{3.id}', {}, /needs `counts`/],
    ['{0.cookies.id}', {}, /needs `counts`/],
    [(_request, body) => body.name, {}, /needs `counts`/],
    [(request) => request.ip, {}, /needs `counts`/],
    ['{3.id}', { counts: 'requests' }, /custom parameter/],
    ['{4.id}', { counts: 'requests' }, /@Session/],
    ['key', { counts: 'all' }, /`counts` must be requests or failures or calls/],
    ['key', { cost: 4 }, /`cost`.*limit, 3/],
    ['key', { onUnavailable: 'skip' }, /`onUnavailable`/],
  ])('fails for %s with %j behind a guard', async (key, options, cause) => {
    const { message } = await failureOf(start(key, options));
    expect(message).toMatch(cause);
    expect(message).toContain('Login.login');
  });

  it.each([
    ['{body.name}', { counts: ' Calls ' }],
    ['{user.id}:{body.name}', {}],
    ['{0.user.id}:{body.name}', {}],
    ['{3.id}', { counts: 'calls' }],
    ['{0.params.id}', {}],
    ['{0.cookies.id}', { counts: 'requests' }],
    [(request) => request.user.id, { counts: 'calls' }],
    [(request) => request.ip, { counts: 'requests' }],
  ])('succeeds for %s with %j behind a guard', async (key, options) => {
    await expect(start(key, options)).resolves.toBeDefined();
  });

  it('fails for an inherited route behind the guard of a subclass', async () => {
    class Base {
      @Post()
      @RateLimited('{body.name}', three)
      async login(@Body() _body: object) {}
    }
    @Controller()
    @UseGuards(allow)
    class Login extends Base {}
    await expect(startContext({ controllers: [Login] })).rejects.toThrow(/needs `counts`/);
  });

  it('fails where there is no request to count, and on a class without routes', async () => {
    @Injectable()
    class Mailer {
      @RateLimited('mail', { ...three, counts: 'requests' })
      async send() {}
    }
    await expect(startContext({ providers: [Mailer] })).rejects.toThrow(
      /only on an HTTP route.*Mailer\.send/,
    );
    expect(() => RateLimited('mail', three)(Mailer)).toThrow('Mailer has none');
  });
});

import { ApolloDriver } from '@nestjs/apollo';
import {
  Controller,
  Injectable,
  Post,
  Query as QueryParam,
  UnauthorizedException,
  UseFilters,
  UseGuards,
} from '@nestjs/common';
import { Args, GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { AuthGuard, PassportStrategy } from '@nestjs/passport';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { RateLimited } from 'nestjs-locked';
import { instrumentLocks } from 'nestjs-locked/otel';
import { Strategy } from 'passport-local';
import { range } from '../../contract/helpers';
import { afterTest, eventually, gate, platforms, send, startApp, startContext, useRedis } from '../harness';

const redis = useRedis();
const five = { limit: 5, per: '15m', counts: 'failures', blockFor: '1h' } as const;
const look = (locks) => locks.rateLimit('login:127.0.0.1', { limit: 5, per: '15m', cost: 0 });

describe.each(platforms)("`counts: 'failures'` on %s", (platform) => {
  async function start(hold?: Promise<void>) {
    const checked = [];
    @Injectable()
    class Passwords extends PassportStrategy(Strategy) {
      async validate(username: string, password: string) {
        checked.push(password);
        if (password === 'outage') throw new Error('the database is away');
        if (password === 'right') await hold;
        return password === 'right' && { username };
      }
    }
    const redirect = { catch: (_, host) => host.switchToHttp().getResponse().status(302).send() };
    @Controller()
    class Login {
      @Post('login')
      @RateLimited('login:{ip}', five)
      @UseGuards(AuthGuard('local'))
      async login() {}
      @Post('form')
      @RateLimited('login:{ip}', five)
      @UseGuards({ canActivate: (context) => context.getArgByIndex(0).query.by !== 'guard' })
      @UseFilters(redirect)
      async form(@QueryParam('by') by: string) {
        if (by) throw new UnauthorizedException();
      }
    }
    const spec = { platform, lock: redis.options, controllers: [Login], providers: [Passwords] };
    const apps = [await startApp(spec), await startApp(spec)];
    const login = (password: string, index = 0) =>
      apps[index % 2].http.post('/login').send({ username: 'ann', password });
    return { ...apps[0], checked, login };
  }

  it("lets five of fifty parallel wrong passwords reach passport's guard, and then blocks until a reset", async () => {
    const { login, checked, locks } = await start();
    const all = await Promise.all(range(50).map((index) => login('wrong', index)));
    expect(all.map(({ status }) => status).sort()).toEqual([...Array(5).fill(401), ...Array(45).fill(429)]);
    await eventually(async () => expect((await look(locks)).retryAfter).toBeGreaterThan(3_500_000));
    await login('right')
      .expect(429)
      .expect('retry-after', /^3[56]\d\d$/);
    expect(checked).toHaveLength(5);
    await locks.resetRateLimit('login:127.0.0.1', five);
    await login('right').expect(201);
  });

  it('never uses the limit up for right passwords, and they forgive no failure', async () => {
    const { login, locks } = await start();
    await login('wrong').expect(401);
    for (const index of range(20)) await login('right', index).expect(201);
    await eventually(async () => expect((await look(locks)).remaining).toBe(4));
  });

  it('starts no block for attempts that are still in progress, and has the caller try again in a second', async () => {
    const finish = gate();
    const { login, checked, locks } = await start(finish);
    const slow = range(4).map((index) => send(login('right', index)));
    await eventually(() => expect(checked).toHaveLength(4));
    await login('wrong').expect(401);
    await login('right').expect(429).expect('retry-after', '1');
    finish.open();
    await Promise.all(slow);
    await eventually(
      async () => expect(await look(locks)).toMatchObject({ allowed: true, remaining: 4 }),
      3000,
    );
  });

  it("counts the server's own errors, but starts no block for them", async () => {
    const { login, locks } = await start();
    for (let call = 0; call < 5; call++) await login('outage').expect(500);
    await login('right')
      .expect(429)
      .expect('retry-after', /^(8\d\d|900)$/);
    expect((await look(locks)).retryAfter).toBeLessThanOrEqual(900_000);
  });

  it('counts a failure that a filter has turned into a redirect', async () => {
    const { http, locks } = await start();
    for (const index of range(4)) await http.post(`/form?by=${index % 2 ? 'guard' : 'method'}`).expect(302);
    await http.post('/form').expect(201).expect('x-ratelimit-remaining', '0');
    await eventually(async () => expect((await look(locks)).remaining).toBe(1), 3000);
  });
});

it("a client that leaves before the verdict has used up an attempt of the module's limit", async () => {
  const [entered, verdict] = [gate(), gate()];
  @Controller()
  class Login {
    @Post()
    async login() {
      entered.open();
      await verdict;
    }
  }
  const lock = { ...redis.options, rateLimits: [{ key: 'login:{ip}', ...five, limit: 1 }] };
  const { connect, locks } = await startApp({ lock, controllers: [Login] });
  const guess = connect('POST', '/');
  await entered;
  await guess.leave();
  await eventually(async () => expect((await look(locks)).retryAfter).toBeGreaterThan(3_500_000), 3000);
});

it('without `blockFor`, a caller whose attempts have all failed is told to wait for the window', async () => {
  @Controller()
  class Login {
    @Post()
    @RateLimited('login:{ip}', { ...five, blockFor: undefined })
    async login() {
      throw new UnauthorizedException();
    }
  }
  const { http } = await startApp({ lock: redis.options, controllers: [Login] });
  for (let call = 0; call < 5; call++) await http.post('/').expect(401);
  await http
    .post('/')
    .expect(429)
    .expect('retry-after', /^(8\d\d|900)$/);
});

it("`counts: 'failures'` counts a resolver's errors", async () => {
  @Resolver()
  class Login {
    @Query(() => String)
    @RateLimited('login:{ip}', five)
    async login(@Args('password') password: string) {
      if (password !== 'right') throw new UnauthorizedException();
      return 'welcome';
    }
  }
  const imports = [GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false })];
  const { http, locks } = await startApp({ imports, providers: [Login] });
  const login = async (password: string) =>
    (await http.post('/graphql').send({ query: `{ login(password: "${password}") }` })).body;
  for (let call = 0; call < 8; call++) expect((await login('right')).data).toEqual({ login: 'welcome' });
  for (let call = 0; call < 5; call++)
    expect((await login('wrong')).errors[0].extensions.code).toBe('UNAUTHENTICATED');
  await eventually(async () => expect((await look(locks)).retryAfter).toBeGreaterThan(3_500_000));
});

it('the metrics say what limits have used, how long turns took, and when a block or a pause began', async () => {
  const reader = new (class extends MetricReader {
    async onForceFlush() {}
    async onShutdown() {}
  })();
  afterTest(instrumentLocks({ meterProvider: new MeterProvider({ readers: [reader] }) }));
  const { locks } = await startContext();
  for (let call = 0; call < 4; call++)
    await locks.rateLimit('a', { limit: 4, cost: 2, per: '1h', blockFor: '1h', label: 'sms' });
  const options = {
    limits: { tokens: { limit: 900, per: '1h' } },
    cost: { tokens: 500 },
    label: 'llm',
    wait: 0,
  };
  await locks.pace('b', (turn) => Promise.all([turn.settle({ tokens: 70 }), turn.pause('1m')]), options);
  await expect(locks.pace('b', () => {}, options)).rejects.toMatchObject({ code: 'LOCK_BUSY' });
  await eventually(async () => {
    const series = (await reader.collect()).resourceMetrics.scopeMetrics[0].metrics.flatMap(
      ({ descriptor, dataPoints }) =>
        dataPoints.map(({ attributes, value }) => [
          [descriptor.name, ...Object.values(attributes)].join(' '),
          value.count ?? value,
        ]),
    );
    expect(Object.fromEntries(series.filter(([name]) => /^lock\.(rate|pace)/.test(name)))).toEqual({
      'lock.rate.used sms': 4,
      'lock.rate_limited sms': 2,
      'lock.rate.blocks sms': 1,
      'lock.rate.used llm tokens': 70,
      'lock.rate.blocks llm': 1,
      'lock.pace.wait.duration llm granted': 1,
      'lock.pace.wait.duration llm gave up': 1,
    });
  }, 3000);
});

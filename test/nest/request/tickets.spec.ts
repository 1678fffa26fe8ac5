// Which request a call belongs to, when someone else's decorator stands between it and ours.
import { inspect } from 'node:util';
import { ApolloDriver } from '@nestjs/apollo';
import { applyDecorators, Body, Controller, Get, Ip, Post, UseGuards, UseInterceptors } from '@nestjs/common';
import { GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { Idempotent, Locked, LockService, RateLimited } from 'nestjs-locked';
import { lastValueFrom, of } from 'rxjs';
import { signIn } from '../replay/helpers';
import { around } from '../around';
import { eventually, logged, send, startApp } from '../harness';

/** Holds calls until `size` have come. The last to come then starts them all, in its own async context. */
function batch(size: number) {
  const starts: (() => void)[] = [];
  const add = (call: () => unknown) =>
    new Promise((resolve) => {
      if (starts.push(() => resolve(call())) >= size) for (const start of starts.splice(0)) start();
    });
  return { starts, add, decorator: around((proceed, args) => add(() => proceed(...args))) };
}

const copying = around((proceed, args) => proceed(...structuredClone(args)));

/** `applyDecorators`, in the order in which they would be written. */
const stack = (...decorators: any[]) => applyDecorators(...decorators.reverse());

describe.each(['route', 'inherited route', 'resolver'])('on a %s', (kind) => {
  /** Gives the function with which a user calls the method, which answers with the key of its lock. */
  async function start(...decorators: unknown[]) {
    const graphql = kind === 'resolver';
    class Base {
      @(graphql ? Query(() => String) : Get())
      @stack(...decorators)
      async who(...args: unknown[]) {
        // GraphQL passes four of its own.
        expect(args).toHaveLength(graphql ? 4 : 0);
        return app.get(LockService).current()?.key ?? 'no lock';
      }
    }
    const Host = kind === 'inherited route' ? class extends Base {} : Base;
    applyDecorators(graphql ? Resolver() : Controller(), UseGuards(signIn))(Host);
    const imports = [
      GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true, playground: false }),
    ];
    const { app, http } = await startApp(graphql ? { imports, providers: [Host] } : { controllers: [Host] });
    return async (user: string): Promise<string> => {
      const request = graphql ? http.post('/graphql').send({ query: '{ who }' }) : http.get('/');
      const { body, text, ok } = await request.set('Authorization', user);
      return (graphql ? body.data?.who : ok && text) || 'failed';
    };
  }
  const users = ['ann', 'bob', 'cy', 'di', 'ed', 'flo'];
  const own = users.map((user) => expect.stringContaining(`for:${user}`));

  it('an interceptor that queues calls mixes up no requests', async () => {
    const { add } = batch(users.length);
    const intercept = async (_, next) => of(await add(() => lastValueFrom(next.handle())));
    const call = await start(UseInterceptors({ intercept }), Idempotent('for:{user.id}'));
    expect(await Promise.all(users.map(call))).toEqual(own);
  });

  it('a second try has the request too, and a log of the arguments shows nothing of it', async () => {
    let shown: string;
    const twice = around(async (proceed, args) => {
      shown = inspect(args.at(-1)) + JSON.stringify(args.at(-1));
      await proceed(...args);
      return proceed(...args);
    });
    expect(await (await start(twice, Locked('for:{user.id}')))('ann')).toBe('for:ann');
    expect(shown).toBe('{}{}');
  });

  it.each([
    ['@Idempotent', [Idempotent('all', { shared: true })]],
    ['@Locked', [Locked('for:{user.id}')]],
    ['the lower of two', [Locked('all'), Idempotent('all', { shared: true })]],
  ])('%s fails, and names the fix, under a decorator that drops arguments', async (_, ours) => {
    const drops = around((proceed) => proceed());
    const call = await start(drops, ...ours);
    expect(await call('ann')).toBe('failed');
    expect(logged(/pass on all.*below/)).toHaveLength(1);
  });
});

describe('where no key reads the request', () => {
  async function start(...decorators: unknown[]) {
    @Controller()
    class Orders {
      @Get()
      @stack(...decorators)
      async find(@Ip() ip: string) {
        return ip;
      }
    }
    return startApp({ controllers: [Orders] });
  }

  it("a waiter leaves the queue with its own client, and not with another request's", async () => {
    const { starts, decorator } = batch(2);
    const { http, locks, connect, reaches } = await start(decorator, Locked('order', { wait: '1m' }));
    const held = await locks.acquire('order');
    const stays = send(http.get('/'));
    await eventually(() => expect(starts).toHaveLength(1));
    const other = connect('GET', '/');
    await reaches('order', 1, 2);
    await other.leave();
    await reaches('order', 1, 1);
    await held.release();
    expect((await stays).status).toBe(200);
  });

  it('a decorator may drop the ticket, and each refused request is still told when to try again', async () => {
    const drops = around((proceed, [ip]) => proceed(ip));
    const { http, locks } = await start(drops, Locked('order', { wait: 0 }));
    await http.get('/').expect(200);
    const held = await locks.acquire('order');
    await Promise.all([1, 2].map(() => http.get('/').expect(409).expect('Retry-After', /\d/)));
    await held.release();
  });

  it('a request is counted once', async () => {
    const { http } = await start(batch(3).decorator, RateLimited('{0}', { limit: 3, per: '1m' }));
    await Promise.all([1, 2, 3].map(() => http.get('/').expect(200)));
  });
});

it('a call by hand has no request and needs none, also through a reference from before start-up', async () => {
  let runs = 0;
  @Controller()
  class Orders {
    @Get('wrapped')
    @around(async (proceed, args) => proceed(...args))
    @Idempotent('wrapped')
    async wrapped(...args: unknown[]) {
      return [++runs, ...args];
    }
    @Get('bare')
    @Idempotent('bare')
    async bare() {
      return ++runs;
    }
  }
  const { bare } = Orders.prototype;
  const orders = (await startApp({ controllers: [Orders] })).app.get(Orders);
  for (let n = 0; n < 2; n++)
    expect([await orders.wrapped('a'), await bare.call(orders)]).toEqual([[1, 'a'], 2]);
});

it("an override that calls an idempotent route through super gives no user another's result", async () => {
  class Base {
    @Post()
    @Idempotent('all')
    async pay() {}
  }
  @Controller()
  @UseGuards(signIn)
  class Own extends Base {
    @Post()
    override async pay() {
      return super.pay();
    }
  }
  const { http } = await startApp({ controllers: [Own] });
  await http.post('/').set('Authorization', 'ann').expect(500);
  expect(logged(/Base\.pay.*override/)).toHaveLength(1);
});

it('behind a decorator that copies the arguments, a limit on requests fails rather than count twice', async () => {
  const rate = { limit: 2, per: '1m' };
  @Controller()
  class Logins {
    @Post('address')
    @copying
    @RateLimited('{0}', rate)
    async byAddress(@Ip() ip: string, @Body() body: object) {
      return [ip, body];
    }
    @Post('name')
    @copying
    @RateLimited('{body.name}', { ...rate, counts: 'Requests' as any })
    async byName(@Body() body: object) {
      return body;
    }
  }
  const { http } = await startApp({ controllers: [Logins] });
  for (const path of ['/address', '/name']) await http.post(path).send({ name: 'ann' }).expect(500);
  expect(logged(/Logins\.by(Address|Name).*pass on all of its arguments/)).toHaveLength(2);
});

it('an async method still looks like one to a decorator above ours, as one for tracing may ask', () => {
  class Orders {
    @Locked('order')
    async pay() {}
  }
  expect(Orders.prototype.pay.constructor.name).toBe('AsyncFunction');
});

it.each([
  ['first', (args) => ['transaction', ...args]],
  ['last', (args) => [...args, 'transaction']],
  ['in the first place', ([, ...rest]) => ['transaction', ...rest]],
])('on a route with no parameters, an argument that a decorator puts %s arrives', async (_, change) => {
  @Controller()
  class Orders {
    @Get()
    @around((proceed, args) => proceed(...change(args as [unknown])))
    @Locked('order:{ip}')
    async find(...args: unknown[]) {
      return args;
    }
  }
  await (await startApp({ controllers: [Orders] })).http.get('/').expect(200, ['transaction']);
});

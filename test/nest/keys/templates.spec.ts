/* eslint-disable @typescript-eslint/no-unused-vars -- the templates read these arguments */
import {
  Body,
  Controller,
  DefaultValuePipe,
  Get,
  Injectable,
  Param,
  ParseIntPipe,
  Post,
  Query,
  Scope,
} from '@nestjs/common';
import { Locked, LockService, RateLimited } from 'nestjs-locked';
import { failureOf, platforms, startApp, startContext } from '../harness';

describe.each(platforms)('a key template on %s', (platform) => {
  let runs: number;
  @Controller()
  class Keys {
    constructor(private readonly locks: LockService) {}
    private held() {
      runs++;
      return { key: this.locks.current().key };
    }
    @Get('named/:shop/:id')
    @Locked('shop:{param.shop}:order:{param.id}:{query.page}')
    async named(
      @Query('page', new DefaultValuePipe(1), ParseIntPipe) _page: number,
      @Param('id', ParseIntPipe) _id: number,
      @Param('shop') _shop: string,
    ) {
      return this.held();
    }
    @Get('whole/:id')
    @Locked('{param.id}/{query.user}')
    async whole(@Param() _params: object, @Query() _query: object) {
      return this.held();
    }
    @Post('body')
    @Locked('user:{body.user.id}')
    async body(@Body() _body: object) {
      return this.held();
    }
    @Post('field')
    @Locked('user:{body.user.id}')
    async field(@Body('other') _other: string, @Body('user') _user: object) {
      return this.held();
    }
    @Post('position')
    @Locked('user:{0.user.id}')
    async position(@Body() _body: object) {
      return this.held();
    }
    @Post('function')
    @RateLimited((body: any) => body.limited, { limit: 5, per: '1m' })
    @Locked((body: any) => ['shop', body.locked])
    async byFunction(@Body() _body: object) {
      return this.held();
    }
    @Get('both/:id')
    @Locked('order:{param.id}')
    async both(@Param() _params: object, @Param('id', ParseIntPipe) _id: number) {
      return this.held();
    }
  }
  const start = () => ((runs = 0), startApp({ platform, controllers: [Keys] }));

  it('reads named and whole arguments, after their pipes', async () => {
    const { http } = await start();
    await http.get('/named/north/007').expect({ key: 'shop:north:order:7:1' });
    await http.get('/whole/7?user=ann').expect({ key: '7/ann' });
    await http.get('/both/007').expect({ key: 'order:7' });
    for (const path of ['/body', '/field', '/position']) {
      await http
        .post(path)
        .send({ user: { id: 0 } })
        .expect({ key: 'user:0' });
    }
  });

  it('answers 400 where a key function gives a key that is too long', async () => {
    const { http } = await start();
    const body = { limited: 'a', locked: 'b' };
    await http.post('/function').send(body).expect(201);
    for (const field of Object.keys(body))
      await http
        .post('/function')
        .send({ ...body, [field]: 'x'.repeat(1025) })
        .expect(400);
  });

  it("keeps a caller's text as text", async () => {
    const { http } = await start();
    const id = "$& $1 {param.id} {0} * é\n'";
    await http
      .post('/body')
      .send({ user: { id } })
      .expect({ key: `user:${id}` });
  });

  it('answers 400, naming the field, for a value that is missing, empty, an object or too long', async () => {
    const { http } = await start();
    const ids = [undefined, null, '', {}, [1], { toString: 'x' }, 'x'.repeat(1025), 'é'.repeat(600)];
    for (const path of ['/body', '/field', '/position']) {
      for (const body of [undefined, {}, { user: null }, ...ids.map((id) => ({ user: { id } }))]) {
        const { status, text } = await http.post(path).send(body);
        expect({ path, body, status }).toEqual({ path, body, status: 400 });
        expect(text).toMatch(/body\.user\.id must|too long/);
        expect(text).not.toContain('user:');
      }
    }
    await http.get('/whole/7').expect(400);
    await http.get('/whole/7?user=a&user=b').expect(400);
    expect(runs).toBe(0);
  });
});

describe('a key on a service', () => {
  @Injectable()
  class Keys {
    constructor(private readonly locks: LockService) {}
    @Locked('{0}:{1.owner.id}')
    async template(_kind: unknown, _item: unknown) {
      return this.locks.current().key;
    }
    @Locked((key: any) => key)
    async computed(_key: unknown) {
      return this.locks.current().key;
    }
  }
  const start = async () => (await startContext({ providers: [Keys] })).app.get(Keys);

  it('takes strings, numbers, bigints and booleans by position', async () => {
    const keys = await start();
    expect(await keys.template('cart', { owner: { id: 10n } })).toBe('cart:10');
    expect(await keys.template(false, { owner: { id: 1.5 } })).toBe('false:1.5');
  });

  it.each([[undefined], [''], [NaN], [{}], [() => 1]])(
    'fails the call for %p, naming the placeholder, and does not blame the client',
    async (id) => {
      const error = await failureOf((await start()).template('cart', { owner: { id } }));
      expect(error.message).toContain('{1.owner.id}');
      expect(error.message).toContain('Keys.template');
      expect(error.getStatus?.()).not.toBe(400);
    },
  );

  it.each([[undefined], [''], [7], [[]], [['a', undefined]]])(
    'fails the call when a key function gives %p',
    async (key) => {
      await expect((await start()).computed(key)).rejects.toThrow(/key/i);
    },
  );

  it('does not read the result of a key function as a template', async () => {
    expect(await (await start()).computed('{0}')).toBe('{0}');
  });
});

describe('a template that cannot work', () => {
  const startWith = async (decorator: () => any) => {
    @Controller()
    class Orders {
      @Get(':id')
      @decorator()
      async pay(@Param('id') id: string) {
        return id;
      }
    }
    return startApp({ controllers: [Orders] });
  };

  it.each([
    '{param.order}',
    '{query.id}',
    '{body.id}',
    '{payload.id}',
    '{1}',
    '{id}',
    '{params.id}',
    '{param}',
    '{}',
  ])('stops the start-up and names %s and its method', async (placeholder) => {
    const { message } = await failureOf(startWith(() => Locked(`order:${placeholder}`)));
    expect(message).toContain(placeholder);
    expect(message).toContain('Orders.pay');
  });

  it.each([
    ['an unclosed brace', () => Locked('order:{param.id'), /order:\{param\.id/],
    ['an empty key', () => Locked(''), /key/],
    ['no key', () => Locked(undefined), /key/],
    ['a ttl in seconds', () => Locked('key', { ttl: 10 }), /ttl.*milliseconds/s],
    ['a wait that is no duration', () => Locked('key', { wait: 'soon' }), /wait.*soon/s],
    ['an unknown mode', () => Locked('key', { mode: 'shared' as any }), /mode/],
    ['a limit of 0', () => Locked('key', { limit: 0 }), /limit/],
    ['an unknown onBusy', () => Locked('key', { onBusy: 'ignore' as any }), /onBusy/],
    ['a misspelt option', () => Locked('key', { timeout: 5 } as any), /timeout/],
    ['a rate with no period', () => RateLimited('key', { limit: 5 } as any), /per/],
    [
      'a rate on a missing argument',
      () => RateLimited('{body.phone}', { limit: 5, per: '1m' }),
      /body\.phone/,
    ],
  ])('stops the start-up for %s', async (_, decorator, cause) => {
    const { message } = await failureOf(startWith(decorator));
    expect(message).toMatch(cause);
    expect(message).toContain('Orders.pay');
  });

  it.each([Scope.REQUEST, Scope.TRANSIENT])('stops the start-up on a provider of scope %d', async (scope) => {
    @Injectable({ scope })
    class Orders {
      @Locked('order:{1}')
      async pay(id: string) {}
    }
    await expect(startContext({ providers: [Orders] })).rejects.toThrow('{1}');
  });

  it('allows spaces inside the braces', async () => {
    const { http, locks } = await startWith(() => Locked('order:{ param.id }', { wait: 0 }));
    await locks.acquire('order:7', { renew: false });
    await http.get('/7').expect(409);
  });
});

import { Controller, Get, Injectable, Param, Req, Res, Scope, UseInterceptors } from '@nestjs/common';
import { ExternalContextCreator } from '@nestjs/core';
import { Locked, LockInterceptor, LockService, RateLimited } from 'nestjs-locked';
import { defer } from 'rxjs';
import { interceptorsOf } from '../../../libs/lock/src/nest/nest-metadata';
import { around } from '../around';
import { platforms, startApp } from '../harness';

const KEY = 'tenant:{header.x-tenant}';

describe.each(platforms)('a decorated route on %s', (platform) => {
  async function start(controllers: any[], setup?: (app) => unknown) {
    const { app, http } = await startApp({ platform, controllers, setup });
    return { app, get: (path: string) => http.get(path).set('x-tenant', 'ann') };
  }

  it("has the request without an interceptor, and keeps the application's own", async () => {
    const own = { intercept: jest.fn((_, next) => next.handle()) };
    @Controller({ scope: Scope.REQUEST })
    class Orders {
      constructor(private readonly locks: LockService) {}
      @Get()
      @UseInterceptors(own)
      @Locked(KEY)
      async find() {
        return this.locks.current().key;
      }
    }
    await (await start([Orders])).get('/').expect(200, 'tenant:ann');
    expect(interceptorsOf(Orders.prototype.find).filter((each) => each instanceof LockInterceptor)).toEqual(
      [],
    );
    expect(own.intercept).toHaveBeenCalledTimes(1);
  });

  it('shows pipes, its key function and the method only the declared arguments', async () => {
    const seen: unknown[][] = [];
    @Controller()
    class Orders {
      @Get(':id')
      @around((proceed, args) => proceed(...args))
      @Locked((...args: unknown[]) => (seen.push(args), 'order'))
      async find(@Param('id') id: string, ...rest: unknown[]) {
        seen.push([id, ...rest]);
      }
    }
    const pipe = { transform: (value) => (seen.push([value]), value) };
    const { app, get } = await start([Orders], (made) => made.useGlobalPipes(pipe));
    await get('/7').expect(200);
    expect(seen.splice(0).map((args) => args.map(String))).toEqual(Array(3).fill(['7']));
    await app.get(Orders).find('7', 'by', 'hand');
    expect(seen).toEqual(Array(2).fill(['7', 'by', 'hand']));
  });

  it('has the request under a decorator that waits, adds an argument, or calls it from a stream', async () => {
    @Controller()
    class Orders {
      @Get('added/:id')
      @around(async (proceed, args) => proceed(...args, await 'transaction'))
      @Locked(KEY)
      async added(@Param('id') id: string, transaction?: string) {
        return [id, transaction];
      }
      @Get('stream')
      @around((proceed, args) => defer(() => proceed(...args)))
      @Locked(KEY)
      async stream() {}
      @Get('later')
      @around(async (proceed, args) => defer(() => proceed(...args)))
      @Locked(KEY)
      async later() {}
    }
    const { get } = await start([Orders]);
    await get('/added/7').expect(200, ['7', 'transaction']);
    await get('/stream').expect(200);
    await get('/later').expect(200);
  });

  it('keeps its place among inherited routes', async () => {
    abstract class Base {
      @Get('preview')
      async preview() {
        return 'preview';
      }
      @Get(':id')
      @Locked(KEY)
      async find() {
        return 'found';
      }
    }
    @Controller()
    class Orders extends Base {}
    const { get } = await start([Orders]);
    await get('/preview').expect(200, 'preview');
    await get('/7').expect(200, 'found');
  });

  it('passes its request to no override, and takes none from a call by hand', async () => {
    @Controller('base')
    class Base {
      @Get(':id')
      @Locked('order')
      async find(@Param('id') id: string, ...rest: unknown[]): Promise<unknown> {
        return [id, rest.length];
      }
      @Get()
      @Locked('other')
      async other(@Req() request) {
        return this.find('7', 'why', request);
      }
    }
    @Controller('own')
    class Own extends Base {
      @Get(':id')
      override async find(id: string, ...rest: unknown[]) {
        return [id, rest.length];
      }
    }
    const { get } = await start([Base, Own]);
    await get('/own/7').expect(200, ['7', 0]);
    await get('/base').expect(200, ['7', 2]);
  });

  it("leaves alone a handler that another package calls as 'http'", async () => {
    @Injectable()
    class Consumer {
      @Locked('message')
      async handle(message: string) {
        return message;
      }
    }
    const { app } = await startApp({ platform, providers: [Consumer] });
    const consumer: any = app.get(Consumer);
    const plain = { handle: async (message) => message };
    for (const each of [plain, consumer])
      expect(await app.get(ExternalContextCreator).create(each, each.handle, 'handle')('text')).toBe('text');
  });

  it('works in a second application, and in subclasses that are declared after the first has started', async () => {
    @Controller('base')
    class Base {
      @Get(':id')
      @Locked(KEY)
      async find(@Param('id') id: string, ...rest: unknown[]): Promise<unknown> {
        return [id, ...rest];
      }
    }
    await start([Base]);
    @Controller('limited')
    @RateLimited(KEY, { limit: 1, per: '1m' })
    class Limited extends Base {}
    @Controller('own')
    class Own extends Base {
      @Get(':id')
      override async find(@Param('id') id: string, @Param('id') again: string, @Res() response) {
        await response.send([id, again]);
      }
    }
    const { get } = await start([Base, Limited, Own]);
    await get('/base/7').expect(200, ['7']);
    await get('/limited/7').expect(200, ['7']);
    await get('/limited/7').expect(429);
    await get('/own/7').expect(200, ['7', '7']);
  });
});

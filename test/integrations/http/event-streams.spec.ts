import { once } from 'node:events';
import { createServer, ServerResponse } from 'node:http';
import { AddressInfo } from 'node:net';
import { Controller, MessageEvent, Sse, UseInterceptors } from '@nestjs/common';
import { Locked, LockService, RateLimited } from 'nestjs-locked';
import { from, map, NEVER, Observable, of } from 'rxjs';
import { afterTest, complaints, eventually, platforms, send, startApp, useRedis } from '../../nest/harness';
import { startProxy } from '../../support/network/proxy';

const redis = useRedis();
const logging = { intercept: (_, next) => next.handle() };

describe.each(platforms)('an @Sse route on %s', (platform) => {
  describe.each(['declared', 'async', 'inferred', 'intercepted'])('whose Observable is %s', (form) => {
    async function start(decorator: MethodDecorator, lock = redis.options) {
      @Controller()
      class Feed {
        @Sse('declared')
        @decorator
        declared(): Observable<MessageEvent> {
          return of({ data: 'news' });
        }
        @Sse('async')
        @decorator
        async later() {
          return of({ data: 'news' });
        }
        @Sse('intercepted')
        @UseInterceptors(logging)
        @decorator
        intercepted(): Observable<MessageEvent> {
          return of({ data: 'news' });
        }
        @Sse('inferred')
        @decorator
        inferred() {
          return of({ data: 'news' });
        }
      }
      const { http, locks } = await startApp({ platform, lock, controllers: [Feed] });
      async function expectRefusal(status: number, code: string) {
        const response = await http.get(`/${form}`);
        expect([response.status, response.body.code]).toEqual([status, code]);
        expect(response.headers['retry-after']).toMatch(/^\d+$/);
      }
      return { locks, expectRefusal, expectNews: () => http.get(`/${form}`).expect(200, /data: news/) };
    }

    it.each([0, 100])('answers 409 after a wait of %d ms', async (wait) => {
      const { locks, expectRefusal, expectNews } = await start(Locked('feed', { wait }));
      const held = await locks.acquire('feed');
      await expectRefusal(409, 'LOCK_BUSY').finally(() => held.release());
      await expectNews();
    });

    it('answers 429 over its limit', async () => {
      const { expectRefusal, expectNews } = await start(RateLimited('feed', { limit: 1, per: '1h' }));
      await expectNews();
      await expectRefusal(429, 'RATE_LIMITED');
    });

    it('answers 503 while Redis is away', async () => {
      const proxy = await startProxy(redis.server);
      afterTest(() => proxy.stop());
      const lock = { ...redis.options, redis: proxy.url };
      const { expectRefusal } = await start(Locked('feed', { wait: 100 }), lock);
      proxy.refuse();
      await expectRefusal(503, 'LOCK_UNAVAILABLE').finally(() => proxy.heal());
    });
  });

  it("behind an interceptor, a refusal that follows Nest's head has its status, and the headers set so far", async () => {
    @Controller()
    class Feed {
      @Sse()
      @UseInterceptors(logging)
      @Locked('feed', { wait: 50 })
      watch(): Observable<MessageEvent> {
        return NEVER;
      }
    }
    const canActivate = (context) => Boolean(context.getArgByIndex(1).header('x-request-id', '7'));
    const setup = (app) => app.useGlobalGuards({ canActivate });
    const { http, locks } = await startApp({ platform, controllers: [Feed], setup });
    const held = await locks.acquire('feed');
    const { status, body, headers } = await send(http.get('/')).finally(() => held.release());
    expect([status, body.code, complaints()]).toEqual([409, 'LOCK_BUSY', []]);
    expect(headers['x-request-id']).toBe('7');
  });

  it('behind an interceptor, frees the lock of a client that leaves before the first event', async () => {
    @Controller()
    class Feed {
      @Sse()
      @UseInterceptors(logging)
      @Locked('feed', { ttl: '1h' })
      watch(): Observable<MessageEvent> {
        return NEVER;
      }
    }
    const { connect, reaches } = await startApp({ platform, lock: redis.options, controllers: [Feed] });
    const { client } = connect('GET', '/');
    await reaches('feed', 1);
    client.destroy();
    await reaches('feed', 0);
  });

  /** A provider that sends one word of each answer, and then thinks for ever. */
  async function startProvider() {
    const open = new Set<ServerResponse>();
    const server = createServer((_, response) => {
      open.add(response.on('close', () => open.delete(response)));
      response.write('word');
    });
    await once(server.listen(0, '127.0.0.1'), 'listening');
    afterTest(() => server.close().closeAllConnections());
    return { open, url: `http://127.0.0.1:${(server.address() as AddressInfo).port}` };
  }

  it.each(['declared', 'async', 'intercepted'])(
    'fires the signal before it frees the place of a client that left, so no call stays open (%s)',
    async (form) => {
      const provider = await startProvider();
      const signals: AbortSignal[] = [];
      let mostAtOnce = 0;
      async function* ask(signal: AbortSignal) {
        signals.push(signal);
        mostAtOnce = Math.max(mostAtOnce, signals.filter(({ aborted }) => !aborted).length);
        yield* (await fetch(provider.url, { signal })).body;
      }
      const toEvent = map((word: Uint8Array) => ({ data: Buffer.from(word).toString() }));
      @Controller()
      class Chat {
        constructor(private readonly locks: LockService) {}
        @Sse('declared')
        @Locked('llm', { limit: 3, wait: '30s' })
        declared(): Observable<MessageEvent> {
          return from(ask(this.locks.current().signal)).pipe(toEvent);
        }
        @Sse('intercepted')
        @UseInterceptors(logging)
        @Locked('llm', { limit: 3, wait: '30s' })
        intercepted(): Observable<MessageEvent> {
          return from(ask(this.locks.current().signal)).pipe(toEvent);
        }
        @Sse('async')
        @Locked('llm', { limit: 3, wait: '30s' })
        async later() {
          return from(ask(this.locks.current().signal)).pipe(toEvent);
        }
      }
      const { connect, reaches } = await startApp({ platform, lock: redis.options, controllers: [Chat] });

      async function leaveAfterOneEvent() {
        const [response] = await once(connect('GET', `/${form}`).client, 'response');
        for await (const chunk of response) if (String(chunk).includes('data: word')) break;
      }
      await Promise.all(Array.from({ length: 12 }, leaveAfterOneEvent));
      await reaches('llm', 0);
      expect([signals.length, mostAtOnce]).toEqual([12, 3]);
      await eventually(() => expect(provider.open.size).toBe(0));
      expect(complaints()).toEqual([]);
    },
  );
});

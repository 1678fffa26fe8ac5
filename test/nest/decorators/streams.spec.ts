import {
  Controller,
  Get,
  Injectable,
  MessageEvent,
  NotFoundException,
  RequestTimeoutException,
  Sse,
} from '@nestjs/common';
import { Locked, LockLostError } from 'nestjs-locked';
import {
  defer,
  finalize,
  lastValueFrom,
  map,
  NEVER,
  Observable,
  of,
  raceWith,
  Subject,
  timeout,
  toArray,
} from 'rxjs';
import {
  AppSpec,
  eventually,
  failureOf,
  platforms,
  send,
  startApp,
  startContext,
  useRedis,
} from '../harness';

const redis = useRedis();

describe('a method that returns an Observable', () => {
  @Injectable()
  class Feed {
    calls = 0;
    @Locked('feed')
    watch<T>(source: Observable<T>): Observable<T> {
      this.calls++;
      return source;
    }
    @Locked('feed')
    async later<T>(source: Observable<T>, first?: () => Promise<void>) {
      await first?.();
      return source;
    }
    @Locked('feed')
    inferred<T>(source: Observable<T>) {
      return source;
    }
  }

  async function start(options = {}) {
    const started = await startContext({
      lock: { ...redis.options, wait: '30s', ...options },
      providers: [Feed],
    });
    return { ...started, feed: started.app.get(Feed) };
  }

  it('leaves no lock behind when nobody subscribes', async () => {
    const { feed, locks } = await start();
    expect(feed.watch(NEVER)).toBeInstanceOf(Observable);
    expect(await feed.later(NEVER)).toBeInstanceOf(Observable);
    feed.inferred(NEVER);
    expect(await locks.withLock('feed', async () => 'free', { wait: '10s' })).toBe('free');
    expect(feed.calls).toBe(0);
  });

  it.each(['watch', 'later', 'inferred'])(
    'runs each subscription to %s under the lock, and has released when it completes',
    async (method) => {
      const { feed, locks, isFree } = await start();
      const result = feed[method](defer(() => of(locks.current().token)));
      const tokens: Observable<number> = method === 'later' ? await result : result;
      const first = await lastValueFrom(tokens.pipe(map(Number)));
      expect(await lastValueFrom(defer(() => tokens))).toBeGreaterThan(first);
      expect(await isFree('feed')).toBe(true);
    },
  );

  it('gives up its place on unsubscribe, or its lock at the next value, and never runs later', async () => {
    const { feed, reaches } = await start({ ttl: '1h' });
    const source = new Subject();
    const stream = await feed.later(source);
    const holder = stream.subscribe();
    const waiters = [feed.watch(NEVER).subscribe(), stream.subscribe()];
    await reaches('feed', 1, 2);
    for (const waiter of waiters) waiter.unsubscribe();
    await reaches('feed', 1, 0);
    holder.unsubscribe();
    source.next('the value that nobody waits for');
    await reaches('feed', 0);
    expect(feed.calls).toBe(0);
  });

  it('never starts a stream whose lock was lost while the method ran', async () => {
    const { feed, locks } = await start();
    const subscribe = jest.fn();
    const stream = await feed.later(new Observable(subscribe), async () => {
      await locks.forceRelease('feed');
      await eventually(() => expect(locks.current().signal.aborted).toBe(true));
    });
    const outcome = failureOf(lastValueFrom(stream.pipe(timeout(5000))));
    expect(await outcome).toBeInstanceOf(LockLostError);
    expect(subscribe).not.toHaveBeenCalled();
  });

  it('stops, and ends in LockLostError, when the lock is taken away', async () => {
    const { feed, locks } = await start();
    const source = new Subject();
    const outcome = failureOf(lastValueFrom(feed.watch(source).pipe(toArray())));
    await eventually(() => expect(source.observed).toBe(true));
    await locks.forceRelease('feed');
    await eventually(() => expect(source.observed).toBe(false));
    expect(await outcome).toBeInstanceOf(LockLostError);
  });
});

describe.each(platforms)('a route that streams on %s', (platform) => {
  const start = (spec: AppSpec) => startApp({ platform, lock: { ...redis.options, wait: '30s' }, ...spec });

  function streams() {
    const source = new Subject<MessageEvent>();
    const state = { subscribed: 0, ended: 0 };
    const stream = () =>
      new Observable<MessageEvent>((subscriber) => (state.subscribed++, source.subscribe(subscriber))).pipe(
        finalize(() => state.ended++),
      );
    @Controller()
    class Streams {
      @Get('plain')
      @Locked('feed')
      plain(): Observable<MessageEvent> {
        return stream();
      }
      @Get('async')
      @Locked('feed')
      async later() {
        return stream();
      }
      @Sse('sse')
      @Locked('feed')
      sse(): Observable<MessageEvent> {
        return stream();
      }
      @Locked('feed')
      @Sse('sse-inferred')
      inferred() {
        return stream();
      }
    }
    return { source, state, controllers: [Streams] };
  }

  it.each(['plain', 'async', 'sse', 'sse-inferred'])('holds the lock until /%s completes', async (path) => {
    const { source, state, controllers } = streams();
    const { url, isFree, reaches } = await start({ controllers });
    const body = fetch(`${url}/${path}`, { headers: { connection: 'close' } }).then((reply) => reply.text());
    await eventually(() => expect(state.subscribed).toBe(1));
    source.next({ data: 'first' });
    expect(await isFree('feed')).toBe(false);
    source.next({ data: 'last' });
    source.complete();
    expect(await body).toContain('last');
    await reaches('feed', 0);
    expect(state).toEqual({ subscribed: 1, ended: 1 });
  });

  it("frees the lock and keeps the stream's own error", async () => {
    const { source, state, controllers } = streams();
    const { http, isFree } = await start({ controllers });
    const response = send(http.get('/plain'));
    await eventually(() => expect(state.subscribed).toBe(1));
    source.error(new NotFoundException());
    expect((await response).status).toBe(404);
    expect(await isFree('feed')).toBe(true);
  });

  it('runs a plain stream to its end under the lock after an outer interceptor has given up', async () => {
    const { source, state, controllers } = streams();
    const timedOut = new Subject<never>();
    const outer = { intercept: (_, next) => next.handle().pipe(raceWith(timedOut)) };
    const { http, reaches } = await start({ controllers, setup: (app) => app.useGlobalInterceptors(outer) });
    const response = send(http.get('/plain'));
    await eventually(() => expect(state.subscribed).toBe(1));
    timedOut.error(new RequestTimeoutException());
    expect((await response).status).toBe(408);
    expect(state.ended).toBe(0);
    await reaches('feed', 1);
    source.complete();
    await reaches('feed', 0);
  });

  it('answers a busy @Sse route with 409', async () => {
    const { controllers } = streams();
    const { http, locks } = await start({ controllers, lock: { ...redis.options, wait: '100ms' } });
    await locks.acquire('feed', { renew: false });
    await http.get('/sse').expect(409, /LOCK_BUSY/);
  });

  it('gives an Observable to a decorator that wraps it', async () => {
    const Doubled = (): MethodDecorator => (_, __, descriptor: PropertyDescriptor) => {
      const method = descriptor.value;
      descriptor.value = function () {
        return method.call(this).pipe(map((n: number) => n * 2));
      };
      for (const key of Reflect.getMetadataKeys(method)) {
        Reflect.defineMetadata(key, Reflect.getMetadata(key, method), descriptor.value);
      }
    };
    @Controller()
    class Numbers {
      @Get()
      @Doubled()
      @Locked('feed')
      get(): Observable<number> {
        return of(21);
      }
    }
    await (await start({ controllers: [Numbers] })).http.get('/').expect(200, '42');
  });

  it('ends the stream and frees the lock when an @Sse client leaves', async () => {
    const { state, controllers } = streams();
    const { connect, reaches } = await start({ controllers, lock: { ...redis.options, ttl: '1h' } });
    const listener = connect('GET', '/sse');
    await eventually(() => expect(state.subscribed).toBe(1));
    await reaches('feed', 1);
    listener.client.destroy();
    await reaches('feed', 0);
    expect(state.ended).toBe(1);
  });

  it('never starts the stream of an @Sse client that left the queue', async () => {
    const { state, controllers } = streams();
    const { connect, locks, reaches } = await start({ controllers });
    const held = await locks.acquire('feed');
    const listener = connect('GET', '/sse');
    await reaches('feed', 1, 1);
    listener.client.destroy();
    await reaches('feed', 1, 0);
    await held.release();
    await locks.withLock('feed', async () => {});
    expect(state.subscribed).toBe(0);
  });
});

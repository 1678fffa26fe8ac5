import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { Controller, Injectable, Post } from '@nestjs/common';
import { Redis } from 'ioredis';
import { Locked, LockService } from 'nestjs-locked';
import {
  afterTest,
  complaints,
  eventually,
  failureOf,
  gate,
  platforms,
  send,
  startApp,
  startContext,
  useRedis,
} from '../harness';

const redis = useRedis();
const start = (options = {}, providers = []) =>
  startContext({ lock: { ...redis.options, ...options }, providers });

/** A provider that tells when the shutdown has begun. */
function watchShutdown() {
  const begun = gate();
  return { begun, provider: { provide: 'watch', useValue: { onModuleDestroy: begun.open } } };
}

describe('closing the application', () => {
  it.each(platforms)(
    "lets a request finish on %s, although the user's client closed first",
    async (platform) => {
      const events: string[] = [];
      const finish = gate();
      const { begun, provider } = watchShutdown();
      @Controller()
      class Orders {
        @Post()
        @Locked('order')
        async pay() {
          await finish;
          await this.book();
          return 'paid';
        }
        @Locked('ledger')
        async book() {
          events.push('booked');
        }
      }
      const client = new Redis(redis.server.url);
      const lock = { ...redis.options, redis: client };
      const { http, close } = await startApp({
        platform,
        lock,
        controllers: [Orders],
        providers: [provider],
      });
      const other = await start();
      const response = send(http.post('/'));
      await other.reaches('order', 1);
      await client.quit();
      const closed = close().then(() => events.push('closed'));
      await begun;
      await other.reaches('order', 1);
      finish.open();
      await closed;
      expect((await response).text).toBe('paid');
      expect(events).toEqual(['booked', 'closed']);
      expect(await other.isFree('order')).toBe(true);
    },
  );

  it('drains running work before other providers hear onApplicationShutdown', async () => {
    const events: string[] = [];
    const finish = gate();
    const { begun, provider } = watchShutdown();
    const database = {
      provide: 'db',
      useValue: { onApplicationShutdown: () => events.push('database closed') },
    };
    const { locks, close, reaches } = await start({}, [provider, database]);
    const work = locks.withLock('job', () => finish.then(() => events.push('work ended')));
    await reaches('job', 1);
    const closed = close();
    await begun;
    await reaches('job', 1);
    finish.open();
    await Promise.all([work, closed]);
    expect(events).toEqual(['work ended', 'database closed']);
  });

  it('fires the signal past shutdownTimeout, and leaves the lease to run out', async () => {
    const finish = gate();
    const { locks, close } = await start({ shutdownTimeout: '100ms', ttl: '3s' });
    const other = await start();
    let signal: AbortSignal;
    const work = failureOf(locks.withLock('job', (lock) => ((signal = lock.signal), finish)));
    await eventually(() => expect(signal.aborted).toBe(false));
    await close();
    expect(signal.reason).toMatchObject({ code: 'LOCK_LOST' });
    expect(await other.isFree('job')).toBe(false);
    expect(await other.locks.withLock('job', async () => 'next', { wait: '30s' })).toBe('next');
    finish.open();
    expect(await work).toMatchObject({ code: 'LOCK_LOST' });
  });

  it('refuses what still waits and what comes later, and leaves no waiter behind', async () => {
    const [{ locks, close }, other] = [await start(), await start()];
    await using held = await other.locks.acquire('job');
    const work = jest.fn();
    const waiting = failureOf(locks.withLock(held.key, work, { wait: Infinity }));
    await other.reaches('job', 1, 1);
    await close();
    expect(await waiting).toMatchObject({ code: 'LOCK_UNAVAILABLE' });
    expect(await other.locks.inspect('job')).toMatchObject({ waiting: 0 });
    await expect(locks.withLock('free', work)).rejects.toMatchObject({ code: 'LOCK_UNAVAILABLE' });
    expect(work).not.toHaveBeenCalled();
  });

  it("keeps locks usable in other providers' shutdown hooks", async () => {
    const hooks: string[] = [];
    @Injectable()
    class Flusher {
      constructor(private readonly locks: LockService) {}
      flush = (hook: string) => this.locks.withLock('flush', async () => hooks.push(hook));
      onModuleDestroy = () => this.flush('destroy');
      beforeApplicationShutdown = () => this.flush('before');
      onApplicationShutdown = () => this.flush('shutdown');
    }
    const imports = [{ module: class Buffers {}, providers: [Flusher] }];
    await (await startContext({ lock: redis.options, imports })).close();
    expect(hooks).toEqual(['destroy', 'before', 'shutdown']);
  });

  it('leaves a fixed lease for another process to release', async () => {
    const [{ locks, close }, other] = [await start({ shutdownTimeout: '70s' }), await start()];
    const { id } = await locks.acquire('handed', { renew: false, ttl: '1h' });
    await close();
    expect(await other.locks.release('handed', id)).toBe(true);
  });

  it('stops a leader, whose successor does not wait for the lease', async () => {
    const events: string[] = [];
    const [one, two] = [await start({ ttl: '1h' }), await start()];
    one.locks.lead('chief', async ({ signal }) => {
      events.push('one leads');
      await once(signal, 'abort');
      events.push('one told');
    });
    await one.reaches('chief', 1);
    two.locks.lead('chief', async () => void events.push('two leads'));
    await one.reaches('chief', 1, 1);
    await one.close();
    await eventually(() => expect(events).toEqual(['one leads', 'one told', 'two leads']));
    expect(complaints()).toEqual([]);
  });

  it.each([
    ['SIGTERM', { code: null, signal: 'SIGTERM' }],
    ['close', { code: 0, signal: null }],
  ])('finishes the work of a real process, which then exits, on %s', async (how, exit) => {
    const other = await start();
    const child = spawn(process.execPath, [
      join(__dirname, 'fixtures/closing-app.js'),
      JSON.stringify(redis.options),
      how,
    ]);
    afterTest(() => child.kill('SIGKILL'));
    let output = '';
    for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (output += text));
    const [code, signal] = await once(child, 'close');
    expect({ output, code, signal }).toEqual({ output: 'work ended\n', ...exit });
    expect(await other.isFree('job')).toBe(true);
  });
});

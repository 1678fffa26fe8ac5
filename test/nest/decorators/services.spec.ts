import { setImmediate as tick } from 'node:timers/promises';
import { Controller, Get, Injectable, Module, SetMetadata } from '@nestjs/common';
import { Cron, Interval, ScheduleModule } from '@nestjs/schedule';
import { LockBusyError, LockDeadlockError, Locked, LockService, RateLimited } from 'nestjs-locked';
import { eventually, failureOf, gate, platforms, startApp, startContext, useRedis } from '../harness';

const redis = useRedis();
const start = (...providers: any[]) => startContext({ lock: redis.options, providers });

describe('a locked service method', () => {
  it.each(platforms)('is locked from a route, @Interval and onModuleInit on %s', async (platform) => {
    const calls = new Map<string, string>();
    @Injectable()
    class Stock {
      constructor(private readonly locks: LockService) {}
      @Locked('stock')
      async count(caller: string) {
        calls.set(
          caller,
          (await this.locks.inspect('stock')).holders[0].id === this.locks.current().id ? 'locked' : 'bare',
        );
      }
      onModuleInit() {
        return this.count('hook');
      }
      @Interval(20)
      poll() {
        return calls.has('interval') || this.count('interval');
      }
    }
    @Controller()
    class Shop {
      constructor(private readonly stock: Stock) {}
      @Get()
      count() {
        return this.stock.count('route');
      }
    }
    const { http } = await startApp({
      platform,
      lock: redis.options,
      imports: [ScheduleModule.forRoot()],
      controllers: [Shop],
      providers: [Stock],
    });
    await http.get('/').expect(200);
    await eventually(() =>
      expect(Object.fromEntries(calls)).toEqual({ hook: 'locked', interval: 'locked', route: 'locked' }),
    );
  });

  it.each([
    ['useClass', (type) => ({ useClass: type })],
    ['useFactory', (type) => ({ useFactory: () => new type() })],
    ['useValue', (type) => ({ useValue: new type() })],
  ])("is locked in a hook that runs before the module's own, on a %s provider", async (_, provide) => {
    let outcome: unknown;
    @Injectable()
    class Migrations {
      @Locked('schema', { wait: 0, onBusy: () => 'kept out' })
      async run() {
        return 'ran';
      }
      async onModuleInit() {
        outcome = await this.run();
      }
    }
    @Module({ providers: [{ provide: Migrations, ...provide(Migrations) }] })
    class Database {}
    const other = await start();
    await other.locks.acquire('schema', { renew: false });
    // Nest starts global modules first, in the order of their import.
    await startContext({ lock: redis.options, imports: [{ module: Database, global: true }] });
    expect(outcome).toBe('kept out');
  });

  it('runs under its lock above and below @Cron', async () => {
    const keys = new Set<string>();
    @Injectable()
    class Jobs {
      constructor(private readonly locks: LockService) {}
      @Locked('above')
      @Cron('* * * * * *')
      async above() {
        keys.add(this.locks.current()?.key);
      }
      @Cron('* * * * * *')
      @Locked('below')
      async below() {
        keys.add(this.locks.current()?.key);
      }
    }
    await startContext({ lock: redis.options, imports: [ScheduleModule.forRoot()], providers: [Jobs] });
    await eventually(() => expect(keys).toEqual(new Set(['above', 'below'])));
  });

  it('releases after the commit, on either side of a transaction wrapper', async () => {
    const heldAtCommit = {};
    const Transactional = (): MethodDecorator => (_, name, descriptor: PropertyDescriptor) => {
      const method = descriptor.value;
      descriptor.value = async function (...args) {
        const result = await method.apply(this, args);
        heldAtCommit[name] = !(await isFree('account:1'));
        return result;
      };
    };
    @Injectable()
    class Accounts {
      @Locked('account:{0}')
      @Transactional()
      async outside(id: number) {
        return id;
      }
      @Transactional()
      @Locked('account:{0}')
      async inside(id: number) {
        return { id, held: !(await isFree('account:1')) };
      }
    }
    const { app, isFree } = await start(Accounts);
    expect(await app.get(Accounts).outside(1)).toBe(1);
    expect(await app.get(Accounts).inside(1)).toEqual({ id: 1, held: true });
    expect(heldAtCommit).toEqual({ outside: true, inside: true });
  });

  it("keeps the method's name and metadata", () => {
    class Named {
      @Locked('key')
      @SetMetadata('role', 'admin')
      async transfer() {}
    }
    expect(Named.prototype.transfer.name).toBe('transfer');
    expect(Reflect.getMetadata('role', Named.prototype.transfer)).toBe('admin');
  });

  it('is refused on a property and on a static method, as the class is defined', () => {
    const onProperty = () => {
      class Wrong {
        @Locked('key')
        run = async () => {};
      }
      return Wrong;
    };
    const onStatic = () => {
      class Wrong {
        @Locked('key')
        static async run() {}
      }
      return Wrong;
    };
    for (const define of [onProperty, onStatic]) expect(define).toThrow(/instance method.*run/);
  });

  it('takes stacked locks from the top down, and a stacked rate limit before them', async () => {
    @Injectable()
    class Stacked {
      @RateLimited('calls', { limit: 1, per: '1h' })
      @Locked('outer')
      @Locked('inner')
      async run() {
        return locks.current().key;
      }
    }
    const { app, locks, reaches } = await start(Stacked);
    const inner = await locks.acquire('inner');
    const first = app.get(Stacked).run();
    await reaches('inner', 1, 1);
    await reaches('outer', 1);
    await expect(app.get(Stacked).run()).rejects.toMatchObject({ code: 'RATE_LIMITED' });
    await inner.release();
    expect(await first).toBe('inner');
  });

  it('passes mode, limit and several keys on to the lock', async () => {
    const finish = gate();
    @Injectable()
    class Kinds {
      @Locked('catalog', { mode: 'read' })
      async read() {
        await finish;
      }
      @Locked('pdf', { limit: 2 })
      async render() {
        await finish;
      }
      @Locked((t: { from: number; to: number }) => [`account:${t.from}`, `account:${t.to}`])
      async transfer(t: { from: number; to: number }) {
        await finish;
        return t.to;
      }
    }
    const { app, reaches } = await start(Kinds);
    const kinds = app.get(Kinds);
    const calls = [1, 2, 3].flatMap(() => [kinds.read(), kinds.render()]);
    const transfer = kinds.transfer({ from: 2, to: 1 });
    await Promise.all([
      reaches('catalog', 3),
      reaches('pdf', 2, 1),
      reaches('account:1', 1),
      reaches('account:2', 1),
    ]);
    finish.open();
    await Promise.all(calls);
    expect(await transfer).toBe(1);
  });
});

describe('a call inside a lock on the same key', () => {
  it('ends in LockDeadlockError, which names reentrant; with that option it runs', async () => {
    @Injectable()
    class Nested {
      @Locked('key')
      async outer(inner: 'strict' | 'joining') {
        return this[inner]();
      }
      @Locked('key', { wait: 50 })
      async strict() {
        return 'strict';
      }
      @Locked('key', { reentrant: true })
      async joining() {
        return 'joined';
      }
    }
    const { app, isFree } = await start(Nested);
    const error = await failureOf(app.get(Nested).outer('strict'));
    expect(error).toBeInstanceOf(LockDeadlockError);
    expect(error.message).toContain('reentrant');
    expect(await app.get(Nested).outer('joining')).toBe('joined');
    expect(await isFree('key')).toBe(true);
  });

  it('takes turns with its re-entrant siblings', async () => {
    const events: string[] = [];
    @Injectable()
    class Batch {
      @Locked('key')
      async all() {
        await Promise.all([1, 2, 3].map((n) => this.one(n)));
      }
      @Locked('key', { reentrant: true })
      async one(n: number) {
        events.push(`+${n}`);
        await tick();
        events.push(`-${n}`);
      }
    }
    await (await start(Batch)).app.get(Batch).all();
    expect(events).toEqual(['+1', '-1', '+2', '-2', '+3', '-3']);
  });
});

describe('onBusy', () => {
  @Injectable()
  class Reports {
    @Locked('report', { wait: 0, onBusy: 'skip' })
    async skip(work = async (): Promise<unknown> => 'ran') {
      return work();
    }
    @Locked('report', { wait: 0, onBusy: async (error, name: string) => ({ error, name }) })
    async fallBack(name: string): Promise<object> {
      return { ran: name };
    }
  }

  it("gives undefined, or the function's result, only while the lock is busy", async () => {
    const { app, locks } = await start(Reports);
    const reports = app.get(Reports);
    const held = await locks.acquire('report');
    expect(await reports.skip()).toBeUndefined();
    expect(await reports.fallBack('june')).toEqual({ error: expect.any(LockBusyError), name: 'june' });
    await held.release();
    expect(await reports.skip()).toBe('ran');
    expect(await reports.fallBack('june')).toEqual({ ran: 'june' });
  });

  it('does not swallow a busy error from inside the work', async () => {
    const { app, locks } = await start(Reports);
    await locks.acquire('other', { renew: false });
    const halfDone = app.get(Reports).skip(() => locks.acquire('other', { wait: 0 }));
    await expect(halfDone).rejects.toBeInstanceOf(LockBusyError);
  });

  it('does not take an unavailable store for a busy lock', async () => {
    const { app, close } = await start(Reports);
    const reports = app.get(Reports);
    await close();
    await expect(reports.skip()).rejects.toMatchObject({ code: 'LOCK_UNAVAILABLE' });
  });
});

import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { Controller, Get, Injectable, Logger, StreamableFile } from '@nestjs/common';
import { Idempotent, Locked, LockService, MemoryLockStore, Paced, RateLimited } from 'nestjs-locked';
import { afterTest, eventually, failureOf, gate, send, startApp, startContext, useRedis } from '../harness';

const redis = useRedis();
const hourly = { limits: { calls: { limit: 1, per: '1h' } } };

describe('@Paced', () => {
  const limits = { tokens: { limit: 100, per: '1h' } };
  @Injectable()
  class Llm {
    constructor(private readonly locks: LockService) {}
    @Paced('llm:{0}', { limits, cost: (_model: string, tokens: number) => ({ tokens }), wait: 0 })
    @RateLimited('model:{0}', { limit: 2, per: '1h' })
    async ask(model: string, estimate: number, tokens = estimate) {
      void this.locks.currentTurn().settle({ tokens });
    }
  }

  it('takes its cost from the arguments, settles through `currentTurn`, and a refusal below costs nothing', async () => {
    const { app, locks } = await startContext({ lock: redis.options, providers: [Llm] });
    const llm = app.get(Llm);
    await locks.rateLimit('model:big', { limit: 2, per: '1h', cost: 2 });
    expect((await failureOf(llm.ask('big', 100))).key).toBe('model:big');
    await locks.resetRateLimit('model:big', { per: '1h' });
    await llm.ask('big', 100, 30);
    await llm.ask('big', 70);
    expect(await failureOf(llm.ask('big', 1))).toMatchObject({ code: 'LOCK_BUSY', key: 'llm:big' });
    await llm.ask('small', 100);
  });

  it.each([
    ['Locked', Locked('account'), 'Move @Paced below @Locked'],
    ['Idempotent', Idempotent('payment'), 'Move @Paced below @Idempotent'],
    ['Paced', Paced('shop', { concurrency: 1 }), 'Give `limits` only to the lowest @Paced'],
  ])('fails start-up with `limits` above @%s, and says what to change', async (name, below, remedy) => {
    const start = (options) => {
      @Injectable()
      class Bank {
        @Paced('bank', options)
        @below
        async pay() {}
      }
      return startContext({ providers: [Bank] });
    };
    await expect(start({ limits })).rejects.toThrow(new RegExp(`above @${name}, .*${remedy}.*Bank.pay`));
    await start({ concurrency: 2 });
  });

  it('keeps the places of a route until the file that it streams has been sent', async () => {
    const file = new PassThrough();
    @Controller()
    class Reports {
      @Get()
      @Paced('pdf', { concurrency: 1 })
      async print() {
        file.write('first page');
        return new StreamableFile(file);
      }
    }
    const { connect, locks } = await startApp({ controllers: [Reports] });
    await once(connect('GET', '/').client, 'response');
    const next = (wait: number) => locks.pace('pdf', () => 'ran', { concurrency: 1, wait });
    expect((await failureOf(next(0))).code).toBe('LOCK_BUSY');
    file.end();
    expect(await next(5000)).toBe('ran');
  });

  it('frees the place in the queue of a client that leaves', async () => {
    const finish = gate();
    const ran = jest.fn(() => finish);
    @Controller()
    class Reports {
      @Get()
      @Paced('pdf', { concurrency: 1 })
      async print() {
        await ran();
      }
    }
    const { http, connect, reaches } = await startApp({ lock: redis.options, controllers: [Reports] });
    const first = send(http.get('/'));
    await eventually(() => expect(ran).toHaveBeenCalled());
    const second = connect('GET', '/');
    await reaches('pace-places:pdf', 1, 1);
    await second.leave();
    await reaches('pace:pdf', 0);
    finish.open();
    await first;
    expect(ran).toHaveBeenCalledTimes(1);
  });
});

describe('a method does not start if its lock was lost while it waited', () => {
  async function start() {
    const [ran, asked, answer] = [jest.fn(), gate(), gate()];
    const limit = async () => {
      asked.open();
      await answer;
      return 5;
    };
    @Injectable()
    class Accounts {
      @Locked('account', { ttl: 1000 })
      @Paced('bank', { ...hourly, wait: 3000 })
      async paced() {
        ran();
      }
      @Locked('account', { ttl: 1000 })
      @Locked('ledger', { wait: 5000 })
      async twice() {
        ran();
      }
      @Idempotent('payment')
      @Locked('account', { ttl: 1000 })
      @RateLimited('payments', { limit, per: '1m' })
      async limited() {
        ran();
      }
    }
    const context = await startContext({ lock: redis.options, providers: [Accounts] });
    const loseLock = async () => {
      await context.locks.forceRelease('account');
      await context.locks.withLock('account', () => {}, { wait: 5000 });
    };
    return { ...context, accounts: context.app.get(Accounts), ran, asked, answer, loseLock };
  }

  it('for its turn', async () => {
    const { accounts, locks, reaches, ran } = await start();
    await locks.pace('bank', () => {}, hourly);
    const call = failureOf(accounts.paced());
    await reaches('account', 1);
    await locks.forceRelease('account');
    expect((await call).code).toBe('LOCK_UNAVAILABLE');
    expect(ran).not.toHaveBeenCalled();
  });

  it('for a second lock', async () => {
    const { accounts, locks, reaches, ran, loseLock } = await start();
    const ledger = await locks.acquire('ledger');
    const call = failureOf(accounts.twice());
    await reaches('ledger', 1, 1);
    await loseLock();
    await ledger.release();
    expect((await call).code).toBe('LOCK_UNAVAILABLE');
    expect(ran).not.toHaveBeenCalled();
  });

  it('for its limit, and its duplicate then runs', async () => {
    const { accounts, ran, asked, answer, loseLock } = await start();
    const call = failureOf(accounts.limited());
    await asked;
    await loseLock();
    answer.open();
    expect((await call).code).toBe('LOCK_UNAVAILABLE');
    await accounts.limited();
    expect(ran).toHaveBeenCalledTimes(1);
  });
});

it("a call does not start, and uses nothing, if its caller's lease ran out while the process was blocked", async () => {
  const { locks } = await startContext();
  const block = ({ key }) =>
    key === 'pace-places:bank' && Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 600);
  subscribe('nestjs-locked:granted', block);
  afterTest(() => unsubscribe('nestjs-locked:granted', block));
  const work = jest.fn();
  const pay = () => locks.pace('bank', work, { ...hourly, wait: 0 });
  expect((await failureOf(locks.withLock('account', pay, { ttl: 500 }))).code).toBe('LOCK_UNAVAILABLE');
  expect(work).not.toHaveBeenCalled();
  await pay();
});

it("shutdown refuses paced calls that wait, blames no work for them, and leaves a later hook's other calls alone", async () => {
  const warn = jest.spyOn(Logger.prototype, 'warn');
  let refused: string;
  let late: unknown[];
  const call = (key: string, options: object = hourly) =>
    locks.pace(key, () => 'ran', { ...options, wait: 2000 }).catch(({ code }) => code);
  // Nest's versions order modules differently, so either hook may be the one between the drain and the close.
  class Flusher {
    beforeApplicationShutdown = () => refused && !late && this.flush();
    onApplicationShutdown = () => !late && this.flush();
    async flush() {
      const locked = locks.withLock('a', () => 'ran');
      late = await Promise.all([call('bank'), call('mail', {}), call('mail', {}), locked]);
    }
  }
  const lock = { ...redis.options, shutdownTimeout: 300 };
  const { app, locks, reaches } = await startContext({ lock, providers: [Flusher] });
  await call('bank');
  void call('bank').then((code) => (refused = code));
  await reaches('pace-places:bank', 1);
  await app.close();
  expect([refused, ...late]).toEqual(['LOCK_UNAVAILABLE', 'LOCK_UNAVAILABLE', 'ran', 'ran', 'ran']);
  expect(warn.mock.calls.join()).not.toContain('outlasted');
  warn.mockRestore();
});

describe.each(['Redis', 'memory'])('on %s, the last of several settlements is what counts', (store) => {
  async function start(per: number, margin: number) {
    const { locks } = await startContext({
      lock: store === 'Redis' ? redis.options : { store: new MemoryLockStore() },
    });
    const look = { limit: 1e6, per: per + margin, cost: 0 };
    const options = { limits: { tokens: { limit: 1000, per } }, cost: { tokens: 100 } };
    return {
      used: async () => 1e6 - (await locks.rateLimit('pace:llm:tokens', look)).remaining,
      pace: (work) => locks.pace('llm', work, options),
    };
  }

  it.each([[[1100, 1200, 1300, 1400, 1500]], [[1500, 200]], [[1500, 0]]])(
    'after a debt: %j',
    async (costs) => {
      const { pace, used } = await start(60_000, 1000);
      // The work waits for none of them, and the call does.
      await pace(({ settle }) => costs.forEach((tokens) => void settle({ tokens })));
      expect(await used()).toBe(costs.at(-1));
    },
  );

  it('less what has left the window', async () => {
    const { pace, used } = await start(1000, 50);
    await pace(async ({ settle }) => {
      await eventually(async () => expect(await used()).toBe(0), 3000);
      for (const tokens of [300, 400]) await settle({ tokens });
    });
    expect(await used()).toBe(300);
  });
});

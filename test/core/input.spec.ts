// Input is read before any store is asked, so the memory store stands for all of them here.
import { Logger } from '@nestjs/common';
import { LockService, MemoryLockStore } from 'nestjs-locked';
import { failureOf, FREE, listed, range } from '../contract/helpers';

Logger.overrideLogger(false);

let locks: any;
let work: jest.Mock;

beforeEach(() => {
  locks = new LockService({ store: new MemoryLockStore(), shutdownTimeout: 0 });
  work = jest.fn();
});

afterEach(async () => {
  await locks.close();
  jest.useRealTimers();
});

async function expectRefusal(call: () => unknown, message: RegExp) {
  const error = await failureOf((async () => call())());
  expect(error).toBeInstanceOf(TypeError);
  expect(error.message).toMatch(message);
  expect(work).not.toHaveBeenCalled();
  expect(await listed(locks)).toEqual([]);
}

describe('durations', () => {
  beforeEach(() => void jest.useFakeTimers());

  it.each([
    [undefined, 10_000],
    [null, 10_000],
    [100, 100],
    [1500.5, 1501],
    ['10000', 10_000],
    [' 2500\r\n', 2500],
    ['250ms', 250],
    ['10s', 10_000],
    ['10 S', 10_000],
    ['1.5s', 1500],
    ['.5s', 500],
    ['0.3333 seconds', 333],
    ['2 Minutes', 120_000],
    ['\t1h ', 3_600_000],
    ['30 days', 2_592_000_000],
  ])('a ttl of %j is %p ms', async (ttl, expiresIn) => {
    await locks.acquire('key', { ttl });
    expect(await locks.inspect('key')).toMatchObject({ holders: [{ expiresIn }] });
  });

  it.each([
    [undefined, 5000],
    ['1', 1],
    [' 2 SECS ', 2000],
    ['1m', 60_000],
  ])('a wait of %p ends after %p ms', async (wait, span) => {
    await locks.acquire('key');
    const ended = jest.fn();
    locks.acquire('key', { wait }).catch(ended);
    await jest.advanceTimersByTimeAsync(span - 1);
    expect(ended).not.toHaveBeenCalled();
    await jest.advanceTimersByTimeAsync(1);
    expect(ended).toHaveBeenCalledWith(expect.objectContaining({ code: 'LOCK_BUSY' }));
  });

  it.each([Infinity, 'Infinity', ' infinity '])('a wait of %p does not end', async (wait) => {
    const held = await locks.acquire('key', { ttl: '1 year' });
    const call = locks.withLock('key', () => 'entered', { wait });
    await jest.advanceTimersByTimeAsync(600_000);
    await held.release();
    expect(await call).toBe('entered');
  });

  it.each([0, '0', '0s', 0.4])('a wait of %p tries once', async (wait) => {
    await locks.acquire('key');
    await expect(locks.acquire('key', { wait })).rejects.toMatchObject({ code: 'LOCK_BUSY' });
  });
});

describe('other options, as text', () => {
  it.each([{ mode: ' READ ' }, { limit: ' 2 ' }, { limit: '2', mode: 'Write' }])(
    '%p shares',
    async (options) => {
      await locks.acquire('key', options);
      expect(await locks.tryAcquire('key', options)).not.toBeNull();
    },
  );

  it.each([
    ['TRUE', true],
    [' false ', false],
  ])('reentrant: %p is %p', async (reentrant, joins) => {
    const nested = async () => Boolean(await (await locks.tryAcquire('key', { reentrant }))?.release());
    expect(await locks.withLock('key', nested)).toBe(joins);
  });

  it("renew: 'false' gives a fixed lease", async () => {
    const { id } = await locks.acquire('key', { renew: 'false' });
    await locks.release('key', id);
    expect(await locks.inspect('key')).toEqual(FREE);
  });

  it('a rate limit takes numbers as text', async () => {
    expect(await locks.rateLimit('key', { limit: '5', per: ' 60000 ' })).toMatchObject({ remaining: 4 });
  });
});

describe('a mistake is named, and no work runs', () => {
  it.each([
    [{ ttl: 10 }, /`ttl`.*milliseconds.*'10s'/],
    [{ ttl: '30' }, /`ttl`.*milliseconds/],
    [{ ttl: 99 }, /`ttl`.*100 ms/],
    [{ ttl: 0 }, /`ttl`/],
    [{ ttl: Infinity }, /`ttl`.*ten years/],
    [{ ttl: NaN }, /`ttl`.*NaN/],
    [{ ttl: '' }, /`ttl`.*duration/],
    [{ ttl: 'ten seconds' }, /`ttl`.*'ten seconds'/],
    [{ ttl: '10,000' }, /`ttl`.*'10,000'/],
    [{ ttl: '1m 30s' }, /`ttl`.*'1m 30s'/],
    [{ ttl: 'x'.repeat(500) }, /^nestjs-locked: `ttl`.{0,200}$/],
    [{ ttl: new Date(0) }, /`ttl`.*duration/],
    [{ wait: -1 }, /`wait`/],
    [{ wait: '-5s' }, /`wait`/],
    [{ wait: '  ' }, /`wait`/],
    [{ wait: true }, /`wait`/],
    [{ maxHold: 0 }, /`maxHold`.*above 0/],
    [{ renew: 'no' }, /`renew`.*true or false/],
    [{ reentrant: 1 }, /`reentrant`.*true or false/],
    [{ mode: 'shared' }, /`mode`.*read or write/],
    [{ mode: 'read', limit: 3 }, /`limit`.*`mode: 'read'`/],
    [{ limit: 0 }, /`limit`.*whole number/],
    [{ limit: 1.5 }, /`limit`/],
    [{ limit: '' }, /`limit`/],
    [{ limit: Infinity }, /`limit`/],
    [{ signal: new AbortController() }, /`signal`.*AbortSignal/],
    [{ timeout: 1000 }, /unknown option `timeout`.*wait/],
    [{ TTL: 1000 }, /unknown option `TTL`.*ttl/],
    [{ onBusy: 'skip' }, /unknown option `onBusy`/],
    [5000, /`options`.*object/],
  ])('options %p', async (options, message) => {
    await expectRefusal(() => locks.withLock('key', work, options), message);
    await expectRefusal(() => locks.acquire('key', options), message);
    await expectRefusal(() => locks.tryAcquire('key', options), message);
  });

  it.each([
    ['empty', '', /`key`.*non-empty string/],
    ['missing', undefined, /`key`.*undefined/],
    ['a number', 7, /`key`.*string/],
    ['an object', { id: 7 }, /`key`.*string/],
    ['too long', 'x'.repeat(1025), /`key`.*1,024 bytes/],
    ['too long in bytes', '€'.repeat(342), /`key`.*1,024 bytes/],
    ['an empty array', [], /`key`/],
    ['an array with a gap', ['a', undefined], /`key`/],
    ['an array of 1,001', range(1001).map(String), /`key`/],
  ])('a key that is %s', async (_, key, message) => {
    for (const call of [
      () => locks.withLock(key, work),
      () => locks.acquire(key),
      () => locks.tryAcquire(key),
      () => locks.release(key, 'id'),
      () => locks.inspect(key),
      () => locks.forceRelease(key),
      () => locks.rateLimit(key, { limit: 1, per: '1s' }),
      () => locks.runOnce(key, work, { per: '1s' }),
      () => locks.lead(key, work),
    ]) {
      await expectRefusal(call, message);
    }
  });

  it.each([
    [() => locks.withLock('key', { ttl: 1000 }, work), /`work`.*function/],
    [() => locks.withLock('key', Promise.resolve()), /`work`.*function/],
    [() => locks.release('key'), /`id`/],
    [() => listed(locks, /a/ as any), /`prefix`/],
    [() => locks.rateLimit('key'), /`options`/],
    [() => locks.rateLimit('key', { limit: 5 }), /`per`/],
    [() => locks.rateLimit('key', { per: '1m' }), /`limit`/],
    [() => locks.rateLimit('key', { limit: 5, per: 0 }), /`per`/],
    [() => locks.rateLimit('key', { limit: 5, ttl: '1m' }), /unknown option `ttl`.*per/],
    [() => locks.runOnce('key', work), /`options`/],
    [() => locks.runOnce('key', work, { per: 'hourly' }), /`per`.*'hourly'/],
    [() => locks.lead('key'), /`work`/],
    [() => locks.lead('key', work, { wait: 0 }), /unknown option `wait`/],
  ])('call %#', expectRefusal);

  const store = new MemoryLockStore();

  it.each([
    [undefined, /options must be an object/],
    [{}, /exactly one of.*none is set/],
    [{ redis: '' }, /none is set/],
    [{ redis: 'redis://127.0.0.1:1', store }, /several are set/],
    [{ quorum: [] }, /`quorum`.*three or more/],
    [{ store: MemoryLockStore }, /`new MemoryLockStore\(\)`/],
    [{ store, ttl: 10 }, /`ttl`.*milliseconds/],
    [{ store, prefix: 7 }, /`prefix`/],
    [{ store, shutdownTimeout: 'soon' }, /`shutdownTimeout`/],
    [{ store, allowEviction: 'maybe' }, /`allowEviction`/],
    [{ store, limit: 2 }, /unknown option `limit`/],
  ])('module options %#', (options: any, message) => expectRefusal(() => new LockService(options), message));
});

import { getEventListeners } from 'node:events';
import { LockBusyError, LockUnavailableError } from 'nestjs-locked';
import { failureOf, freed, holderIds, now, queued, range, sleep } from '../helpers';
import { onAll, onAllButQuorum } from '../stores';

describe('waiting', () => {
  onAllButQuorum(
    'waiters enter in the order in which they asked, across instances',
    async ({ a, b, key }) => {
      const held = await a.acquire(key);
      const entered = [];
      const calls = [];
      for (const place of range(10)) {
        calls.push((place % 3 ? a : b).withLock(key, () => entered.push(place)));
        await queued(a, key, place + 1);
      }
      await held.release();
      await Promise.all(calls);
      expect(entered).toEqual(range(10));
    },
  );

  onAllButQuorum('whoever releases and asks again goes behind the waiters', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const waiter = b.acquire(key);
    await queued(a, key, 1);
    expect(await Promise.all([held.release(), a.tryAcquire(key)])).toEqual([true, null]);
    await (await waiter).release();
  });

  onAllButQuorum('a waiter keeps its place for longer than its own lease', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const entered = [];
    const first = b.withLock(key, () => entered.push('first'), { ttl: 1000 });
    await queued(a, key, 1);
    const second = a.withLock(key, () => entered.push('second'));
    await sleep(1300);
    await held.release();
    await Promise.all([first, second]);
    expect(entered).toEqual(['first', 'second']);
  });

  onAllButQuorum('those who leave the queue do not disturb the order', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const leave = new AbortController();
    const entered = [];
    const calls = range(7).map((place) =>
      b
        .withLock(key, () => entered.push(place), { signal: place % 3 ? undefined : leave.signal })
        .catch(() => {}),
    );
    await queued(a, key, 7);
    leave.abort();
    await queued(a, key, 4);
    await held.release();
    await Promise.all(calls);
    expect(entered).toEqual([1, 2, 4, 5]);
  });

  onAllButQuorum.alone(
    'a waiter is handed the lock by a wake-up, without asking again',
    async ({ a, b, key }) => {
      const limits = jest.requireActual<any>('../../../libs/lock/src/core/time/time-limits');
      const recheck = jest.spyOn(limits, 'recheckInterval').mockReturnValue(Infinity);
      const keepAlive = jest.spyOn(limits, 'keepAliveInterval').mockReturnValue(Infinity);
      try {
        const held = await a.acquire(key, { ttl: '1h' });
        const waiter = b.withLock(key, () => 'entered', { wait: Infinity });
        await queued(a, key, 1);
        await held.release();
        expect(await waiter).toBe('entered');
        expect(keepAlive).toHaveBeenCalledTimes(1);
      } finally {
        for (const spy of [recheck, keepAlive]) spy.mockRestore();
      }
    },
  );

  onAll('a wait lasts its whole length, then fails for good', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const work = jest.fn();
    const start = now();
    expect(await failureOf(b.withLock(key, work, { wait: 150 }))).toBeInstanceOf(LockBusyError);
    expect(now() - start).toBeGreaterThanOrEqual(150);
    expect(await a.inspect(key)).toMatchObject({ waiting: 0 });
    await held.release();
    await b.withLock(key, () => {});
    expect(work).not.toHaveBeenCalled();
  });

  onAll('waits longer than a Node timer can hold do not end at once', async ({ a, b, key }) => {
    const held = await a.acquire(key, { ttl: '100 days' });
    const calls = [Infinity, '40 days'].map((wait) => b.withLock(key, () => 'entered', { wait }));
    await sleep(50);
    expect(await held.release()).toBe(true);
    expect(await Promise.all(calls)).toEqual(['entered', 'entered']);
  });

  onAll('a wait that ends just as the lock comes free either runs or passes it on', async ({ a, b, key }) => {
    for (const wait of range(8)) {
      const held = await a.acquire(key);
      const work = jest.fn();
      const [[call]] = await Promise.all([
        Promise.allSettled([b.withLock(key, work, { wait })]),
        sleep(3).then(() => held.release()),
      ]);
      if (call.status === 'rejected') expect(call.reason).toBeInstanceOf(LockBusyError);
      expect(work).toHaveBeenCalledTimes(call.status === 'rejected' ? 0 : 1);
      await freed(a, key);
    }
  });

  onAll('a signal cancels the wait with its reason', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const stop = new AbortController();
    const work = jest.fn();
    const calls = [
      failureOf(b.withLock(key, work, { signal: stop.signal })),
      failureOf(b.tryAcquire(key, { signal: stop.signal, wait: Infinity })),
    ];
    await b.inspect(key);
    stop.abort('changed my mind');
    expect(await Promise.all(calls)).toEqual(['changed my mind', 'changed my mind']);
    await held.release();
    await freed(a, key);
    expect(work).not.toHaveBeenCalled();
  });

  onAll(
    'a signal that fires before or during the request leaves a free lock free',
    async ({ a, key, store }) => {
      const work = jest.fn();
      expect(await failureOf(a.withLock(key, work, { signal: AbortSignal.abort('before') }))).toBe('before');
      // A request goes to Redis at the end of its tick, and is applied in memory at once.
      for (const sent of store === 'memory' ? [false] : [false, true]) {
        const stop = new AbortController();
        const call = failureOf(a.withLock(key, work, { signal: stop.signal }));
        if (sent) await new Promise(setImmediate);
        stop.abort('during');
        expect(await call).toBe('during');
        await a.inspect(key);
        await freed(a, key);
      }
      expect(work).not.toHaveBeenCalled();
    },
  );

  onAll('a signal does not touch a lock that has been granted', async ({ a, b, key }) => {
    const stop = new AbortController();
    await using lock = await a.acquire(key, { signal: stop.signal });
    stop.abort();
    expect(await holderIds(b, key)).toEqual([lock.id]);
    expect(lock.signal.aborted).toBe(false);
  });

  onAll('calls that share a signal put one listener on it, and take it off', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const { signal } = new AbortController();
    const calls = range(12).map(() => b.withLock(key, () => {}, { signal }));
    await failureOf(b.acquire(key, { signal, wait: 0 }));
    expect(getEventListeners(signal, 'abort')).toHaveLength(1);
    await held.release();
    await Promise.all(calls);
    expect(getEventListeners(signal, 'abort')).toHaveLength(0);
  });

  onAll.alone(
    'past the cap on waiting claims a call is refused, until there is room',
    async ({ a, b, key }) => {
      // The real cap would take most of a gigabyte to reach here.
      const cap = jest.replaceProperty(
        jest.requireActual<any>('../../../libs/lock/src/core/claims/claim-key'),
        'WAITERS_MAX',
        5,
      );
      const held = await b.acquire(key);
      const stop = new AbortController();
      const first = failureOf(a.acquire(key, { signal: stop.signal }));
      const rest = range(4).map(() => a.withLock(key, () => {}));
      try {
        const error = await failureOf(a.acquire(`${key}free`));
        expect(error).toBeInstanceOf(LockUnavailableError);
        expect(error.cause.message).toContain('5 claims are already waiting');
        stop.abort();
        await first;
        await a.withLock(`${key}free`, () => {});
      } finally {
        cap.restore();
        await Promise.all([held.release(), first, ...rest]);
      }
    },
  );
});

import { LockBusyError, LockDeadlockError, LockLostError } from 'nestjs-locked';
import { failureOf, FREE, gate, holderIds, range, room, sleep, told, until } from '../helpers';
import { logOf, onAll, onAllButQuorum } from '../stores';

const reentrant = true;

describe('call chains', () => {
  onAll('current gives the innermost lock of this chain only', async ({ a, b, key }) => {
    const outside = gate();
    const bystander = outside.opened.then(() => a.current());
    const ended = gate();
    let late: Promise<unknown>;
    await a.withLock(key, async (outer) => {
      await a.withLock(`${key}inner`, async (inner) => {
        await sleep(1);
        expect(a.current()).toBe(inner);
      });
      expect(a.current()).toBe(outer);
      expect(b.current()).toBeUndefined();
      outside.open();
      expect(await bystander).toBeUndefined();
      late = ended.opened.then(() => a.current());
    });
    ended.open();
    expect(await late).toBeUndefined();
  });

  onAll('a waiter does not inherit the chain of the holder that woke it', async ({ a, key }) => {
    const entered = gate();
    const finish = gate();
    const first = a.withLock(`${key}outer`, () => a.withLock(key, () => (entered.open(), finish.opened)));
    await entered.opened;
    const second = a.acquire(key).then((lock) => [lock, a.current()]);
    finish.open();
    const [lock, current] = await second;
    expect(current).toBeUndefined();
    await Promise.all([first, lock.release()]);
  });

  onAll('waiting for a lock of the same chain is a LockDeadlockError', async ({ a, key }) => {
    const nested = () => a.withLock(`${key}between`, () => a.withLock(key, () => {}, { wait: 20 }));
    const error = await failureOf(a.withLock(key, nested));
    expect(error).toBeInstanceOf(LockDeadlockError);
    expect(error).toMatchObject({
      code: 'LOCK_DEADLOCK',
      key,
      message: expect.stringContaining('reentrant'),
    });
    expect(error.getStatus()).toBe(500);
    expect(await a.withLock(key, () => a.tryAcquire(key))).toBeNull();
  });

  onAll('an endless wait for a lock of the same chain is logged', async ({ key, instance }) => {
    const locks = await instance();
    const stop = new AbortController();
    await locks.withLock(key, async () => {
      const nested = failureOf(locks.acquire(key, { wait: Infinity, ttl: 100, signal: stop.signal }));
      await until(() => logOf(key).length > 0);
      stop.abort();
      await nested;
    });
    expect(logOf(key)).toEqual([expect.stringContaining('reentrant')]);
  });

  onAll('a background call queues, and runs after its caller', async ({ a, key }) => {
    const events = [];
    let background: Promise<unknown>;
    await a.withLock(key, async () => {
      background = a.withLock(key, () => events.push('background'));
      await a.inspect(key);
      events.push('caller');
    });
    await background;
    expect(events).toEqual(['caller', 'background']);
  });

  onAll('a re-entrant call joins at any depth, and does not release', async ({ a, b, key }) => {
    await a.withLock(key, async (outer) => {
      const descend = (depth) =>
        a.withLock(key, (lock) => (depth ? descend(depth - 1) : lock), { reentrant, wait: 0 });
      expect(await descend(5)).toMatchObject({ id: outer.id, token: outer.token });
      await expect(a.withLock(key, () => Promise.reject(new Error('mine')), { reentrant })).rejects.toThrow(
        'mine',
      );
      expect(await (await a.acquire(key, { reentrant, wait: 0 })).release()).toBe(true);
      expect(await holderIds(b, key)).toEqual([outer.id]);
    });
    expect(await b.inspect(key)).toEqual(FREE);
  });

  onAll('neither another chain nor another application can re-enter', async ({ a, b, key }) => {
    const entered = gate();
    const finish = gate();
    const holder = a.withLock(key, async () => {
      await expect(b.acquire(key, { reentrant, wait: 0 }).finally(entered.open)).rejects.toThrow(
        LockBusyError,
      );
      await finish.opened;
    });
    await entered.opened;
    await expect(a.acquire(key, { reentrant, wait: 0 })).rejects.toThrow(LockBusyError);
    finish.open();
    await holder;
  });

  onAll('siblings that re-enter take turns, in order, and so do their children', async ({ a, key }) => {
    const seen = room();
    const order = [];
    const child = (name) => a.withLock(key, () => (order.push(name), seen.visit()), { reentrant });
    const sibling = (n) =>
      a.withLock(key, () => Promise.all([child(`${n}a`), child(`${n}b`)]), { reentrant });
    await a.withLock(key, () => Promise.all(range(3).map(sibling)));
    expect(seen.most).toBe(1);
    expect(order).toEqual(['0a', '0b', '1a', '1b', '2a', '2b']);
  });

  onAll("a sibling's wait ends by its own `wait` or signal", async ({ a, b, key }) => {
    await a.withLock(key, async () => {
      await using _first = await a.acquire(key, { reentrant });
      const stop = new AbortController();
      const cancelled = failureOf(a.acquire(key, { reentrant, signal: stop.signal }));
      await expect(a.acquire(key, { reentrant, wait: 10 })).rejects.toThrow(LockBusyError);
      stop.abort('enough');
      expect(await cancelled).toBe('enough');
    });
    expect(await b.inspect(key)).toEqual(FREE);
  });

  onAll('the lock is held until the last call that re-entered has ended', async ({ a, b, key }) => {
    const finish = [gate(), gate()];
    let calls: Promise<void>[];
    await a.withLock(key, () => {
      calls = finish.map(({ opened }) => a.withLock(key, () => opened, { reentrant }));
    });
    for (const index of range(2)) {
      expect(await b.tryAcquire(key)).toBeNull();
      finish[index].open();
      await calls[index];
    }
    expect(await b.inspect(key)).toEqual(FREE);
  });

  onAll('a call that starts after its chain has released must ask anew', async ({ a, b, key }) => {
    const go = gate();
    let late: Promise<unknown>;
    await a.withLock(key, () => {
      late = go.opened.then(() => a.withLock(key, () => {}, { reentrant, wait: 0 }));
    });
    await using _other = await b.acquire(key);
    go.open();
    await expect(late).rejects.toThrow(LockBusyError);
  });

  onAll('a loss reaches the calls that re-entered, and no more may', async ({ a, b, key }) => {
    const work = jest.fn();
    const outer = a.withLock(key, async () => {
      const inner = a.withLock(key, (lock) => b.forceRelease(key).then(() => told(lock)), { reentrant });
      await expect(inner).rejects.toThrow(LockLostError);
      await expect(a.withLock(key, work, { reentrant })).rejects.toMatchObject({ key });
    });
    await expect(outer).rejects.toThrow(LockLostError);
    expect(work).not.toHaveBeenCalled();
  });

  onAll('a writer may re-enter as a reader, but a reader never as a writer', async ({ a, key }) => {
    const inside = (mode) => () => a.withLock(key, () => 'joined', { mode, reentrant, wait: 0 });
    expect(await a.withLock(key, inside('read'))).toBe('joined');
    expect(await a.withLock(key, inside('read'), { mode: 'read' })).toBe('joined');
    await expect(a.withLock(key, inside('write'), { mode: 'read' })).rejects.toThrow(LockDeadlockError);
  });

  onAllButQuorum('a call that re-enters a permit takes no second one', async ({ a, b, key }) => {
    const count = (options) => () => a.withLock(key, async () => (await holderIds(b, key)).length, options);
    expect(await a.withLock(key, count({ limit: 2, reentrant }), { limit: 2 })).toBe(1);
    expect(await a.withLock(key, count({ limit: 2 }), { limit: 2 })).toBe(2);
    await expect(a.withLock(key, count({ reentrant, wait: 0 }), { limit: 2 })).rejects.toThrow(
      LockDeadlockError,
    );
  });

  onAll('several keys join those that the chain holds, and take the rest', async ({ a, b, key }) => {
    const keys = ['1', '2', '3'].map((name) => key + name);
    const holders = () => Promise.all(keys.map(async (each) => (await holderIds(b, each)).length));
    await a.withLock(keys[1], async (outer) => {
      await a.withLock(
        keys,
        async ({ tokens }) => {
          expect(tokens[keys[1]]).toBe(outer.token);
          expect(await holders()).toEqual([1, 1, 1]);
        },
        { reentrant },
      );
      expect(await holders()).toEqual([0, 1, 0]);
    });
  });
});

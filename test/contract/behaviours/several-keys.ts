import { LockBusyError, LockLostError } from 'nestjs-locked';
import { failureOf, FREE, freed, holderIds, listed, queued, range, room, sleep, told } from '../helpers';
import { onAll, onAllButQuorum } from '../stores';

const named = (key: string, names: string) => [...names].map((name) => key + name);

describe('several keys', () => {
  onAll('are all held, under one id, with a token each; duplicates count once', async ({ a, b, key }) => {
    const keys = named(key, 'cab');
    await a.withLock(named(key, 'cacbb'), async (lock) => {
      expect(lock).toMatchObject({ key: keys[0], keys, token: lock.tokens[keys[0]] });
      expect(Object.keys(lock.tokens)).toEqual(keys);
      for (const each of keys) {
        expect(await holderIds(b, each)).toEqual([lock.id]);
        expect(await b.tryAcquire(each)).toBeNull();
      }
    });
    for (const each of keys) await freed(b, each);
  });

  onAllButQuorum('each token is that of its own key', async ({ a, b, key }) => {
    await using lock = await a.acquire(named(key, 'cab'));
    const held = await listed(b, key);
    expect(lock.tokens).toEqual(Object.fromEntries(held.map((each) => [each.key, each.holders[0].token])));
  });

  onAll('calls in opposite orders all finish, one at a time', async ({ a, b, key }) => {
    const seen = room();
    const orders = ['abc', 'cba', 'bac', 'cab', 'ca', 'ac'];
    await Promise.all(
      orders.flatMap((order) => [a, b].map((locks) => locks.withLock(named(key, order), seen.visit))),
    );
    expect(seen).toMatchObject({ most: 1, visits: 12 });
  });

  onAll('a call that fails holds nothing, whichever key was busy', async ({ a, b, key }) => {
    const keys = named(key, 'abcd');
    for (const busy of keys) {
      await using _held = await a.acquire(busy);
      const error = await failureOf(b.acquire(keys, { wait: 0 }));
      expect(error).toBeInstanceOf(LockBusyError);
      expect(error.key).toBe(busy);
      for (const each of keys) if (each !== busy) await freed(b, each);
    }
  });

  onAllButQuorum(
    'a waiting call holds no key beyond the busy one, and none once cancelled',
    async ({ a, b, key }) => {
      const [first, busy, last] = named(key, 'abc');
      await using _held = await a.acquire(busy);
      const stop = new AbortController();
      const call = failureOf(b.acquire([last, busy, first], { signal: stop.signal }));
      await queued(a, busy, 1);
      await freed(a, last);
      stop.abort('enough');
      expect(await call).toBe('enough');
      expect(await a.inspect(first)).toEqual(FREE);
      await queued(a, busy, 0);
    },
  );

  onAll('one wait covers all of them', async ({ a, b, key }) => {
    const keys = named(key, 'abcd');
    const held = await Promise.all(keys.map((each) => a.acquire(each)));
    const call = failureOf(b.acquire(keys, { wait: 300 }));
    // Each comes free well within a wait of its own.
    for (const lock of held) await Promise.race([call, sleep(200)]).then(() => lock.release());
    expect(await call).toBeInstanceOf(LockBusyError);
  });

  onAll('fixed leases all start when the last key is granted', async ({ a, b, key }) => {
    const keys = named(key, 'ab');
    const held = await a.acquire(keys[1]);
    const call = b.acquire(keys, { ttl: '1h', renew: false });
    await sleep(200);
    const released = performance.now();
    await held.release();
    await using _lock = await call;
    const [{ expiresIn }] = (await a.inspect(keys[0])).holders;
    expect(expiresIn + performance.now() - released).toBeGreaterThan(3_600_000 - 2);
  });

  onAll('a fixed lease is handed over key by key, under its one id', async ({ a, b, key }) => {
    const { id, keys } = await a.acquire(named(key, 'abc'), { ttl: '1h', renew: false });
    for (const each of keys) {
      expect(await b.release(each, id)).toBe(true);
      expect(await b.inspect(each)).toEqual(FREE);
    }
  });

  onAll('extend applies to every key', async ({ a, b, key }) => {
    await using lock = await a.acquire(named(key, 'abc'));
    await lock.extend('1h');
    for (const each of lock.keys)
      expect((await b.inspect(each)).holders[0].expiresIn).toBeGreaterThan(3_500_000);
  });

  onAll(
    'losing one fires the signal and names it, and the others stay until the work ends',
    async ({ a, b, key }) => {
      const keys = named(key, 'abc');
      const work = async (lock) => {
        await b.forceRelease(keys[1]);
        await told(lock);
        return b.tryAcquire(keys[2]);
      };
      const error = await failureOf(a.withLock(keys, work));
      expect(error).toBeInstanceOf(LockLostError);
      expect(error).toMatchObject({ key: keys[1], result: null });
      for (const each of keys) await freed(b, each);
    },
  );

  onAll('readers share several keys', async ({ a, b, key }) => {
    await using first = await a.acquire(named(key, 'ab'), { mode: 'read' });
    await using second = await b.acquire(named(key, 'cb'), { mode: 'read', wait: 0 });
    expect((await holderIds(a, `${key}b`)).sort()).toEqual([first.id, second.id].sort());
  });

  onAll.alone('a call takes 1,000 keys, past a busy one', async ({ a, b, key }) => {
    const keys = range(1000).map((index) => key + index);
    const held = await b.acquire(keys[500]);
    expect(await a.tryAcquire(keys)).toBeNull();
    await held.release();
    const lock = await a.acquire(keys);
    expect(lock.keys).toEqual(keys);
    const holders = (await listed(b, key)).map(({ holders: [{ id }] }) => id);
    expect(holders).toEqual(keys.map(() => lock.id));
    expect(await lock.release()).toBe(true);
    expect(await listed(a, key)).toEqual([]);
  });
});

import { hostname } from 'node:os';
import { LockLostError } from 'nestjs-locked';
import { failureOf, FREE, holderIds, listed, queued, sleep, told } from '../helpers';
import { logOf, onAll, onAllButQuorum, onServers } from '../stores';

const keysUnder = async (locks, prefix?) => (await listed(locks, prefix)).map(({ key }) => key).sort();

const ODD = [
  '*',
  '?',
  '[a-z]',
  '[',
  '\\',
  '\\*',
  'a',
  '{tag}',
  '{}',
  ' ',
  'a b',
  '\r\n',
  '\0',
  '"\'',
  '%s',
  'ключ',
  '🔒',
];

describe('inspect, list and forceRelease', () => {
  onAll('inspect shows who holds, since when and for how long', async ({ a, b, key }) => {
    expect(await b.inspect(key)).toEqual(FREE);
    const before = Date.now();
    await using lock = await a.acquire(key, { ttl: '1h' });
    const { holders } = await b.inspect(key);
    const number = expect.any(Number);
    const owner = `${hostname()}:${process.pid}`;
    const plain = { label: 'acquire', meta: {}, forced: false };
    expect(holders).toEqual([
      { id: lock.id, owner, token: number, since: number, expiresIn: number, ...plain },
    ]);
    expect(holders[0].since).toBeGreaterThanOrEqual(before);
    expect(holders[0].since).toBeLessThanOrEqual(Date.now());
    expect(holders[0].expiresIn).toBeGreaterThan(3_500_000);
    expect(holders[0].expiresIn).toBeLessThanOrEqual(3_600_000);
  });

  onAllButQuorum('list gives the same as inspect, with the waiters', async ({ a, b, key }) => {
    const lock = await a.acquire(key);
    const waiter = b.withLock(key, () => {});
    await queued(a, key, 1);
    const { holders, ...rest } = await b.inspect(key);
    expect({ holders, ...rest }).toMatchObject({ holders: [{ id: lock.id, token: lock.token }], waiting: 1 });
    expect(await listed(b, key)).toEqual([
      { key, ...rest, holders: [{ ...holders[0], expiresIn: expect.any(Number) }] },
    ]);
    await lock.release();
    await waiter;
  });

  onAll('a lease that has ended is not shown', async ({ a, b, key }) => {
    await a.acquire(key, { ttl: 300, renew: false });
    await sleep(310);
    expect(await listed(b, key)).toEqual([]);
    expect(await b.inspect(key)).toEqual(FREE);
    expect(await b.forceRelease(key)).toBe(false);
  });

  onAll('list takes its prefix literally, and gives odd keys back as they were', async ({ a, b, key }) => {
    const keys = ODD.map((odd) => `${key}${odd}x`);
    await using _all = await a.acquire(keys);
    expect(await keysUnder(b, key)).toEqual(keys.toSorted());
    for (const prefix of ODD.map((odd) => key + odd)) {
      expect(await keysUnder(b, prefix)).toEqual(keys.filter((each) => each.startsWith(prefix)).sort());
    }
    expect(await keysUnder(b)).toEqual(expect.arrayContaining(keys));
  });

  onAllButQuorum('odd and long keys are handed over like any other', async ({ a, b, key }) => {
    const keys = [...ODD.map((odd) => key + odd), key.padEnd(1024, 'x')];
    const handOver = async (each) => {
      const held = await a.acquire(each);
      const waiter = b.withLock(each, (lock) => lock.key);
      await queued(b, each, 1);
      await held.release();
      return waiter;
    };
    expect(await Promise.all(keys.map(handOver))).toEqual(keys);
  });

  onAll("keys named like the library's own, or like Object's, are ordinary locks", async ({ a, b }) => {
    const own = ['~locked:', '~locked:key:~locked:', '~locked:once:job', '~locked:server:0'];
    await using lock = await a.acquire([...own, '__proto__', 'constructor']);
    expect(Object.keys(lock.tokens)).toEqual(lock.keys);
    for (const each of lock.keys) expect(await b.tryAcquire(each)).toBeNull();
    for (const prefix of ['~', '~locked:']) expect(await keysUnder(b, prefix)).toEqual(own);
    expect(await keysUnder(b, '~locked:key')).toEqual([own[1]]);
  });

  onServers('applications with different prefixes do not meet', async ({ a, key, instance }) => {
    const other = await instance({ prefix: 'l*[o]ck?:' });
    await using _ours = await a.acquire([key, `${key}ours`]);
    await using _theirs = await other.acquire(key, { wait: 0 });
    expect(await keysUnder(other)).toEqual([key]);
  });

  onAll(
    'forceRelease tells every holder, and passes the lock on when they have left',
    async ({ a, b, key }) => {
      const options = { mode: 'read', ttl: '1h' } as const;
      const readers = [await a.acquire(key, options), await b.acquire(key, { ...options, renew: false })];
      const waiter = a.acquire(key);
      expect(await b.forceRelease(key)).toBe(true);
      await Promise.all(readers.map(told));
      for (const reader of readers) {
        expect(await holderIds(b, key)).toContain(reader.id);
        expect(await reader.release()).toBe(false);
      }
      const next = await waiter;
      await next.extend();
      expect(await next.release()).toBe(true);
    },
  );

  onAll('a forced lease has 30 s left at most, unless it is fixed', async ({ a, b, key }) => {
    const options = { mode: 'read', ttl: '1h' } as const;
    await using renewed = await a.acquire(key, options);
    await using fixed = await a.acquire(key, { ...options, renew: false });
    await b.forceRelease(key);
    const { holders } = await b.inspect(key);
    const timeLeft = (lock) => holders.find(({ id }) => id === lock.id).expiresIn;
    expect(timeLeft(renewed)).toBeLessThanOrEqual(30_000);
    expect(timeLeft(renewed)).toBeGreaterThan(20_000);
    expect(timeLeft(fixed)).toBeGreaterThan(3_500_000);
  });

  onAll('a forced holder that does not leave is out when its lease ends', async ({ b, key, instance }) => {
    const locks = await instance();
    const work = async (lock) => {
      await b.forceRelease(key);
      return b.withLock(key, () => lock.signal.aborted);
    };
    const error = await failureOf(locks.withLock(key, work, { ttl: 600 }));
    expect(error).toBeInstanceOf(LockLostError);
    expect(error.result).toBe(true);
    expect(logOf(key)).toEqual([expect.stringContaining('was lost')]);
  });

  onAllButQuorum('a reader who joins after forceRelease is not forced', async ({ a, b, key }) => {
    await using forced = await a.acquire(key, { mode: 'read' });
    await b.forceRelease(key);
    await using later = await a.acquire(key, { mode: 'read' });
    await later.extend();
    await told(forced);
    expect(later.signal.aborted).toBe(false);
  });
});

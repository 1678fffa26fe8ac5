import { freed, holderIds, queued, range, room, sleep, told } from '../helpers';
import { onAll, onAllButQuorum } from '../stores';

const read = { mode: 'read' } as const;

describe('readers, writers and permits', () => {
  onAll('readers share with each other, and never with a writer', async ({ a, b, key }) => {
    const readers = [await a.acquire(key, read), await b.tryAcquire(key, read)];
    for (const reader of readers) {
      expect(await b.tryAcquire(key)).toBeNull();
      expect(await reader.release()).toBe(true);
    }
    await using _writer = await b.acquire(key, { mode: 'write' });
    expect(await a.tryAcquire(key, read)).toBeNull();
  });

  onAllButQuorum(
    'readers who come after a writer wait behind it, then enter together',
    async ({ a, b, key }) => {
      const first = await a.acquire(key, read);
      const writer = b.acquire(key);
      await queued(a, key, 1);
      expect(await a.tryAcquire(key, read)).toBeNull();
      const readers = [a.acquire(key, read), b.acquire(key, read)];
      await queued(a, key, 3);
      const last = a.acquire(key);
      await queued(a, key, 4);

      await first.release();
      expect(await a.inspect(key)).toMatchObject({ holders: [{ id: (await writer).id }], waiting: 3 });
      await (await writer).release();
      const together = await Promise.all(readers);
      expect(await a.inspect(key)).toMatchObject({ holders: { length: 2 }, waiting: 1 });
      await Promise.all(together.map((reader) => reader.release()));
      await (await last).release();
    },
  );

  onAllButQuorum('a stream of overlapping readers does not starve a writer', async ({ a, b, key }) => {
    const seen = room();
    let written = false;
    const stream = range(4).map(async () => {
      while (!written) await a.withLock(key, seen.visit, read);
    });
    await a.inspect(key);
    const readersInside = await b.withLock(key, () => seen.inside).finally(() => (written = true));
    await Promise.all(stream);
    expect(readersInside).toBe(0);
    expect(seen.most).toBeGreaterThan(1);
  });

  onAllButQuorum('readers behind a writer that gives up enter at once', async ({ a, b, key }) => {
    await using _first = await a.acquire(key, read);
    const stop = new AbortController();
    const writer = b.acquire(key, { signal: stop.signal }).catch(() => {});
    await queued(a, key, 1);
    const reader = a.acquire(key, read);
    await queued(a, key, 2);
    stop.abort();
    await writer;
    expect(await holderIds(b, key)).toHaveLength(2);
    await (await reader).release();
  });

  onAllButQuorum('`limit` admits that many, and each release admits one more', async ({ a, b, key }) => {
    const limit = 3;
    const held = await Promise.all([a, b, a].map((locks) => locks.tryAcquire(key, { limit })));
    expect(await b.tryAcquire(key, { limit })).toBeNull();
    const waiters = range(2).map(() => b.acquire(key, { limit }));
    await queued(a, key, 2);
    await held[1].release();
    const fourth = await waiters[0];
    expect((await holderIds(a, key)).sort()).toEqual([held[0].id, held[2].id, fourth.id].sort());
    await Promise.all([held[0], held[2], fourth].map((lock) => lock.release()));
    await (await waiters[1]).release();
  });

  onAllButQuorum('contenders never exceed the limit', async ({ a, b, key }) => {
    const seen = room(5);
    await Promise.all(range(30).map((turn) => (turn % 2 ? a : b).withLock(key, seen.visit, { limit: 3 })));
    expect(seen).toMatchObject({ most: 3, visits: 30 });
  });

  onAllButQuorum('the strictest limit among the claim and the holders decides', async ({ a, b, key }) => {
    const admits = async (options) => Boolean(await (await b.tryAcquire(key, options))?.release());
    await using _loose = await a.acquire(key, { limit: 5 });
    const strict = await a.acquire(key, { limit: 2 });
    expect([await admits({ limit: 5 }), await admits(read)]).toEqual([false, false]);
    await strict.release();
    await using _reader = await a.acquire(key, read);
    expect([await admits({}), await admits({ limit: 2 }), await admits({ limit: 3 })]).toEqual([
      false,
      false,
      true,
    ]);
  });

  onAllButQuorum('a dead holder frees its own place, and no other', async ({ a, b, key, instance }) => {
    const dying = await instance();
    await using living = await a.acquire(key, { limit: 2 });
    const dead = await dying.acquire(key, { limit: 2, ttl: 500 });
    // With no time to drain, closing leaves the lease to run out.
    await dying.close();
    await using next = await b.acquire(key, { limit: 2 });
    expect(dead.signal.aborted).toBe(true);
    expect(await holderIds(a, key)).toEqual([living.id, next.id]);
    expect(living.signal.aborted).toBe(false);
  });

  onAll('releasing one reader by id leaves the others', async ({ a, b, key }) => {
    await using stays = await a.acquire(key, read);
    const goes = await a.acquire(key, { ...read, renew: false });
    expect(await b.release(key, goes.id)).toBe(true);
    await told(goes);
    expect(await holderIds(b, key)).toEqual([stays.id]);
    expect(stays.signal.aborted).toBe(false);
  });

  // One script call grants, drops or tells fewer than this; the rest follow in later calls.
  const CROWD = 250;

  onAllButQuorum.alone('a crowd of readers is admitted whole, and told whole', async ({ a, b, key }) => {
    const writer = await a.acquire(key);
    const waiting = range(CROWD).map((index) => (index % 2 ? a : b).acquire(key, read));
    await queued(a, key, CROWD);
    await writer.release();
    const readers = await Promise.all(waiting);
    expect(new Set(readers.map(({ token }) => token)).size).toBe(CROWD);
    expect(await holderIds(a, key)).toHaveLength(CROWD);

    await Promise.all(readers.map((reader) => reader.extend('1h')));
    await b.forceRelease(key);
    await Promise.all(readers.map(told));
    await Promise.all(readers.map((reader) => reader.release()));
    await freed(a, key);
  });

  onAll.alone('a crowd of dead readers does not make a free lock look busy', async ({ a, b, key }) => {
    const readers = await Promise.all(
      range(CROWD).map(() => a.acquire(key, { ...read, ttl: '1h', renew: false })),
    );
    await Promise.allSettled(readers.map((reader) => reader.extend(200)));
    await sleep(250);
    expect(await b.withLock(key, () => 'entered', { wait: 0 })).toBe('entered');
  });
});

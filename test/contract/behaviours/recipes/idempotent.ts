import { Readable } from 'node:stream';
import { IdempotencyMismatchError, LockBusyError, ResultNotKeptError } from 'nestjs-locked';
import { defer } from 'rxjs';
import { failureOf, freed, gate, range, sleep, until } from '../../helpers';
import { onAllButQuorum, onQuorum } from '../../stores';

describe('idempotent', () => {
  onAllButQuorum(
    'runs once for many callers, and gives each the result, then and later',
    async ({ a, b, key }) => {
      const work = jest.fn(() => sleep(50).then(() => ({ paid: 7 })));
      const results = await Promise.all(range(40).map((n) => (n % 2 ? a : b).idempotent(key, work)));
      results.push(await a.idempotent(key, work, { wait: 0 }));
      expect(results).toEqual(range(41).map(() => ({ paid: 7 })));
      expect(new Set(results).size).toBe(41);
      expect(work).toHaveBeenCalledTimes(1);
      await freed(a, `idempotent:${key}`);
    },
  );

  onAllButQuorum(
    'a replay has the dates, big integers and buffers of the first result',
    async ({ a, b, key }) => {
      const value = () => ({
        at: new Date(7),
        sum: 2n ** 70n,
        raw: Buffer.from([0, 255]),
        list: [undefined, '\ud800'],
      });
      await a.idempotent(key, value);
      expect(await b.idempotent(key, () => null)).toEqual(value());
    },
  );

  onAllButQuorum(
    'an error is not remembered: one waiting caller runs the work for the rest',
    async ({ a, b, key }) => {
      const [entered, fail] = [gate(), gate()];
      const first = failureOf(
        a.idempotent(key, () => (entered.open(), fail.opened.then(() => Promise.reject(new Error('mine'))))),
      );
      await entered.opened;
      const work = jest.fn(() => 'second');
      const rest = range(6).map((n) => (n % 2 ? a : b).idempotent(key, work));
      await a.inspect(key);
      fail.open();
      expect((await first).message).toBe('mine');
      expect(await Promise.all(rest)).toEqual(range(6).map(() => 'second'));
      expect(work).toHaveBeenCalledTimes(1);
    },
  );

  onAllButQuorum("a duplicate's wait ends by its own `wait` or signal", async ({ a, b, key }) => {
    const [entered, finish] = [gate(), gate()];
    const first = a.idempotent(key, () => (entered.open(), finish.opened));
    await entered.opened;
    for (const locks of [a, b]) {
      await expect(locks.idempotent(key, jest.fn(), { wait: 20 })).rejects.toThrow(LockBusyError);
      const signal = AbortSignal.timeout(20);
      expect(await failureOf(locks.idempotent(key, jest.fn(), { signal }))).toBe(signal.reason);
    }
    finish.open();
    await first;
  });

  onAllButQuorum(
    'another fingerprint is refused, and the order of its fields is not one',
    async ({ a, b, key }) => {
      const work = jest.fn(() => 'paid');
      await a.idempotent(key, work, { fingerprint: { to: 'ann', sum: 5 } });
      expect(await b.idempotent(key, work, { fingerprint: { sum: 5, to: 'ann' } })).toBe('paid');
      const other = b.idempotent(key, work, { fingerprint: { to: 'ann', sum: 6 } });
      await expect(other).rejects.toThrow(IdempotencyMismatchError);
      expect(work).toHaveBeenCalledTimes(1);
    },
  );

  onAllButQuorum('the work runs again when `keep` has ended', async ({ a, key }) => {
    let runs = 0;
    await until(
      async () => (await a.idempotent(key, () => ++runs, { keep: 100 })) === 2,
      'a second run',
      5000,
    );
  });

  onAllButQuorum('a result that cannot be kept still counts as done', async ({ a, b, key }) => {
    for (const [name, result] of Object.entries({
      large: 'x'.repeat(2 ** 20 + 1),
      stream: Readable.from([]),
    })) {
      const work = jest.fn(() => result);
      expect(await a.idempotent(key + name, work)).toBe(result);
      await expect(b.idempotent(key + name, work)).rejects.toThrow(ResultNotKeptError);
      expect(work).toHaveBeenCalledTimes(1);
    }
  });

  onAllButQuorum(
    'an Observable runs under the lock, and its last value is the result',
    async ({ a, b, key }) => {
      const token = await a.idempotent(key, () => defer(async () => a.current().token));
      expect([token > 0, await b.idempotent(key, () => 0)]).toEqual([true, token]);
    },
  );

  for (const [ending, answer] of [
    ['gives a result', 'holder'],
    ['throws', 'stale'],
  ]) {
    onAllButQuorum(
      `duplicates get one answer when a stale runner saves during a later run that ${ending}`,
      async ({ a, b, key }) => {
        const [entered, overtaken, saved, finish] = [gate(), gate(), gate(), gate()];
        const results = a.manager.results();
        const save = results.save.bind(results);
        // Not a spy, since tests that run at the same time share this store.
        results.save = async (...args) => {
          const reply = await save(...args);
          if (args[0] === key && reply.status === 'ok') saved.open();
          return reply;
        };
        const work = jest.fn();
        try {
          const stale = failureOf(
            a.idempotent(key, () => (entered.open(), overtaken.opened.then(() => 'stale')), { ttl: '3s' }),
          );
          await entered.opened;
          await b.forceRelease(`idempotent:${key}`);
          const holder = b.idempotent(key, async () => {
            overtaken.open();
            await finish.opened;
            if (answer === 'stale') throw new Error('failed');
            return 'holder';
          });
          await Promise.all([stale, saved.opened]);
          await expect(a.idempotent(key, work, { wait: 0 })).rejects.toThrow(LockBusyError);
          const duplicates = Promise.all([a, b].map((locks) => locks.idempotent(key, work)));
          finish.open();
          expect(await holder.catch((error) => error.message)).toBe(answer === 'stale' ? 'failed' : answer);
          expect([...(await duplicates), await a.idempotent(key, work)]).toEqual([answer, answer, answer]);
          expect(work).not.toHaveBeenCalled();
        } finally {
          finish.open();
        }
      },
    );
  }

  onAllButQuorum('a result that a duplicate may have seen is never replaced', async ({ a, key }) => {
    const results = a.manager.results();
    const save = async (name: string, id: string, stale: boolean) => {
      const question = () => results.save(name, { id, fingerprint: '-', body: 'x' }, 60_000, stale);
      return (await a.manager.ask(name, question, { wait: 30_000 })).result.id;
    };
    const read = async (beforeRun: boolean) =>
      (await a.manager.ask(key, (expiresAt) => results.read(key, beforeRun, expiresAt), { wait: 30_000 }))
        ?.id;

    await save(`${key}:held`, 'first', false);
    for (const stale of [true, false]) expect(await save(`${key}:held`, 'late', stale)).toBe('first');

    await save(key, 'stale', true);
    expect(await save(key, 'also-stale', true)).toBe('stale');
    expect([await read(false), await read(true), await read(false)]).toEqual([undefined, 'stale', 'stale']);
    expect(await save(key, 'late', false)).toBe('stale');
  });

  onAllButQuorum(
    'results are listed by the start of their keys, without their bodies',
    async ({ a, b, key }) => {
      const keys = range(30).map((n) => `${key}[a]*:${n}`);
      for (const each of [...keys, `${key}a:0`])
        await a.idempotent(each, () => 'x'.repeat(1000), { keep: '1h' });
      const listed = await Readable.from(b.listResults(`${key}[a]*`)).toArray();
      expect(listed.map((result) => result.key).sort()).toEqual(keys.sort());
      for (const { expiresIn, size, ...rest } of listed) {
        expect(expiresIn / 3_600_000).toBeCloseTo(1, 1);
        expect([size >= 1000 && size < 2000, rest]).toEqual([true, { key: expect.any(String) }]);
      }
    },
  );

  onAllButQuorum('a result that has ended is not listed, nor found to forget', async ({ a, key }) => {
    await a.idempotent(key, () => 'paid', { keep: 50 });
    await until(async () => (await Readable.from(a.listResults(key)).toArray()).length === 0, 'its end');
    expect(await a.forgetResult(key)).toBe(false);
  });

  onAllButQuorum(
    'the work runs again once its result is forgotten, and no other does',
    async ({ a, b, key }) => {
      for (const each of [key, `${key}2`]) await a.idempotent(each, () => 'first');
      expect([await b.forgetResult(key), await b.forgetResult(key)]).toEqual([true, false]);
      expect(await a.idempotent(key, () => 'second')).toBe('second');
      expect(await a.idempotent(`${key}2`, () => 'second')).toBe('first');
    },
  );

  onQuorum('is refused by name', async ({ a, key }) => {
    await expect(a.idempotent(key, () => 1)).rejects.toThrow(/`idempotent`.*quorum/);
  });
});

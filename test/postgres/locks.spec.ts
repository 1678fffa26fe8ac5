// How long a lock lasts inside a transaction. The harness also checks after each test that nothing is left held.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { MikroORM, RequestContext } from '@mikro-orm/core';
import { Injectable } from '@nestjs/common';
import { Locked, LockLostError, MemoryLockStore } from 'nestjs-locked';
import { complaints, eventually, failureOf, gate, logged } from '../nest/harness';
import { watchedWork } from '../support/overlaps';
import { stack } from '../support/stack';
import { FAIL_AT_COMMIT, WAIT_AT_COMMIT } from './support/database';
import { rollBack, stackNames, useServers } from './support/harness';

const { servers, useStack, expectAllFree } = useServers();
const tokenOf = ({ token }) => token;

describe.each(stackNames)('with %s', (name) => {
  const { db, start } = useStack(name);

  it('the call returns at once, and its lock lasts until PostgreSQL has answered the COMMIT', async () => {
    const { locks, id, key, rivalEnters, debits } = await start();
    let committed: Promise<unknown>;
    await servers.database.withBarrier(async (reached) => {
      committed = db.transaction(async () => {
        await locks.withLock(key, () => db.debit(id));
        await db.query(WAIT_AT_COMMIT);
      });
      await reached(1);
      expect(await rivalEnters()).toBe(false);
    });
    await committed;
    expect([await debits(), complaints()]).toEqual([1, []]);
  });

  it('a lock from a savepoint is released when the connection dies inside that', async () => {
    const { locks, key, rivalEnters } = await start();
    const die = () => db.query('SELECT pg_terminate_backend(pg_backend_pid())');
    const inner = async () => {
      await locks.withLock(key, () => {});
      await die().catch(() => db.query('SELECT 1'));
    };
    await failureOf(db.transaction(() => db.transaction(inner, 'savepoint')));
    await eventually(async () => expect(await rivalEnters()).toBe(true));
  });

  it.each([
    ['a rollback', rollBack],
    ['a COMMIT that fails', () => db.query(FAIL_AT_COMMIT)],
    ['its connection dies', () => db.query('SELECT pg_terminate_backend(pg_backend_pid())')],
  ])('the lock lasts until %s', async (_, fail) => {
    const { locks, id, key, rivalEnters, debits } = await start();
    let entered: boolean;
    const transaction = db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      entered = await rivalEnters();
      await fail();
    });
    await failureOf(transaction);
    expect([entered, await debits()]).toEqual([false, 0]);
  });

  it('a method with @Transactional above @Locked has released its lock when it returns', async () => {
    @Injectable()
    class Wallets {
      @stack(db.Transactional(), Locked('wallet:{0}'))
      async debit(id: number) {
        await db.debit(id);
      }
    }
    // The memory store answers at once, so a release that came a moment late would show.
    const lock = { redis: undefined, store: new MemoryLockStore() };
    const { app, id, key, isFree } = await start({ lock, providers: [Wallets] });
    await app.get(Wallets).debit(id);
    expect(await isFree(key)).toBe(true);
  });

  it('joined calls that are not awaited, and lock after the commit, leave nothing held', async () => {
    const { locks, key, rivalEnters } = await start();
    const mayLock = gate();
    let background: Promise<unknown>;
    await db.transaction(async () => {
      const call = () => db.transaction(() => mayLock.then(() => locks.withLock(key, () => {})));
      background = Promise.all([call(), call()]);
    });
    await nextTurn();
    mayLock.open();
    await background;
    expect(await rivalEnters()).toBe(true);
  });

  if (name === 'pg by hand') {
    it('locks.transaction covers work that starts only when it is awaited, as a query builder does', async () => {
      const { locks, key, rivalEnters } = await start();
      const work = () => locks.withLock(key, () => {}).then(rivalEnters);
      const lazy: PromiseLike<boolean> = { then: (resolve, reject) => work().then(resolve, reject) };
      expect(await locks.transaction(() => lazy)).toBe(false);
    });
  }

  it('the lock of work that threw is kept too, since what it wrote may yet be committed', async () => {
    const { locks, id, key, rivalEnters } = await start();
    await db.transaction(async () => {
      await failureOf(locks.withLock(key, () => db.debit(id).then(rollBack)));
      expect(await rivalEnters()).toBe(false);
    });
  });

  it.each([
    ['a reader', (locks, key) => locks.withLock(key, () => {}, { mode: 'read' })],
    ['a permit', (locks, key) => locks.withLock(key, () => {}, { limit: 1 })],
    ['a call with untilCommit: false', (locks, key) => locks.withLock(key, () => {}, { untilCommit: false })],
    ['acquire', async (locks, key) => (await locks.acquire(key)).release()],
    ['runOnce', (locks, key) => locks.runOnce(key, () => {}, { per: '1h' })],
  ])('the lock of %s is not kept', async (_, call) => {
    const { locks, key } = await start();
    await db.transaction(async () => {
      await call(locks, key);
      await expectAllFree();
    });
  });

  describe('the same key twice in one transaction', () => {
    it('joins the lock, and does not deadlock with a rival that wants the lock and the row', async () => {
      const { locks, id, key, reaches, debits } = await start();
      async function debitElsewhere({ locks, load }, connection, key, id) {
        const pool = new (load('pg').Pool)(connection);
        const debit = () => pool.query('UPDATE wallets SET balance = balance - 1 WHERE id = $1', [id]);
        await locks.withLock(key, debit, { wait: '30s' }).finally(() => pool.end());
      }
      const debit = async ({ token }) => {
        await db.query(`UPDATE wallets SET balance = balance - 1 WHERE id = ${id}`);
        return token;
      };
      let rival: Promise<unknown>;
      await db.transaction(async () => {
        const token = await locks.withLock(key, debit);
        rival = servers.rival.run(debitElsewhere, servers.database.connection, key, id);
        await eventually(async () => {
          const { holders, waiters } = await locks.inspect(key);
          expect([...holders, ...waiters].map(({ owner }) => owner).join()).toContain(
            `:${servers.rival.pid}`,
          );
        });
        expect(await locks.withLock(key, debit, { wait: 0 })).toBe(token);
        await reaches(key, 1, 1);
      });
      await rival;
      expect(await debits()).toBe(3);
    });

    it('takes turns when the calls are side by side', async () => {
      const { locks, id, key, rivalEnters, debits } = await start();
      const { seen, work } = watchedWork();
      await db.transaction(async () => {
        const debit = () =>
          locks.withLock(key, ({ token }) =>
            db
              .debit(id)
              .then(work)
              .then(() => token),
          );
        const tokens = await Promise.all([debit(), debit(), debit()]);
        expect([new Set(tokens).size, await rivalEnters()]).toEqual([1, false]);
      });
      expect([seen, await debits()]).toEqual([{ runs: 3, overlaps: 0 }, 3]);
    });

    it('is claimed anew after a call that was refused', async () => {
      const { locks, key, rivalEnters } = await start();
      const held = await locks.acquire(key);
      await db.transaction(async () => {
        const refused = locks.withLock(key, tokenOf, { wait: 0 });
        const patient = locks.withLock(key, tokenOf);
        expect(await failureOf(refused)).toMatchObject({ code: 'LOCK_BUSY' });
        await held.release();
        expect([(await patient) > held.token, await rivalEnters()]).toEqual([true, false]);
      });
    });

    it('joins also as one of several keys', async () => {
      const { locks, key, isFree } = await start();
      await db.transaction(async () => {
        const token = await locks.withLock(key, tokenOf);
        const tokens = await locks.withLock(['audit', key], (lock) => lock.tokens, { wait: 0 });
        expect(Object.values(tokens)).toContain(token);
        expect([await isFree('audit'), await isFree(key)]).toEqual([false, false]);
      });
    });

    it('from inside its own work, joins only if it is reentrant', async () => {
      const { locks, key } = await start();
      const inner = (options) => locks.withLock(key, () => locks.withLock(key, () => 'joined', options));
      await db.transaction(async () => {
        expect(await failureOf(inner({ wait: 50 }))).toMatchObject({ code: 'LOCK_DEADLOCK' });
        expect(await inner({ reentrant: true })).toBe('joined');
      });
    });
  });

  if (name === 'MikroORM') {
    it("em.begin() keeps the locks of its own request until em.commit(), and no other's", async () => {
      const { app, locks, key, rivalEnters, isFree } = await start();
      const { em } = app.get(MikroORM);
      const [begun, mayCommit] = [gate(), gate()];
      const request = RequestContext.create(em, async () => {
        await em.begin();
        await locks.withLock(key, () => {});
        begun.open();
        await mayCommit;
        await em.commit();
      });
      await begun;
      await RequestContext.create(em, () => locks.withLock('other', () => {}));
      const seen = [await rivalEnters(), await isFree('other')];
      mayCommit.open();
      await request;
      expect([seen, await rivalEnters()]).toEqual([[false, true], true]);
    });
  }

  it('another transaction of the same process does not join the lock', async () => {
    const { locks, key } = await start();
    const [locked, mayCommit] = [gate(), gate()];
    const first = db.transaction(() =>
      locks
        .withLock(key, () => {})
        .then(locked.open)
        .then(() => mayCommit),
    );
    await locked;
    const second = db.transaction(() => locks.withLock(key, () => {}, { wait: 0 }));
    expect(await failureOf(second).finally(mayCommit.open)).toMatchObject({ code: 'LOCK_BUSY' });
    await first;
  });

  it.each([
    ['maxHold passes', { maxHold: 300 }, () => {}],
    ['it is forced', {}, (key) => servers.rival.run(({ locks }, key) => locks.forceRelease(key), key)],
  ])('a kept lock fires its signal and is logged when %s', async (_, options, lose) => {
    const { locks, key } = await start({ lock: { ttl: '2s' } });
    const outcome = await db
      .transaction(async () => {
        const signal = await locks.withLock(key, (lock) => lock.signal, options);
        await lose(key);
        await eventually(() => expect(signal.reason).toBeInstanceOf(LockLostError), 5000);
      })
      .catch((error) => error.code ?? error);
    // A package's transaction may have no call left to fail.
    expect(name === 'pg by hand' ? ['LOCK_LOST'] : [undefined, 'LOCK_LOST']).toContain(outcome);
    expect(logged(new RegExp(`${key}.*lost`))).toHaveLength(1);
  });

  it('a transaction that outlasts shutdownTimeout has its signal fired, and does not stop the shutdown', async () => {
    const { locks, key, close } = await start({ lock: { ttl: '1s', shutdownTimeout: 100 } });
    const [locked, mayCommit] = [gate(), gate()];
    let signal: AbortSignal;
    const transaction = db.transaction(async () => {
      signal = await locks.withLock(key, (lock) => lock.signal);
      locked.open();
      await mayCommit;
    });
    await locked;
    await close();
    expect(signal.aborted).toBe(true);
    mayCommit.open();
    await Promise.allSettled([transaction]);
  });

  it('the warning about a long hold says when the lock only waits for a commit', async () => {
    const { locks } = await start({ lock: { redis: undefined, store: new MemoryLockStore() } });
    const transaction = db.transaction(async () => {
      jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate'] });
      await locks.withLock('done', () => {});
      await locks.withLock('working', () => jest.advanceTimersByTimeAsync(70_000));
    });
    // The fake clock stays until the locks are released, since by the real one their leases may be over.
    await transaction.then(() => nextTurn()).finally(jest.useRealTimers);
    expect(logged(/"done".*over a minute/)).toMatchObject([
      { text: expect.stringMatching(/commit|transaction/) },
    ]);
    expect(logged(/"working".*over a minute/)).toMatchObject([
      { text: expect.not.stringMatching(/commit|transaction/) },
    ]);
  });
});

// An ORM's event subscribers: those of the application, which take locks, and ours, which see every query.
import { MikroORM, RequestContext } from '@mikro-orm/core';
import { LockBusyError, ResultNotKeptError } from 'nestjs-locked';
import { afterTest, complaints, eventually, failureOf, logged } from '../nest/harness';
import { sleep } from '../support/wait';
import { FAIL_AT_COMMIT, WAIT_AT_COMMIT } from './support/database';
import { rollBack, stackNames, useServers } from './support/harness';

const { servers, useStack } = useServers();

describe.each(stackNames.filter((name) => name !== 'pg by hand'))('with %s', (name) => {
  const { db, start } = useStack(name);
  const beforeNextCommit = (work: () => unknown) =>
    db.subscribe({ beforeTransactionCommit: jest.fn().mockImplementationOnce(work) });

  it('a lock that is taken in beforeTransactionCommit lasts until PostgreSQL has answered the COMMIT', async () => {
    const { locks, key, rivalEnters } = await start();
    beforeNextCommit(() => locks.withLock(key, () => {}));
    let committed: Promise<unknown>;
    await servers.database.withBarrier(async (reached) => {
      committed = db.transaction(() => db.query(WAIT_AT_COMMIT));
      await reached(1);
      expect(await rivalEnters()).toBe(false);
    });
    await committed;
  });

  describe('idempotent work around a transaction that has committed', () => {
    const throwers = {
      throws: () => {
        throw new Error('The broker is down');
      },
      rejects: async () => sleep(5).then(rollBack),
    };

    describe.each(Object.entries(throwers))('whose subscriber then %s', (_, thrower) => {
      it.each([
        ['passes the error on', (error) => Promise.reject(error), {}],
        ['throws an error of its own instead', rollBack, {}],
        ['has a keepIf that turns errors down', rollBack, { keepIf: ({ error }) => !error }],
        ['returns a value that keepIf turns down', () => 'failed', { keepIf: () => false }],
      ])('gives a retry 410 and no second debit, if it %s', async (_, onError, options) => {
        const { locks, id, key, debits } = await start();
        db.subscribe({ afterTransactionCommit: jest.fn().mockImplementationOnce(thrower) });
        const pay = () =>
          locks.idempotent(key, () => db.transaction(() => db.debit(id)).catch(onError), options);
        expect(await pay().catch((error) => error)).not.toBeInstanceOf(ResultNotKeptError);
        expect(await failureOf(pay())).toBeInstanceOf(ResultNotKeptError);
        expect(await debits()).toBe(1);
        expect(logged(/after its transaction had committed/)).toHaveLength(1);
      });
    });

    it("replays the subscriber's error if keepIf keeps it", async () => {
      const { locks, id, key, debits } = await start();
      db.subscribe({ afterTransactionCommit: jest.fn().mockImplementationOnce(throwers.throws) });
      const pay = () =>
        locks.idempotent(key, () => db.transaction(() => db.debit(id)), { keepIf: () => true });
      await failureOf(pay());
      expect([(await failureOf(pay())).message, await debits()]).toEqual(['The broker is down', 1]);
    });

    it('runs again if only the work itself throws', async () => {
      const { locks, id, key, debits } = await start();
      const pay = () => locks.idempotent(key, () => db.transaction(() => db.debit(id)).then(rollBack));
      await failureOf(pay());
      await failureOf(pay());
      expect(await debits()).toBe(2);
    });
  });

  if (name.startsWith('typeorm-transactional')) {
    it.each([
      ['SUPPORTS', (work) => db.transaction(work, 'SUPPORTS')],
      ['NOT_SUPPORTED', (work) => db.transaction(() => db.transaction(work, 'NOT_SUPPORTED'))],
    ])('work under %s that throws after a plain transaction runs again', async (_, around) => {
      const { locks, key } = await start();
      const work = jest.fn(() => db.ormSavepoint(() => db.query('SELECT 1')).then(rollBack));
      const pay = () => locks.idempotent(key, () => around(work));
      await failureOf(pay());
      await failureOf(pay());
      expect(work).toHaveBeenCalledTimes(2);
    });

    it("a query of the driver's own still runs, as when a data source is initialized late", async () => {
      const { app } = await start();
      const runner = app.get((await import('typeorm')).DataSource).driver.createQueryRunner('master');
      afterTest(() => runner.release());
      expect(await runner.query('SELECT 1 AS one')).toEqual([{ one: 1 }]);
      await runner.query('COMMIT');
    });

    describe('a service that is called in beforeTransactionCommit, and so has another connection', () => {
      it("ends in 409 on a key of the transaction's, and does not hang on its row", async () => {
        const { locks, id, key } = await start();
        const debit = () => locks.withLock(key, () => db.transaction(() => db.debit(id)), { wait: 100 });
        beforeNextCommit(debit);
        expect(await failureOf(db.transaction(debit))).toBeInstanceOf(LockBusyError);
      });

      it('waits for the commit if it is not awaited', async () => {
        const { locks, id, key, debits } = await start();
        const debit = () => locks.withLock(key, () => db.transaction(() => db.debit(id)));
        let second: Promise<unknown>;
        beforeNextCommit(() => ((second = debit()), db.query('SELECT pg_sleep(0.1)')));
        await db.transaction(debit);
        await second;
        expect([await debits(), complaints()]).toEqual([2, []]);
      });

      it("does not run again when the COMMIT fails, even with onRollback: 'rerun'", async () => {
        const { locks, id, key, debits } = await start();
        const pay = () =>
          locks.idempotent(key, () => db.transaction(() => db.debit(id)), { onRollback: 'rerun' });
        beforeNextCommit(pay);
        await failureOf(db.transaction(() => db.query(FAIL_AT_COMMIT)));
        expect(await failureOf(pay())).toBeInstanceOf(ResultNotKeptError);
        expect(await debits()).toBe(1);
      });
    });
  }

  if (name === 'MikroORM') {
    it('work that rolls back by hand and throws runs again', async () => {
      const { app, locks, key } = await start();
      const { em } = app.get(MikroORM);
      const work = jest.fn(() => em.transactional((inner) => inner.rollback().then(rollBack)));
      await failureOf(locks.idempotent(key, work));
      await failureOf(locks.idempotent(key, work));
      expect(work).toHaveBeenCalledTimes(2);
    });

    it('a subscriber that throws out of em.commit(), with no rollback after it, leaves no lock held', async () => {
      db.subscribe({ afterTransactionCommit: jest.fn().mockImplementationOnce(rollBack) });
      const { app, locks, key, rivalEnters } = await start();
      const { em } = app.get(MikroORM);
      await RequestContext.create(em, async () => {
        await em.begin();
        await locks.withLock(key, () => {});
        await failureOf(em.commit());
      });
      await eventually(async () => expect(await rivalEnters()).toBe(true), 5000);
    });
  }

  if (name !== 'MikroORM') {
    it("a query in pg's object form still runs", async () => {
      const { locks, key } = await start();
      const query = () => db.query({ text: 'SELECT $1::int AS one', values: [1] } as any);
      expect(await db.transaction(() => locks.withLock(key, query))).toEqual([{ one: 1 }]);
    });
  }
});

// Calls that share a transaction's async context, but not its connection or its lifetime.
import { Injectable } from '@nestjs/common';
import { Idempotent, LockBusyError, Locked, LockService, ResultNotKeptError } from 'nestjs-locked';
import { eventually, failureOf, gate } from '../nest/harness';
import { WAIT_NOW } from './support/database';
import { rollBack, stackNames, useServers } from './support/harness';

const { servers, useStack } = useServers();
const packages = stackNames.filter((name) => name !== 'pg by hand');

describe.each(stackNames)('with %s', (name) => {
  const { db, start } = useStack(name);
  const separately = <T>(work: () => Promise<T>) => db.transaction(work, 'REQUIRES_NEW');

  it("work that outlasts a rollback does not run again, even with onRollback: 'rerun'", async () => {
    const { locks, key } = await start();
    const [working, mayEnd] = [gate(), gate()];
    const work = jest.fn(() => (working.open(), mayEnd));
    const pay = () => locks.idempotent(key, work, { onRollback: 'rerun' });
    let first: Promise<unknown>;
    await failureOf(db.transaction(() => ((first = pay()), working.then(rollBack))));
    await locks.inspect(key);
    mayEnd.open();
    await first;
    expect(await failureOf(pay())).toBeInstanceOf(ResultNotKeptError);
    expect(work).toHaveBeenCalledTimes(1);
  });

  describe('a call that is under way when its transaction is rolled back', () => {
    /** Rolls a transaction back while `call` waits for `key`, and only then frees that key. */
    async function rollBackBeside(locks: LockService, key: string, call: () => Promise<unknown>) {
      const holder = await locks.acquire(key);
      const queued = () => eventually(async () => expect((await locks.inspect(key)).waiting).toBe(1));
      let waiting: Promise<unknown>;
      await failureOf(db.transaction(() => Promise.all([(waiting = call()), queued().then(rollBack)])));
      await holder.release();
      return waiting.catch((error) => error);
    }

    it.each([
      ['a writer', {}],
      ['a call with a limit', { limit: 2 }],
    ])('does not run if it is queuing as %s', async (_, options) => {
      const { locks, id, key, debits } = await start();
      const debit = () => locks.withLock(key, () => db.transaction(() => db.debit(id)), options);
      expect(await rollBackBeside(locks, key, debit)).toBeInstanceOf(LockBusyError);
      expect(await debits()).toBe(0);
    });

    it('runs with untilCommit: false', async () => {
      const { locks, key } = await start();
      const call = () => locks.withLock(key, () => 'ran', { untilCommit: false });
      expect(await rollBackBeside(locks, key, call)).toBe('ran');
    });

    it('gives the duplicates of an idempotent call around it 410, since that may have charged a card', async () => {
      const { locks, key } = await start();
      const pay = () => locks.idempotent(key, () => locks.withLock(key, () => 'debited'));
      expect(await rollBackBeside(locks, key, pay)).toBeInstanceOf(LockBusyError);
      expect(await failureOf(pay())).toBeInstanceOf(ResultNotKeptError);
    });

    it('lets an idempotent method run later, if its own @Locked was refused before it began', async () => {
      @Injectable()
      class Payments {
        @Idempotent('pay:{0}')
        @Locked('{0}')
        async pay(wallet: string) {
          return `paid from ${wallet}`;
        }
      }
      const { app, locks, key } = await start({ providers: [Payments] });
      const pay = () => app.get(Payments).pay(key);
      expect(await rollBackBeside(locks, key, pay)).toBeInstanceOf(LockBusyError);
      expect(await pay()).toBe(`paid from ${key}`);
    });

    it('does not run if it waits for an idempotent call of its own process, which then fails', async () => {
      const { locks, key } = await start();
      const [working, mayFail] = [gate(), gate()];
      const first = failureOf(locks.idempotent(key, () => (working.open(), mayFail.then(rollBack))));
      await working;
      const work = jest.fn();
      let duplicate: Promise<unknown>;
      async function order() {
        duplicate = locks.idempotent(key, work).catch((error) => error);
        await locks.inspect(key);
        await rollBack();
      }
      await failureOf(db.transaction(order));
      mayFail.open();
      await first;
      expect(await duplicate).toBeInstanceOf(LockBusyError);
      expect(work).not.toHaveBeenCalled();
    });

    it('gives 410 too if it is an idempotent call inside another', async () => {
      const { locks, key } = await start();
      const pay = () => locks.idempotent(key, () => locks.idempotent(`${key}:debit`, () => 'debited'));
      expect(await rollBackBeside(locks, `idempotent:${key}:debit`, pay)).toBeInstanceOf(LockBusyError);
      expect(await failureOf(pay())).toBeInstanceOf(ResultNotKeptError);
    });

    it('runs if its key is free, as the record of a failure does that nobody awaits', async () => {
      const { locks, key } = await start();
      let recorded: Promise<string>;
      await failureOf(db.transaction(() => ((recorded = locks.withLock(key, () => 'ran')), rollBack())));
      expect(await recorded).toBe('ran');
    });
  });

  if (!packages.includes(name)) return;

  it('a call that gets its lock while the ROLLBACK is on its way does not run', async () => {
    const { locks, key } = await start();
    const holder = await locks.acquire(key);
    const work = jest.fn();
    let transaction: Promise<unknown>;
    await servers.database.withBarrier(async (reached) => {
      let waiting: Promise<unknown>;
      const failed = gate();
      transaction = failureOf(
        db.transaction(async () => {
          waiting = locks.withLock(key, work).catch((error) => error);
          await eventually(async () => expect((await locks.inspect(key)).waiting).toBe(1));
          // The ROLLBACK queues behind this statement.
          db.query(WAIT_NOW).catch(() => {});
          await reached(1).finally(failed.open);
          await rollBack();
        }),
      );
      await failed;
      await holder.release();
      expect(await waiting).toBeInstanceOf(LockBusyError);
    });
    await transaction;
    expect(work).not.toHaveBeenCalled();
  });

  it('a REQUIRES_NEW transaction gets no pending result, on which it could commit before a rollback', async () => {
    const { locks, key } = await start();
    const pay = () => locks.idempotent(key, () => 'paid', { wait: 100 });
    await db.transaction(async () => {
      await pay();
      expect(await failureOf(separately(pay))).toBeInstanceOf(LockBusyError);
    });
  });

  it('a REQUIRES_NEW transaction does not join a lock whose writes it cannot read', async () => {
    const { locks, id, key } = await start();
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      const join = () => locks.withLock(key, () => 'joined', { wait: 100 });
      expect(await failureOf(separately(join))).toBeInstanceOf(LockBusyError);
      expect(await join()).toBe('joined');
    });
  });

  it('REQUIRES_NEW transactions in one outer transaction take the same key one after the other', async () => {
    const { locks, id, key, debits } = await start();
    const debit = () => separately(() => locks.withLock(key, () => db.debit(id)));
    await db.transaction(() => debit().then(debit));
    expect(await debits()).toBe(2);
  });

  it('calls that each begin with REQUIRES_NEW below their lock take the same key one after the other', async () => {
    const { locks, id, key, debits } = await start();
    const debit = () => locks.withLock(key, () => separately(() => db.debit(id)), { wait: 1000 });
    await db.transaction(() => debit().then(debit));
    expect(await debits()).toBe(2);
  });

  it('work that has joined a lock may first write in a transaction of its own, as for an audit row', async () => {
    const { locks, id, key, debits } = await start();
    const audited = () => separately(() => db.query('SELECT 1')).then(() => db.debit(id));
    const debit = () => locks.withLock(key, audited, { wait: 1000 });
    await db.transaction(() => debit().then(debit));
    expect(await debits()).toBe(2);
  });

  it('a lock that is taken after the connection has died is not left held', async () => {
    const { locks, key } = await start();
    const failed = gate();
    let late: Promise<unknown>;
    const slow = () => db.transaction(() => failed);
    await failureOf(
      db.transaction(() =>
        Promise.all([
          db.transaction(() => db.query('SELECT pg_terminate_backend(pg_backend_pid())')),
          (late = db.transaction(() => failed.then(() => locks.withLock(key, () => 'ran')))),
          slow(),
        ]),
      ),
    );
    await locks.inspect(key);
    failed.open();
    await late.catch(() => undefined);
    await locks.withLock(key, () => {}, { wait: '2s' });
  });
});

describe('in locks.transaction', () => {
  const { start } = useStack('pg by hand');

  it('a call that waits behind another at a rollback does not run, though its key is free by then', async () => {
    const { locks, key } = await start();
    const holder = await locks.acquire(key);
    const work = jest.fn();
    const call = () => locks.withLock(key, work).catch((error) => error);
    let calls: Promise<unknown>[];
    async function order() {
      calls = [call(), call()];
      await eventually(async () => expect((await locks.inspect(key)).waiting).toBe(1));
      // Redis gets this release ahead of any claim of the second call, which then need not queue.
      void holder.release();
      await rollBack();
    }
    await failureOf(locks.transaction(order));
    expect(await Promise.all(calls)).toEqual([expect.any(LockBusyError), expect.any(LockBusyError)]);
    expect(work).not.toHaveBeenCalled();
  });
});

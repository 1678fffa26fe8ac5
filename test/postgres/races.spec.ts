// Calls that share a transaction's async context, but not its connection or its lifetime.
import { Injectable } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Locked, LockBusyError, ResultNotKeptError } from 'nestjs-locked';
import { failureOf, gate, logged } from '../nest/harness';
import { rollBack, stackNames, useServers } from './support/harness';

const { useStack } = useServers();
const packages = stackNames.filter((name) => name !== 'pg by hand');

describe.each(stackNames)('with %s', (name) => {
  const { db, start } = useStack(name);
  const separately = <T>(work: () => Promise<T>) => db.transaction(work, 'REQUIRES_NEW');

  it("a listener waits for the commit, and does not join its emitter's lock", async () => {
    @Injectable()
    class Fees {
      @OnEvent('debited')
      @Locked('wallet:{0}')
      async charge(id: number) {
        await separately(() => db.debit(id));
      }
    }
    const { app, locks, id, key, debits } = await start({
      imports: [EventEmitterModule.forRoot()],
      providers: [Fees],
    });
    let handled: Promise<unknown>;
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      handled = app.get(EventEmitter2).emitAsync('debited', id);
      await db.query('SELECT pg_sleep(0.2)');
      // The listener must not keep the transaction from the key while it waits.
      await locks.withLock(key, () => db.debit(id));
    });
    await handled;
    expect(await debits()).toBe(3);
  });

  it('a listener that its transaction awaits is told of `reentrant`, and with that it joins the lock', async () => {
    @Injectable()
    class Fees {
      @Locked('wallet:{0}', { ttl: '1s', wait: '2s' })
      @OnEvent('stuck')
      async stuck(id: number) {
        await db.debit(id);
      }

      @Locked('wallet:{0}', { reentrant: true })
      @OnEvent('joins')
      async joins(id: number) {
        await db.debit(id);
      }
    }
    const { app, locks, id, key, debits } = await start({
      imports: [EventEmitterModule.forRoot()],
      providers: [Fees],
    });
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      await app.get(EventEmitter2).emitAsync('stuck', id);
      await app.get(EventEmitter2).emitAsync('joins', id);
    });
    expect([logged(/Fees.stuck waits.*reentrant/).length, await debits()]).toEqual([1, 2]);
  });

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

  if (!packages.includes(name)) return;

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

// Calls that share a transaction's async context, but not its connection or its lifetime.
import { LockBusyError, ResultNotKeptError } from 'nestjs-locked';
import { failureOf, gate } from '../nest/harness';
import { rollBack, stackNames, useServers } from './support/harness';

const { useStack } = useServers();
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

  it('a call that begins with REQUIRES_NEW below its lock waits for the commit too', async () => {
    const { locks, id, key, debits } = await start();
    const entered = gate();
    let left: Promise<unknown>;
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      left = locks.withLock(key, () => (entered.open(), separately(() => db.debit(id))));
      await entered;
      // Time for that call to read the old row, if it did not wait.
      await db.query('SELECT pg_sleep(0.2)');
    });
    await left;
    expect(await debits()).toBe(2);
  });

  it('if the transaction awaits that call, it ends in 409 and writes nothing', async () => {
    const { locks, id, key, debits } = await start();
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      const call = locks.withLock(key, () => separately(() => db.query('SELECT 1')), { wait: 100 });
      expect(await failureOf(call)).toBeInstanceOf(LockBusyError);
    });
    expect(await debits()).toBe(1);
  });

  it('calls that each begin with REQUIRES_NEW below their lock take the same key one after the other', async () => {
    const { locks, id, key, debits } = await start();
    const debit = () => locks.withLock(key, () => separately(() => db.debit(id)), { wait: 1000 });
    await db.transaction(() => debit().then(debit));
    expect(await debits()).toBe(2);
  });

  it.each([
    [
      'REQUIRES_NEW later on, as for an audit row',
      (work) => db.query('SELECT 1').then(() => separately(work)),
    ],
    ['a savepoint', (work) => db.transaction(work, 'savepoint')],
    ['a transaction on a second data source', (work) => db.transaction(work, 'second data source')],
  ])('work that has joined a lock does not wait to open %s', async (_, open) => {
    const { locks, id, key } = await start();
    // typeorm-transactional's data sources are watched from their first lock on.
    await db.transaction(() => locks.withLock('other', () => {}), 'second data source');
    await db.transaction(async () => {
      await locks.withLock(key, () => db.debit(id));
      expect(await locks.withLock(key, () => open(async () => 'ran'), { wait: 1000 })).toBe('ran');
    });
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

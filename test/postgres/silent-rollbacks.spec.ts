// After an SQL error that the application has caught, PostgreSQL answers the COMMIT with ROLLBACK, and the ORM reports
// a success. The first caller is misled by that, with or without this library. Its duplicates must not be.
import { MikroORM } from '@mikro-orm/core';
import { Controller, Injectable, Param, Post, Req, UseInterceptors } from '@nestjs/common';
import { Idempotent, Locked } from 'nestjs-locked';
import { concatMap, from, lastValueFrom } from 'rxjs';
import { DataSource } from 'typeorm';
import { afterTest, complaints, eventually, failureOf, gate, logged, send } from '../nest/harness';
import { stack } from '../support/stack';
import { stackNames, useServers } from './support/harness';

const { servers, useStack } = useServers();
const keyOf = (id: number) => `pay:${id}`;
const SQL_ERROR = 'SELECT 1 / 0';
const FAIL_AFTER_BARRIER = 'SELECT 1 / (pg_advisory_xact_lock_shared(1) IS NULL)::int';
// As a statement, since MikroORM's flush before the commit would fail aloud.
const debit = (id: number) => `UPDATE wallets SET balance = balance - 1 WHERE id = ${id}`;
const reports = () => logged(/an SQL error in it was caught/);

async function debitAndCatch(db: { query(sql: string): Promise<unknown> }, id: number) {
  await db.query(debit(id));
  await failureOf(db.query(SQL_ERROR));
  return 'paid';
}

describe("TypeORM's own transaction", () => {
  const { start } = useStack('pg by hand');
  let data: DataSource;
  function newDataSource() {
    const { user, ...connection } = servers.database.connection;
    return new DataSource({ type: 'postgres', ...connection, username: user });
  }
  beforeAll(async () => void (data = await newDataSource().initialize()));
  afterAll(() => data.destroy());
  const providers = [{ provide: DataSource, useFactory: () => data }];

  it('inside the work gives a duplicate 410', async () => {
    const { locks, id, key, debits } = await start({ providers });
    const pay = () => locks.idempotent(key, () => data.transaction((tx) => debitAndCatch(tx, id)));
    expect([await pay(), (await failureOf(pay())).code, await debits()]).toEqual([
      'paid',
      'RESULT_NOT_KEPT',
      0,
    ]);
  });

  it("in locks.transaction gives a duplicate 410, even with 'rerun'", async () => {
    const { locks, id, key } = await start({ providers });
    const pay = (tx) => locks.idempotent(key, () => tx.query(debit(id)), { onRollback: 'rerun' });
    const checkout = () => data.transaction((tx) => pay(tx).then(() => failureOf(tx.query(SQL_ERROR))));
    await locks.transaction(checkout);
    expect([(await failureOf(pay(data))).code, reports().length]).toEqual(['RESULT_NOT_KEPT', 1]);
  });

  it('is seen when each step makes its own entity manager for the query runner', async () => {
    const { locks, id, key } = await start({ providers });
    const runner = data.createQueryRunner();
    afterTest(() => runner.release());
    async function work() {
      await runner.startTransaction();
      await debitAndCatch({ query: (sql) => data.createEntityManager(runner).query(sql) }, id);
      await runner.commitTransaction();
    }
    await locks.idempotent(key, work);
    expect((await failureOf(locks.idempotent(key, work))).code).toBe('RESULT_NOT_KEPT');
  });

  it('is seen on a data source that is initialized in onModuleInit', async () => {
    const late = newDataSource();
    const database = { onModuleInit: () => late.initialize(), onModuleDestroy: () => late.destroy() };
    const { locks, id, key } = await start({
      providers: [
        { provide: DataSource, useValue: late },
        { provide: 'database', useValue: database },
      ],
    });
    const pay = () => locks.idempotent(key, () => late.transaction((tx) => debitAndCatch(tx, id)));
    expect([await pay(), (await failureOf(pay())).code]).toEqual(['paid', 'RESULT_NOT_KEPT']);
  });

  it('is seen on a data source that is initialized after start-up, and again after a reconnection', async () => {
    const late = newDataSource();
    const { locks, id, key } = await start({ providers: [{ provide: DataSource, useValue: late }] });
    for (const round of [1, 2]) {
      await late.initialize();
      const work = () => late.transaction((tx) => debitAndCatch(tx, id));
      const pay = () => locks.idempotent(`${key}:${round}`, work).catch(({ code }) => code);
      const answers = [await pay(), await pay()];
      await late.destroy();
      expect(answers).toEqual(['paid', 'RESULT_NOT_KEPT']);
    }
  });

  it.each(['commitTransaction', 'rollbackTransaction'])(
    'leaves alone a call from before the last %s of its query runner',
    async (end) => {
      const { locks, id, key } = await start({ providers });
      const runner = data.createQueryRunner();
      afterTest(() => runner.release());
      const pay = () => locks.idempotent(key, () => runner.query(debit(id)).then(() => 'paid'));
      await locks.transaction(async () => {
        await runner.startTransaction();
        await pay();
        await runner[end]();
        await runner.manager.transaction((tx) => debitAndCatch(tx, id));
      });
      expect([await pay(), complaints()]).toEqual(['paid', []]);
    },
  );

  const interceptors = {
    'around the handler': (request, next) =>
      from(data.transaction((tx) => ((request.tx = tx), lastValueFrom(next.handle())))),
    'with a query runner': async (request, next) => {
      const runner = (request.tx = data.createQueryRunner());
      await runner.startTransaction();
      const commit = (value) => runner.commitTransaction().then(() => runner.release().then(() => value));
      return next.handle().pipe(concatMap(commit));
    },
  };

  it.each(Object.entries(interceptors))('in an interceptor, %s, gives a retry 410', async (_, around) => {
    @Controller()
    class Payments {
      @Post(':id')
      @UseInterceptors({ intercept: (context, next) => around(context.switchToHttp().getRequest(), next) })
      @Idempotent(keyOf)
      pay(@Param('id') id: number, @Req() { tx }) {
        return debitAndCatch(tx, id);
      }
    }
    const { http, id, debits } = await start({ providers, controllers: [Payments] });
    const pay = async () => (await send(http.post(`/${id}`))).status;
    expect([await pay(), await pay(), await debits(), reports().length]).toEqual([201, 410, 0, 1]);
  });
});

describe.each(stackNames.filter((name) => name !== 'pg by hand'))('with %s', (name) => {
  const { db, start } = useStack(name);

  describe('@Idempotent above @Transactional', () => {
    it.each([
      ['410 by default', {}, 'RESULT_NOT_KEPT', 1, 1],
      ["410 with 'rerun'", { onRollback: 'rerun' }, 'RESULT_NOT_KEPT', 1, 1],
      ['the value with untilCommit: false', { untilCommit: false }, 'paid', 1, 0],
      ['a second run if keepIf turns the value down', { keepIf: () => false }, 'paid', 2, 0],
    ])('gives a duplicate %s', async (_, options: object, answer, runs, lines) => {
      const work = jest.fn(debitAndCatch);
      @Injectable()
      class Payments {
        @stack(Idempotent(keyOf, options), Locked('wallet:{0}'), db.Transactional())
        async pay(id: number) {
          return work(db, id);
        }
      }
      const { app, id, debits } = await start({ providers: [Payments] });
      const pay = () => app.get(Payments).pay(id);
      expect([await pay(), await pay().catch(({ code }) => code)]).toEqual(['paid', answer]);
      expect([work.mock.calls.length, await debits(), reports().length]).toEqual([runs, 0, lines]);
    });
  });

  it.each([
    ['410 by default', {}, 'RESULT_NOT_KEPT'],
    ["a second run with 'rerun'", { onRollback: 'rerun' }, 'again'],
  ])(
    'a transaction around the call gives %s, and the log names the cause',
    async (_, options: object, answer) => {
      const { locks, id, key } = await start();
      await db.transaction(() => locks.idempotent(key, () => debitAndCatch(db, id), options));
      expect(await locks.idempotent(key, () => 'again').catch(({ code }) => code)).toBe(answer);
      expect([reports().length, complaints().length]).toEqual([1, 1]);
    },
  );

  it('an error that arrives during the commit gives a duplicate 410', async () => {
    const { locks, id, key, debits } = await start();
    const [sent, committing] = [gate(), gate()];
    db.subscribe({ beforeTransactionCommit: jest.fn().mockImplementationOnce(() => void committing.open()) });
    async function work() {
      await db.query(debit(id));
      void failureOf(db.query(FAIL_AFTER_BARRIER));
      return sent.then(() => 'paid');
    }
    const pay = () => locks.idempotent(key, () => db.transaction(work));
    let first: Promise<unknown>;
    await servers.database.withBarrier(async (reached) => {
      first = pay();
      await reached(1);
      sent.open();
      await committing;
    });
    expect([await first, (await failureOf(pay())).code, await debits()]).toEqual([
      'paid',
      'RESULT_NOT_KEPT',
      0,
    ]);
  });

  it.each([
    ['410', {}, 410, 1],
    ['a second run if keepIf turns the response down', { keepIf: () => false }, 201, 0],
  ])('a route that calls a transactional service gives a retry %s', async (_, options, status, lines) => {
    @Controller()
    class Payments {
      @Post(':id')
      @Idempotent(keyOf, options)
      pay(@Param('id') id: number) {
        return db.transaction(() => debitAndCatch(db, id));
      }
    }
    const { http, id, debits } = await start({ controllers: [Payments] });
    const pay = async () => (await send(http.post(`/${id}`))).status;
    expect([await pay(), await pay(), await debits(), reports().length]).toEqual([201, status, 0, lines]);
  });

  it('a second transaction of the work does not let the first, which has committed, run again', async () => {
    const { locks, id, key, debits } = await start();
    const other = await servers.database.newWallet();
    const audit = () => db.transaction(() => debitAndCatch(db, other), 'REQUIRES_NEW');
    const work = () => db.transaction(() => db.query(debit(id)).then(audit)).then(() => 'paid');
    await locks.idempotent(key, work, { onRollback: 'rerun' });
    expect([(await failureOf(locks.idempotent(key, work))).code, await debits()]).toEqual([
      'RESULT_NOT_KEPT',
      1,
    ]);
  });

  it('work whose first statement fails has lost no write, so its answer is replayed', async () => {
    const { locks, key } = await start();
    const signUp = () =>
      locks.idempotent(key, () => db.transaction(() => db.query(SQL_ERROR).catch(() => 'exists')));
    expect([await signUp(), await signUp(), complaints()]).toEqual(['exists', 'exists', []]);
  });

  it('in a batch, only the call that was undone gives 410, also to a duplicate within that batch', async () => {
    const { locks, id } = await start();
    const pay = (n: number, work) =>
      locks
        .idempotent(`${keyOf(id)}:${n}`, () => db.transaction(work, 'REQUIRES_NEW'))
        .catch(({ code }) => code);
    const succeed = () => db.query(debit(id)).then(() => 'paid');
    const batch = async () => [
      await pay(1, succeed),
      await pay(2, () => debitAndCatch(db, id)),
      await pay(3, succeed),
    ];
    const duplicates = ['paid', 'RESULT_NOT_KEPT', 'paid'];
    expect(await db.transaction(async () => [await batch(), await batch()])).toEqual([
      ['paid', 'paid', 'paid'],
      duplicates,
    ]);
    expect(await batch()).toEqual(duplicates);
  });

  it('work that has also lost its lock gives a retry 410, and not its value', async () => {
    @Injectable()
    class Payments {
      @stack(Idempotent(keyOf), Locked('wallet:{0}', { maxHold: 50 }), db.Transactional())
      async pay(id: number) {
        await eventually(() => expect(logged(/was lost/)).not.toEqual([]));
        return debitAndCatch(db, id);
      }
    }
    const { app, id } = await start({ providers: [Payments] });
    const pay = async () => (await failureOf(app.get(Payments).pay(id))).code;
    expect([await pay(), await pay()]).toEqual(['LOCK_LOST', 'RESULT_NOT_KEPT']);
  });

  it('an error that a savepoint has undone leaves the result to be replayed', async () => {
    const { locks, id, key, debits } = await start();
    const failing = () => failureOf(db.transaction(() => db.query(SQL_ERROR), 'savepoint'));
    const work = () => db.transaction(() => db.query(debit(id)).then(failing)).then(() => 'paid');
    const pay = () => locks.idempotent(key, work);
    expect([await pay(), await pay(), await debits(), complaints()]).toEqual(['paid', 'paid', 1, []]);
  });

  if (name === 'MikroORM') {
    it("an error that a later subscriber's savepoint has undone leaves the result to be replayed", async () => {
      const { locks, id, key, debits } = await start();
      const audit = ({ em }) => failureOf(em.transactional((inner) => inner.execute(SQL_ERROR)));
      db.subscribe({ beforeTransactionCommit: jest.fn().mockImplementationOnce(audit) });
      const pay = () =>
        locks.idempotent(key, () => db.transaction(() => db.query(debit(id))).then(() => 'paid'));
      expect([await pay(), await pay(), await debits(), complaints()]).toEqual(['paid', 'paid', 1, []]);
    });

    it("a statement that fails after pg's query_timeout has given up on it gives a duplicate 410", async () => {
      const { app, locks, id, key, debits } = await start();
      const { em } = app.get(MikroORM);
      async function work() {
        await db.query(debit(id));
        const knex: any = em.getTransactionContext();
        const timedOut = () => failureOf(knex.raw(FAIL_AFTER_BARRIER).options({ query_timeout: 20 }).then());
        await servers.database.withBarrier((reached) => Promise.all([timedOut(), reached(1)]));
      }
      const pay = () => locks.idempotent(key, () => db.transaction(work));
      await pay();
      expect([(await failureOf(pay())).code, await debits()]).toEqual(['RESULT_NOT_KEPT', 0]);
    });
  }

  it("another call's silent rollback leaves the result to be replayed", async () => {
    const { locks, id, key } = await start();
    const [working, rolledBack] = [gate(), gate()];
    const pay = () => locks.idempotent(key, () => (working.open(), rolledBack.then(() => 'paid')));
    const first = pay();
    await working;
    await locks.idempotent(`other:${id}`, () => db.transaction(() => debitAndCatch(db, id)));
    rolledBack.open();
    expect([await first, await pay()]).toEqual(['paid', 'paid']);
  });
});

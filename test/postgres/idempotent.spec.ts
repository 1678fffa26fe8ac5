// What an idempotent call remembers when its transaction commits, and when it does not.
import { once } from 'node:events';
import { Controller, Injectable, Param, Post, UseInterceptors } from '@nestjs/common';
import { Idempotent, IdempotentOptions, Locked, LockService } from 'nestjs-locked';
import { concatMap, from, lastValueFrom } from 'rxjs';
import { Retryable } from 'typescript-retry-decorator';
import { afterTest, complaints, eventually, failureOf, gate, logged, send } from '../nest/harness';
import { startProxy } from '../support/network/proxy';
import { stack } from '../support/stack';
import { FAIL_AT_COMMIT } from './support/database';
import { rollBack, stackNames, useServers } from './support/harness';

const { servers, useStack, inUse } = useServers();
const keyOf = (id: number) => `pay:${id}`;
const rerun: IdempotentOptions = { onRollback: 'rerun' };

/** What a duplicate in the other process gets. */
const duplicateOf = (id: number) =>
  servers.rival.run(
    ({ locks }, key) => locks.idempotent(key, () => 'ran again').catch((error) => error.code),
    keyOf(id),
  );

describe.each(stackNames)('with %s', (name) => {
  const { db, start } = useStack(name);

  /** The payment provider, which no rollback reaches. */
  let charges: number;
  beforeEach(() => void (charges = 0));
  async function chargeAndDebit(id: number) {
    const charge = `charge-${++charges}`;
    await db.debit(id);
    return charge;
  }

  async function startPayments(decorators: unknown[], afterCharge: () => unknown = () => {}, lock = {}) {
    @Injectable()
    class Payments {
      @stack(...decorators)
      async pay(id: number) {
        const charge = await chargeAndDebit(id);
        await afterCharge();
        return charge;
      }
    }
    const started = await start({ providers: [Payments], lock });
    const pay = () => started.app.get(Payments).pay(started.id);
    return { ...started, pay, retry: () => db.transaction(pay).catch((error) => error.code ?? error) };
  }

  it('a duplicate waits for the commit, but one from the same transaction gets the value at once', async () => {
    const { pay, id, debits } = await startPayments([Idempotent(keyOf)]);
    let duplicate: Promise<unknown>;
    await db.transaction(async () => {
      expect(await Promise.all([pay(), pay()])).toEqual(['charge-1', 'charge-1']);
      duplicate = duplicateOf(id);
      await eventually(async () => expect(await inUse()).toMatchObject([{ waiting: 1 }]), 5000);
      expect(await pay()).toBe('charge-1');
    });
    expect([await duplicate, await pay(), charges, await debits()]).toEqual(['charge-1', 'charge-1', 1, 1]);
    expect(complaints()).toEqual([]);
  });

  it('a transaction that has only waited for a result keeps no lock', async () => {
    const other = await start();
    const { locks, key } = await start();
    const [working, mayEnd] = [gate(), gate()];
    const first = other.locks.idempotent(key, () => (working.open(), mayEnd.then(() => 'paid')));
    await working;
    await db.transaction(async () => {
      const duplicate = locks.idempotent(key, () => 'ran again');
      await eventually(async () => expect(await inUse()).toMatchObject([{ waiting: 1 }]), 5000);
      mayEnd.open();
      expect([await first, await duplicate, await inUse()]).toEqual(['paid', 'paid', []]);
    });
  });

  describe.each([
    ['is rolled back', rollBack],
    ['fails at its COMMIT', () => db.query(FAIL_AT_COMMIT)],
  ])("when the caller's transaction %s", (_, fail) => {
    it('a retry gets 410 and no second charge, and the log names the options', async () => {
      const { pay, retry, id, debits } = await startPayments([Idempotent(keyOf)]);
      await failureOf(db.transaction(() => pay().then(fail)));
      expect([await retry(), await duplicateOf(id)]).toEqual(['RESULT_NOT_KEPT', 'RESULT_NOT_KEPT']);
      expect([charges, await debits()]).toEqual([1, 0]);
      expect(logged(/(?=.*onRollback)(?=.*untilCommit)/s)).not.toEqual([]);
    });

    it("a retry runs again with onRollback: 'rerun', and that run is remembered", async () => {
      const { pay, retry, id, debits } = await startPayments([Idempotent(keyOf, rerun)]);
      await failureOf(db.transaction(() => pay().then(fail)));
      expect([await retry(), await duplicateOf(id)]).toEqual(['charge-2', 'charge-2']);
      expect([charges, await debits()]).toEqual([2, 1]);
    });

    it('a retry gets the first result with untilCommit: false', async () => {
      const { pay, retry, id, debits } = await startPayments([Idempotent(keyOf, { untilCommit: false })]);
      await failureOf(db.transaction(() => pay().then(fail)));
      expect([await retry(), await duplicateOf(id)]).toEqual(['charge-1', 'charge-1']);
      expect([charges, await debits()]).toEqual([1, 0]);
    });
  });

  describe('@Retryable around a transaction whose first COMMIT fails', () => {
    const around = (ours: unknown) => [
      Retryable({ maxAttempts: 2, useOriginalError: true, useConsoleLogger: false }),
      db.Transactional(),
      ours,
      Locked('wallet:{0}', { wait: '2s' }),
    ];
    const failOnce = () => charges === 1 && db.query(FAIL_AT_COMMIT);

    it("succeeds at its second try with onRollback: 'rerun'", async () => {
      const { pay, id, debits } = await startPayments(around(Idempotent(keyOf, rerun)), failOnce);
      expect([await pay(), await duplicateOf(id), await debits()]).toEqual(['charge-2', 'charge-2', 1]);
    });

    const payOnce = ({ locks }, key, id) =>
      locks.idempotent(key, () => locks.withLock(`wallet:${id}`, () => 'ran again', { wait: '2s' }));

    describe.each([
      ['the same process', (locks, id) => payOnce({ locks }, keyOf(id), id)],
      ['another process', (_, id) => servers.rival.run(payOnce, keyOf(id), id)],
    ])('a duplicate from %s that comes between two tries', (_, duplicate) => {
      it.each([
        ['fails at its COMMIT', () => db.query(FAIL_AT_COMMIT)],
        ['throws', rollBack],
      ])("gets the third try's result, when each earlier try %s", async (_, fail) => {
        const decorators = around(Idempotent(keyOf, rerun));
        const charged = gate();
        async function afterCharge() {
          charged.open();
          if (charges < 3) await fail();
        }
        decorators[0] = Retryable({ maxAttempts: 2, backOff: 200, useConsoleLogger: false });
        const { pay, locks, id, debits } = await startPayments(decorators, afterCharge);
        const first = pay();
        await charged;
        const second = duplicate(locks, id);
        expect(await Promise.all([first, second])).toEqual(['charge-3', 'charge-3']);
        expect([await debits(), complaints()]).toEqual([1, []]);
      });
    });

    it('ends in 410 by default', async () => {
      const { pay, debits } = await startPayments(around(Idempotent(keyOf)), failOnce);
      expect([(await failureOf(pay())).code, charges, await debits()]).toEqual(['RESULT_NOT_KEPT', 1, 0]);
    });
  });

  const savepoints = {
    'a savepoint': (work) => db.transaction(work, 'savepoint'),
    ...(name.includes('nestjs-cls') && { "a savepoint of TypeORM's own": (work) => db.ormSavepoint(work) }),
  };
  describe.each(Object.entries(savepoints))('%s in a transaction that commits', (_, savepoint) => {
    it.each([
      ['410', {}, 'RESULT_NOT_KEPT', 0],
      ["a second run with onRollback: 'rerun'", rerun, 'charge-2', 1],
    ])('gives %s if it is rolled back', async (_, options, answer, count) => {
      const { pay, retry, debits } = await startPayments([Idempotent(keyOf, options)]);
      await db.transaction(() => failureOf(savepoint(() => pay().then(rollBack))));
      expect([await retry(), await debits()]).toEqual([answer, count]);
    });

    it('is replayed if it succeeds, whatever becomes of the savepoints inside and after it', async () => {
      const { pay, retry, debits } = await startPayments([Idempotent(keyOf, rerun)]);
      const failing = () => failureOf(savepoint(rollBack));
      await db.transaction(() => savepoint(() => pay().then(failing)).then(failing));
      expect([await retry(), await debits()]).toEqual(['charge-1', 1]);
    });
  });

  // To the library, `locks.transaction` is no savepoint, and what it has done may stay.
  if (name !== 'pg by hand') {
    it.each(Object.keys(savepoints))(
      "%s that succeeds in a transaction that is rolled back runs again with 'rerun'",
      async (savepoint) => {
        const { pay, retry, debits } = await startPayments([Idempotent(keyOf, rerun)]);
        await failureOf(db.transaction(() => savepoints[savepoint](pay).then(rollBack)));
        expect([await retry(), await debits()]).toEqual(['charge-2', 1]);
      },
    );
  }

  it('REQUIRES_NEW can try a key whose work has failed in the transaction around it', async () => {
    const { locks, key } = await start();
    const again = () =>
      db.transaction(() => locks.idempotent(key, () => 'paid', { wait: 0 }), 'REQUIRES_NEW');
    expect(await db.transaction(() => locks.idempotent(key, rollBack).catch(again))).toBe('paid');
  });

  it("an error out of a joined call is no rollback if the transaction commits, even with 'rerun'", async () => {
    const { pay, retry, debits } = await startPayments([Idempotent(keyOf, rerun)]);
    await db.transaction(() => failureOf(db.transaction(() => pay().then(rollBack))));
    expect([await retry(), charges, await debits()]).toEqual(['charge-1', 1, 1]);
  });

  it('a duplicate that waits in the outer transaction gets no value that an inner one then rolls back', async () => {
    const { locks, key } = await start();
    const pay = () => locks.idempotent(key, () => 'paid');
    const [paid, mayFail] = [gate(), gate()];
    await db.transaction(async () => {
      const inner = failureOf(
        locks.transaction(() =>
          pay()
            .then(paid.open)
            .then(() => mayFail)
            .then(rollBack),
        ),
      );
      await paid;
      const duplicate = failureOf(pay());
      await locks.inspect(key);
      mayFail.open();
      await inner;
      expect((await duplicate).code).toBe('RESULT_NOT_KEPT');
    });
  });

  it('a savepoint that succeeds in a transaction that is rolled back is not replayed as a success', async () => {
    const { pay, retry, debits } = await startPayments([Idempotent(keyOf)]);
    await failureOf(db.transaction(() => db.transaction(pay, 'savepoint').then(rollBack)));
    expect([await retry(), charges, await debits()]).toEqual(['RESULT_NOT_KEPT', 1, 0]);
  });

  it("what REQUIRES_NEW has committed never runs again when the outer is rolled back, even with 'rerun'", async () => {
    const { pay, retry, debits } = await startPayments([Idempotent(keyOf, rerun)]);
    await failureOf(db.transaction(() => db.transaction(pay, 'REQUIRES_NEW').then(rollBack)));
    expect(['charge-1', 'RESULT_NOT_KEPT']).toContain(await retry());
    expect([charges, await debits()]).toEqual([1, 1]);
  });

  it('nor does what locks.transaction has committed inside a transaction that is rolled back', async () => {
    const { pay, retry, locks } = await startPayments([Idempotent(keyOf, rerun)]);
    await failureOf(db.transaction(() => locks.transaction(pay).then(rollBack)));
    expect([await retry(), charges]).toEqual(['RESULT_NOT_KEPT', 1]);
  });

  if (name !== 'pg by hand') {
    it("a subscriber that throws after the commit causes no second run, even with 'rerun'", async () => {
      db.subscribe({ afterTransactionCommit: jest.fn().mockImplementationOnce(rollBack) });
      const { pay, retry, debits } = await startPayments([Idempotent(keyOf, rerun)]);
      await failureOf(db.transaction(pay));
      expect([await retry(), await debits()]).toEqual(['charge-1', 1]);
    });

    it('an SQL error that a savepoint has undone does not keep the result from being replayed', async () => {
      const { pay, retry, debits } = await startPayments([Idempotent(keyOf, rerun)]);
      const failing = () => failureOf(db.transaction(() => db.query('SELECT 1 / 0'), 'savepoint'));
      await db.transaction(() => pay().then(failing));
      expect([await retry(), await debits()]).toEqual(['charge-1', 1]);
    });

    it('a COMMIT that PostgreSQL turns into a rollback is not replayed as a success', async () => {
      const { locks, id, key, debits } = await start();
      // As a statement, since MikroORM's flush before the commit would fail aloud.
      const debit = () =>
        db.query(`UPDATE wallets SET balance = balance - 1 WHERE id = ${id}`).then(() => 'paid');
      const pay = () => locks.idempotent(key, debit);
      await db.transaction(() => pay().then(() => failureOf(db.query('SELECT 1 / 0'))));
      expect([(await failureOf(pay())).code, await debits()]).toEqual(['RESULT_NOT_KEPT', 0]);
    });
  }

  it('a suite that wraps each test in a transaction sets untilCommit: false, and nothing waits for its end', async () => {
    const decorators = [Idempotent(keyOf), Locked('wallet:{0}'), db.Transactional()];
    const { pay, id, rivalEnters, debits } = await startPayments(decorators, undefined, {
      untilCommit: false,
    });
    let seen: unknown[];
    async function test() {
      seen = [await pay(), await rivalEnters(), await duplicateOf(id)];
    }
    await failureOf(db.transaction(() => test().then(rollBack)));
    expect([seen, await debits(), complaints()]).toEqual([['charge-1', true, 'charge-1'], 0, []]);
  });

  describe('on a route', () => {
    async function startRoute(
      decorators: unknown[],
      afterCharge: (locks: LockService) => unknown,
      spec = {},
    ) {
      @Controller()
      class Payments {
        constructor(private readonly locks: LockService) {}
        @Post(':id')
        @stack(...decorators)
        async pay(@Param('id') id: number) {
          const charge = await chargeAndDebit(id);
          await afterCharge(this.locks);
          return { charge };
        }
      }
      const started = await start({ controllers: [Payments], ...spec });
      const pay = () =>
        send(started.http.post(`/${started.id}`)).then(({ status, body }) => body.charge ?? status);
      return { ...started, pay };
    }
    const committing = { intercept: (_, next) => from(db.transaction(() => lastValueFrom(next.handle()))) };
    const places = {
      'below @Idempotent': (ours) => [ours, db.Transactional()],
      'above @Idempotent': (ours) => [db.Transactional(), ours],
      'in an interceptor': (ours) => [UseInterceptors(committing), ours],
    };

    it.each([
      ['below @Idempotent', {}, 'charge-2', 1],
      ['above @Idempotent', {}, 410, 0],
      ['above @Idempotent', rerun, 'charge-2', 1],
      ['in an interceptor', {}, 410, 0],
      ['in an interceptor', rerun, 'charge-2', 1],
    ])('a COMMIT that fails %s with %j gives the retry %s', async (place, options, answer, count) => {
      const failOnce = () => charges === 1 && db.query(FAIL_AT_COMMIT);
      const { pay, debits } = await startRoute(places[place](Idempotent(keyOf, options)), failOnce);
      expect([await pay(), await pay(), await pay(), await debits()]).toEqual([500, answer, answer, count]);
    });

    it.each(Object.keys(places))(
      "an interceptor that throws after a commit %s causes no second run, even with 'rerun'",
      async (place) => {
        const failOnce = jest.fn(async (value) => value).mockImplementationOnce(rollBack);
        const throwing = { intercept: (_, next) => next.handle().pipe(concatMap(failOnce)) };
        const setup = (app) => app.useGlobalInterceptors(throwing);
        const { pay, debits } = await startRoute(places[place](Idempotent(keyOf, rerun)), () => {}, {
          setup,
        });
        expect([await pay(), await pay(), charges, await debits()]).toEqual([500, 410, 1, 1]);
      },
    );

    it.each([
      ['commits', async () => {}, 'charge-1', 1],
      ['fails at its COMMIT', () => db.query(FAIL_AT_COMMIT), 410, 0],
    ])(
      'middleware whose transaction %s after the response does not hang it',
      async (_, end, answer, count) => {
        const transactions: Promise<unknown>[] = [];
        function perRequest(_request, response, next) {
          async function untilFinished() {
            next();
            await once(response, 'finish');
            await end();
          }
          transactions.push(db.transaction(untilFinished).catch(() => {}));
        }
        const setup = (app) => app.use(perRequest);
        const { pay, debits } = await startRoute([Idempotent(keyOf), Locked('wallet:{0}')], () => {}, {
          setup,
        });
        expect([await pay(), await pay()]).toEqual(['charge-1', answer]);
        await Promise.all(transactions);
        expect([charges, await debits()]).toEqual([1, count]);
      },
    );

    // ClsModule adds a global interceptor. It is given the LockLostError, and for all we know has rolled back.
    const afterLoss = name === '@nestjs-cls/transactional' ? 410 : 'charge-1';
    const untilLost = (locks: LockService) => {
      const { signal } = locks.current();
      return eventually(() => expect(signal.aborted).toBe(true));
    };

    it('work that commits after its maxHold has passed is debited once', async () => {
      const decorators = [Idempotent(keyOf), Locked('wallet:{0}', { maxHold: 100 }), db.Transactional()];
      const { pay, debits } = await startRoute(decorators, untilLost);
      await pay();
      expect([await pay(), charges, await debits()]).toEqual([afterLoss, 1, 1]);
    });

    it('work that commits after Redis was away for longer than its lease is debited once', async () => {
      const proxy = await startProxy(servers.redis);
      afterTest(() => proxy.stop());
      const isBack = gate();
      async function outage(locks: LockService) {
        if (charges > 1) return;
        proxy.refuse();
        await untilLost(locks);
        proxy.heal();
        await isBack;
      }
      const decorators = [Idempotent(keyOf), Locked('wallet:{0}'), db.Transactional()];
      const { pay, debits, locks } = await startRoute(decorators, outage, {
        lock: { redis: proxy.url, ttl: '1s' },
      });
      const first = pay();
      await eventually(() => expect(logged(/was lost/)).not.toEqual([]));
      await locks.withLock('granting', () => {}, { wait: '30s' });
      isBack.open();
      await first;
      expect([await pay(), charges, await debits()]).toEqual([afterLoss, 1, 1]);
    });

    it('work whose lost lock rolls its transaction back is not run again', async () => {
      const decorators = [Idempotent(keyOf), db.Transactional(), Locked('wallet:{0}', { maxHold: 100 })];
      const { pay, debits } = await startRoute(decorators, untilLost);
      expect([await pay(), await pay(), charges, await debits()]).toEqual([500, 410, 1, 0]);
    });
  });
});

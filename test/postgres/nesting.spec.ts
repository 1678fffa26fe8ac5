// Transactions inside transactions, and listeners that outlive theirs. No lock may be left held after a test.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Injectable } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Locked } from 'nestjs-locked';
import { complaints, gate } from '../nest/harness';
import { WAIT_AT_COMMIT } from './support/database';
import { rollBack, RolledBack, stackNames, useServers } from './support/harness';
import { Nesting } from './support/stacks';

const { servers, useStack, expectAllFree } = useServers();
const allNestings: Nesting[] = ['joined', 'savepoint', 'REQUIRES_NEW', 'second data source'];
const tokenOf = ({ token }) => token;

describe.each(stackNames)('with %s', (name) => {
  const { db, start } = useStack(name);
  // Inside a second instance's transaction, MikroORM itself forgets the first's.
  const nestings = name === 'MikroORM' ? allNestings.slice(0, -1) : allNestings;

  // Under this driver, transactions that begin side by side inside another overwrite each other's context.
  if (!name.endsWith('AsyncLocalStorage')) {
    it("two REQUIRES_NEW side by side in one transaction wait for each other's commit", async () => {
      const { locks, id, key, debits } = await start();
      async function debit() {
        await locks.withLock(key, () => db.debit(id));
        await db.query('SELECT pg_sleep(0.05)::text');
      }
      await db.transaction(() => Promise.all([1, 2].map(() => db.transaction(debit, 'REQUIRES_NEW'))));
      expect(await debits()).toBe(2);
    });
  }

  describe.each(nestings)('a lock that is taken in an inner transaction (%s)', (nesting) => {
    it.each([
      ['succeeded', async () => {}],
      ['failed', rollBack],
    ])('lasts until the outer one has ended, when the inner one %s', async (_, end) => {
      const { locks, key, rivalEnters } = await start();
      await db.transaction(async () => {
        let token: number;
        const inner = async () => {
          token = await locks.withLock(key, tokenOf);
          await end();
        };
        await db.transaction(inner, nesting).catch((error) => expect(error).toBeInstanceOf(RolledBack));
        expect(await rivalEnters()).toBe(false);
        expect(await locks.withLock(key, tokenOf, { wait: 0 })).toBe(token);
      });
    });

    it('is joined by the next such transaction', async () => {
      const { locks, key } = await start();
      const inner = () => db.transaction(() => locks.withLock(key, tokenOf, { wait: 0 }), nesting);
      await db.transaction(async () => expect(await inner()).toBe(await inner()));
    });
  });

  it.each(nestings.slice(2))(
    'a lock lasts for an inner transaction (%s) that outlives the outer',
    async (nesting) => {
      const { locks, key, rivalEnters } = await start();
      const [locked, mayCommit] = [gate(), gate()];
      let inner: Promise<unknown>;
      await db.transaction(async () => {
        inner = db.transaction(
          () =>
            locks
              .withLock(key, () => {})
              .then(locked.open)
              .then(() => mayCommit),
          nesting,
        );
        await locked;
      });
      expect(await rivalEnters().finally(mayCommit.open)).toBe(false);
      await inner;
    },
  );

  describe('a listener that starts inside a transaction', () => {
    async function startListener() {
      const [mayLock, entered, mayEnd] = [gate(), gate(), gate()];
      @Injectable()
      class Mailer {
        @OnEvent('debited')
        async onDebited(key: string) {
          await mayLock;
          await this.send(key);
        }
        @Locked((key: string) => key)
        async send(key: string) {
          entered.open();
          await mayEnd;
          return key;
        }
      }
      const started = await start({ imports: [EventEmitterModule.forRoot()], providers: [Mailer] });
      const emit = () => started.app.get(EventEmitter2).emitAsync('debited', started.key);
      return { ...started, emit, mayLock, entered, mayEnd };
    }

    it.each(nestings)(
      'and locks after the commit is released when its own work ends (%s)',
      async (nesting) => {
        const { emit, mayLock, entered, mayEnd, rivalEnters } = await startListener();
        let handled: Promise<unknown>;
        await db.transaction(() => db.transaction(async () => void (handled = emit()), nesting));
        mayLock.open();
        await entered;
        expect(await rivalEnters()).toBe(false);
        mayEnd.open();
        await handled;
        expect([await rivalEnters(), complaints()]).toEqual([true, []]);
      },
    );

    it('and locks before the commit keeps its lock until its own work ends', async () => {
      const { emit, mayLock, entered, mayEnd, rivalEnters } = await startListener();
      mayLock.open();
      await db.transaction(async () => {
        void emit();
        await entered;
      });
      expect(await rivalEnters()).toBe(false);
      mayEnd.open();
    });

    it('and locks during the COMMIT leaves nothing held', async () => {
      const { emit, mayLock, mayEnd } = await startListener();
      let handled: Promise<unknown>, committed: Promise<unknown>;
      await servers.database.withBarrier(async (reached) => {
        committed = db.transaction(async () => {
          handled = emit();
          await db.query(WAIT_AT_COMMIT);
        });
        await reached(1);
        mayLock.open();
        mayEnd.open();
        await handled;
      });
      await committed;
      await expectAllFree();
    });
  });

  it.each(['joined', 'REQUIRES_NEW'] as const)(
    'a listener whose own transaction (%s) begins just as the first ends leaves nothing held',
    async (nesting) => {
      const { locks, key } = await start();
      const mayBegin = gate();
      let handled: Promise<unknown>, committed: Promise<unknown>;
      async function lockLater() {
        await committed;
        await nextTurn();
        await locks.withLock(key, () => {});
      }
      await servers.database.withBarrier(async (reached) => {
        committed = db.transaction(async () => {
          handled = mayBegin.then(() => db.transaction(lockLater, nesting));
          await db.query(WAIT_AT_COMMIT);
        });
        await reached(1);
        mayBegin.open();
      });
      await handled;
      await expectAllFree();
    },
  );
});

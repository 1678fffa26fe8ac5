// A transaction that the library cannot see. It only knows that there is code around a decorated method.
import { Controller, Param, Post, Req, RequestTimeoutException, UseInterceptors } from '@nestjs/common';
import { Idempotent, Locked } from 'nestjs-locked';
import { Pool } from 'pg';
import { from, lastValueFrom, race, tap } from 'rxjs';
import { range } from '../contract/helpers';
import { gate, send } from '../nest/harness';
import { stack } from '../support/stack';
import { FAIL_AT_COMMIT, WAIT_AT_COMMIT } from './support/database';
import { useServers } from './support/harness';

const { servers, useStack } = useServers();

describe("an interceptor of the user's own that commits with pg", () => {
  const { start } = useStack('pg by hand');
  let pool: Pool;
  beforeAll(() => void (pool = new Pool(servers.database.connection)));
  afterAll(() => pool.end());

  async function commitAround(request, next) {
    request.db = await pool.connect();
    try {
      await request.db.query('BEGIN');
      const value = await lastValueFrom(next.handle());
      await request.db.query('COMMIT');
      return value;
    } finally {
      await request.db.query('ROLLBACK').finally(() => request.db.release());
    }
  }
  const committing = {
    intercept: (context, next) => from(commitAround(context.switchToHttp().getRequest(), next)),
  };

  const places = {
    'on the method': (all) => ({ onMethod: [UseInterceptors(...all)] }),
    'on the class': (all) => ({ onClass: all }),
    'on the application': (all) => ({ setup: (app) => app.useGlobalInterceptors(...all) }),
  };

  describe.each(Object.entries<any>(places))('%s', (_, place) => {
    async function startRoute(
      ours: unknown,
      lastStatement = 'SELECT',
      interceptors: object[] = [committing],
      afterWrite: () => unknown = () => {},
    ) {
      const { onMethod = [], onClass = [], setup } = place(interceptors);
      @Controller()
      @UseInterceptors(...onClass)
      class Wallets {
        @Post(':id')
        @stack(...onMethod, ours)
        async debit(@Param('id') id: string, @Req() { db }) {
          const { rows } = await db.query('SELECT balance FROM wallets WHERE id = $1', [id]);
          await db.query('UPDATE wallets SET balance = $2 WHERE id = $1', [id, rows[0].balance - 1]);
          await db.query(lastStatement);
          await afterWrite();
        }
      }
      const started = await start({ controllers: [Wallets], setup });
      const debit = (id = started.id) => send(started.http.post(`/${id}`)).then(({ status }) => status);
      return { ...started, debit };
    }

    it('loses none of 200 debits on two instances', async () => {
      const instance = () => startRoute(Locked('wallet:{param.id}', { wait: '30s' }));
      const [a, b] = [await instance(), await instance()];
      async function client(n: number) {
        for (let times = 0; times < 25; times++) expect(await (n % 2 ? a : b).debit(a.id)).toBe(201);
      }
      await Promise.all(range(8).map(client));
      expect(await a.debits()).toBe(200);
    });

    it('keeps another process out during the COMMIT, and has freed the lock when it answers', async () => {
      const { debit, rivalEnters } = await startRoute(Locked('wallet:{param.id}'), WAIT_AT_COMMIT);
      let answer: Promise<number>;
      await servers.database.withBarrier(async (reached) => {
        answer = debit();
        await reached(1);
        expect(await rivalEnters()).toBe(false);
      });
      expect([await answer, await rivalEnters()]).toEqual([201, true]);
    });

    it('answers LOCK_LOST when the lock is lost during the COMMIT', async () => {
      const { http, id, locks, key } = await startRoute(
        Locked('wallet:{param.id}', { ttl: '2s' }),
        WAIT_AT_COMMIT,
      );
      let answer: Promise<any>;
      await servers.database.withBarrier(async (reached) => {
        answer = send(http.post(`/${id}`));
        await reached(1);
        await locks.forceRelease(key);
        await locks.withLock(key, () => {}, { wait: '30s' });
      });
      expect((await answer).body).toMatchObject({ statusCode: 500, code: 'LOCK_LOST' });
    });

    it("gives 410 after a COMMIT that failed, even with 'rerun', since its error proves no rollback", async () => {
      const { debit, debits } = await startRoute(
        Idempotent('pay:{param.id}', { onRollback: 'rerun' }),
        FAIL_AT_COMMIT,
      );
      expect([await debit(), await debit(), await debits()]).toEqual([500, 410, 0]);
    });

    describe('and a timeout that answers during the work', () => {
      const logging = { intercept: (_, next) => next.handle().pipe(tap({ error: () => {} })) };

      /** Gives a route whose first call has written, has been answered with 408, and goes on at `mayReturn`. */
      async function timedOut(ours: unknown, order: (timeout: object) => object[], lastStatement?: string) {
        const [written, mayReturn] = [gate(), gate()];
        const timeUp = () => written.then(() => Promise.reject(new RequestTimeoutException()));
        const intercept = jest.fn((_, next) => next.handle());
        intercept.mockImplementationOnce((_, next) => race(next.handle(), timeUp()));
        const slow = () => (written.open(), mayReturn);
        const route = await startRoute(ours, lastStatement, order({ intercept }), slow);
        expect(await route.debit()).toBe(408);
        return { ...route, mayReturn };
      }

      it('outside the transaction: the lock lasts until the COMMIT has been answered', async () => {
        const ours = Locked('wallet:{param.id}');
        const route = await timedOut(ours, (timeout) => [timeout, committing], WAIT_AT_COMMIT);
        await servers.database.withBarrier(async (reached) => {
          route.mayReturn.open();
          await reached(1);
          expect(await route.rivalEnters()).toBe(false);
        });
      });

      it('outside the transaction: the retry gets the committed result, also with a logger around both', async () => {
        const route = await timedOut(Idempotent('pay:{param.id}'), (timeout) => [
          logging,
          timeout,
          committing,
        ]);
        route.mayReturn.open();
        expect([await route.debit(), await route.debits()]).toEqual([201, 1]);
      });

      it('inside the transaction: what was rolled back is not replayed as a success', async () => {
        const route = await timedOut(Idempotent('pay:{param.id}'), (timeout) => [committing, timeout]);
        route.mayReturn.open();
        expect([await route.debit(), await route.debits()]).toEqual([410, 0]);
      });
    });
  });
});

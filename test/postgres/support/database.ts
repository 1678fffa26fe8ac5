import { Pool } from 'pg';
import { until, World } from '../../faults/harness';
import { startPostgres } from '../../support/servers/postgres';

const SCHEMA = `
  CREATE TABLE wallets (id serial PRIMARY KEY, balance integer NOT NULL);
  CREATE TABLE unique_at_commit (id integer UNIQUE DEFERRABLE INITIALLY DEFERRED);
  CREATE TABLE slow_at_commit (id integer);
  CREATE FUNCTION pass_barrier() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
  CREATE CONSTRAINT TRIGGER barrier AFTER INSERT ON slow_at_commit DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION pass_barrier();`;

/** It succeeds, and PostgreSQL then refuses the transaction's COMMIT. */
export const FAIL_AT_COMMIT = 'INSERT INTO unique_at_commit VALUES (1), (1)';
/** It succeeds, and the transaction's COMMIT then waits at the barrier. */
export const WAIT_AT_COMMIT = 'INSERT INTO slow_at_commit VALUES (1)';
/** It waits at the barrier itself. */
export const WAIT_NOW = 'SELECT pg_advisory_xact_lock_shared(1)';

export const OPENING_BALANCE = 1000;

/** A PostgreSQL server with wallets in it, which ends with `world`. */
export async function startDatabase(world: World) {
  const { connection } = world.own(await startPostgres());
  const pool = new Pool(connection);
  world.defer(() => pool.end());
  await pool.query(SCHEMA);
  const first = async (sql: string) => (await pool.query(sql)).rows[0];
  return {
    connection,
    newWallet: async (): Promise<number> =>
      (await first(`INSERT INTO wallets (balance) VALUES (${OPENING_BALANCE}) RETURNING id`)).id,
    /** How many debits of the wallet have been committed. */
    debits: async (id: number) =>
      OPENING_BALANCE - (await first(`SELECT balance FROM wallets WHERE id = ${id}`)).balance,

    /** Holds up the transactions that ask for advisory lock 1, for as long as `work` takes. */
    async withBarrier(work: (reached: (transactions: number) => Promise<unknown>) => Promise<unknown>) {
      const client = await pool.connect();
      await client.query('SELECT pg_advisory_lock(1)');
      const waiting = "SELECT count(*)::int FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
      const reached = (count: number) =>
        until(async () => (await first(waiting)).count === count, 'the barrier');
      await work(reached).finally(() => client.release(true));
    },
  };
}

export type Database = Awaited<ReturnType<typeof startDatabase>>;

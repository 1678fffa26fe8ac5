// MikroORM's events do not always tell how a transaction has ended, so that is read from the driver's transaction.
import { Alarm } from '../../core/time/clock.js';
import { RETRY_LATER } from '../../core/time/time-limits.js';
import { noteStatement } from '../../core/transactions/silent-rollbacks.js';
import { type Outcome, Transaction } from '../../core/transactions/transaction.js';

const IN_FAILED_SQL_TRANSACTION = '25P02';

/** The driver's transaction: Knex's in version 6, and Kysely's in 7. */
export interface DriverTransaction {
  readonly savepointName?: string;
  readonly isCommitted?: boolean;
  readonly isRolledBack?: boolean;
  readonly parentTransaction?: DriverTransaction;
  readonly executionPromise?: Promise<unknown>;
  isCompleted?(): boolean;
  on?(event: 'query', listener: (query: { sql: string }) => void): void;
  on?(event: 'query-response', listener: () => void): void;
  on?(event: 'query-error', listener: (error: QueryError) => void): void;
  raw?(sql: string): PromiseLike<unknown>;
}

interface QueryError {
  readonly code?: string;
  /** Only an error from a PostgreSQL server has one. Other databases go on after an error. */
  readonly severity?: string;
}

/** Version 6 has no events for a savepoint. Its last statement shows how it ended. */
export function knexSavepoint(driver: DriverTransaction): Transaction {
  const transaction = new Transaction();
  transaction.kind = 'savepoint';
  let last = '';
  driver.on?.('query', ({ sql }) => (last = sql));
  const end = (): unknown => transaction.end(/^release/i.test(last) ? 'committed' : 'failed');
  void driver.executionPromise?.then(end, () => transaction.end('failed'));
  return transaction;
}

/** The error of a transaction's latest query, if that has failed. */
const lastError = new WeakMap<DriverTransaction, QueryError | undefined>();

export function watchQueries(driver: DriverTransaction): void {
  if (lastError.has(driver)) return;
  const clear = (): unknown => lastError.set(driver, undefined);
  clear();
  driver.on?.('query-error', (error) => lastError.set(driver, error));
  driver.on?.('query-response', clear);
  driver.on?.('query-response', () => noteStatement(driver));
  // Knex reports no response to its own statements.
  driver.on?.('query', ({ sql }) => /^rollback to/i.test(sql) && clear());
}

/** Whether the COMMIT will be a silent rollback. Not every error causes one, so the database is asked. */
export async function isAborted(driver: DriverTransaction): Promise<boolean> {
  const isRefusal = (error: QueryError): boolean => error.code === IN_FAILED_SQL_TRANSACTION;
  return lastError.get(driver) !== undefined && driver.raw!('select 1').then(() => false, isRefusal);
}

/** After the commit: a query of another subscriber, or one that was not awaited, has failed since `isAborted` asked. */
export function abortedLate(driver: DriverTransaction): boolean {
  return lastError.get(driver)?.severity !== undefined;
}

/**
 * No event comes if another subscriber throws out of `em.commit()` and nobody rolls back. Nor does one in version 7 for
 * a commit that the database answers with a rollback.
 */
export function watchCommit(driver: DriverTransaction, transaction: Transaction): void {
  const check = new Alarm(() => {
    if (driver.isRolledBack) void transaction.end('failed');
    else if (commitWasSent(driver)) void outcomeOfCommit(driver).then((outcome) => transaction.end(outcome));
    else check.in(RETRY_LATER);
  }, false).in(RETRY_LATER);
  void transaction.ended.then(() => check.clear());
}

export function commitWasSent(driver: DriverTransaction): boolean | undefined {
  return driver.isCommitted ?? driver.isCompleted?.();
}

/** MikroORM also announces a rollback when another subscriber throws after the commit. */
export async function outcomeOfCommit({
  isCommitted,
  executionPromise,
}: DriverTransaction): Promise<Outcome> {
  const committed =
    isCommitted ??
    (await executionPromise?.then(
      () => true,
      () => false,
    ));
  return committed ? 'committed' : 'failed';
}

// Follows MikroORM's transactions through its event subscribers.
import { Alarm } from '../../core/time/clock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { RETRY_LATER } from '../../core/time/time-limits.js';
import { reportFailedCall } from '../../core/transactions/inner-commits.js';
import { noteEnd, noteStatement } from '../../core/transactions/silent-rollbacks.js';
import { type Outcome, Transaction } from '../../core/transactions/transaction.js';

const IN_FAILED_SQL_TRANSACTION = '25P02';

/** The driver's transaction: Knex's in version 6, and Kysely's in 7. */
interface DriverTransaction {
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

interface EventManager {
  registerSubscriber(subscriber: object): void;
  getSubscribers(): Iterable<object>;
}

export interface EntityManager {
  getContext(validate: false): EntityManager;
  getEventManager(): EventManager;
  getTransactionContext(): DriverTransaction | undefined;
}

interface TransactionEvent {
  readonly em: EntityManager;
  readonly transaction: DriverTransaction;
}

/** An inner transaction's entity manager copies its parent's subscribers, so these markers list the transactions around. */
class Marker {
  constructor(readonly transaction: Transaction) {}
}

function markersOf(em: EntityManager): Transaction[] {
  const markers = [...em.getEventManager().getSubscribers()].filter((each) => each instanceof Marker);
  return markers.map(({ transaction }) => transaction);
}

export function watchMikroOrm(manager: LockManager, root: EntityManager): void {
  const transactions = new WeakMap<DriverTransaction, Transaction>();

  root.getEventManager().registerSubscriber({
    afterTransactionStart({ em, transaction: driver }: TransactionEvent) {
      const transaction = manager.transactions.begin();
      transaction.separate = !driver.savepointName && markersOf(em).some(({ open }) => open);
      if (driver.savepointName) transaction.kind = 'savepoint';
      transactions.set(driver, transaction);
      watchQueries(driver);
      // After `em.begin()` the event manager is still the one that all requests share.
      if (em.getEventManager() !== root.getEventManager())
        em.getEventManager().registerSubscriber(new Marker(transaction));
    },
    async beforeTransactionCommit({ transaction: driver }: TransactionEvent) {
      const transaction = transactions.get(driver);
      if (transaction) watchCommit(driver, transaction);
      if (!(await isAborted(driver))) return;
      noteEnd(driver, true);
      await transaction?.end('failed');
    },
    afterTransactionCommit({ transaction: driver }: TransactionEvent) {
      // A query of another subscriber, or one that was not awaited, may have failed since that check.
      noteEnd(driver, lastError.get(driver)?.severity !== undefined);
      return transactions.get(driver)?.end('committed');
    },
    // Not the event after it, which never comes if the connection is dead.
    async beforeTransactionRollback({ transaction: driver }: TransactionEvent) {
      const transaction = transactions.get(driver);
      await transaction?.end(commitWasSent(driver) ? await outcomeOfCommit(driver) : 'failed');
      if (transaction) reportFailedCall(transaction);
    },
  });

  /** A driver's transaction and, in version 6, those that it is a savepoint of. */
  function withParents(driver: DriverTransaction | undefined): Transaction[] {
    if (!driver) return [];
    const parents = withParents(driver.parentTransaction);
    if (driver.parentTransaction && !transactions.has(driver))
      transactions.set(driver, knexSavepoint(driver));
    const own = transactions.get(driver);
    return own ? [...parents, own] : parents;
  }

  manager.transactions.addSource(() => {
    const em = root.getContext(false);
    return new Set([...markersOf(em), ...withParents(em.getTransactionContext())]);
  });
}

/** Version 6 has no events for a savepoint. Its last statement shows how it ended. */
function knexSavepoint(driver: DriverTransaction): Transaction {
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

function watchQueries(driver: DriverTransaction): void {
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
async function isAborted(driver: DriverTransaction): Promise<boolean> {
  const isRefusal = (error: QueryError): boolean => error.code === IN_FAILED_SQL_TRANSACTION;
  return lastError.get(driver) !== undefined && driver.raw!('select 1').then(() => false, isRefusal);
}

/**
 * No event comes if another subscriber throws out of `em.commit()` and nobody rolls back. Nor does one in version 7 for
 * a commit that the database answers with a rollback.
 */
function watchCommit(driver: DriverTransaction, transaction: Transaction): void {
  const check = new Alarm(() => {
    if (driver.isRolledBack) void transaction.end('failed');
    else if (commitWasSent(driver)) void outcomeOfCommit(driver).then((outcome) => transaction.end(outcome));
    else check.in(RETRY_LATER);
  }, false).in(RETRY_LATER);
  void transaction.ended.then(() => check.clear());
}

function commitWasSent(driver: DriverTransaction): boolean | undefined {
  return driver.isCommitted ?? driver.isCompleted?.();
}

/** MikroORM also announces a rollback when another subscriber throws after the commit. */
async function outcomeOfCommit({ isCommitted, executionPromise }: DriverTransaction): Promise<Outcome> {
  const committed =
    isCommitted ??
    (await executionPromise?.then(
      () => true,
      () => false,
    ));
  return committed ? 'committed' : 'failed';
}

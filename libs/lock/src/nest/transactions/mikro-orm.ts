// Follows MikroORM's transactions through its event subscribers.
import type { LockManager } from '../../core/lock-manager.js';
import { reportFailedCall } from '../../core/transactions/inner-commits.js';
import { noteEnd } from '../../core/transactions/silent-rollbacks.js';
import type { Transaction } from '../../core/transactions/transaction.js';
import {
  abortedLate,
  commitWasSent,
  type DriverTransaction,
  isAborted,
  knexSavepoint,
  outcomeOfCommit,
  watchCommit,
  watchQueries,
} from './mikro-orm-outcome.js';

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
      noteEnd(driver, abortedLate(driver));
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

// @nestjs-cls/transactional has no hooks. Every transaction of its goes through its host's public `withTransaction`,
// also one from `@Transactional`, so that method is wrapped on the application's own host.
import type { LockManager } from '../../core/lock-manager.js';
import { reportFailedCall } from '../../core/transactions/inner-commits.js';
import type { Outcome, Transaction } from '../../core/transactions/transaction.js';
import { type EntityManager, follow, openSavepoints } from './typeorm-outcome.js';

export interface TransactionHost {
  /** The adapter's client. Only TypeORM's is looked at. */
  readonly tx: Partial<EntityManager> | undefined;
  withTransaction(...args: unknown[]): Promise<unknown>;
  isTransactionActive(): boolean;
}

export function watchTransactionHost(manager: LockManager, host: TransactionHost): void {
  const withTransaction = host.withTransaction.bind(host);
  host.withTransaction = (...args) =>
    opensTransaction(host, args[0]) ? runWatched(args) : withTransaction(...args);

  const typeormManager = (): EntityManager | undefined =>
    host.isTransactionActive() && host.tx?.connection?.subscribers ? (host.tx as EntityManager) : undefined;
  manager.transactions.addSource(() => {
    const entityManager = typeormManager();
    return entityManager ? openSavepoints(entityManager) : [];
  });

  async function runWatched(args: unknown[]): Promise<unknown> {
    const separate = args[0] === 'REQUIRES_NEW' && host.isTransactionActive();
    // Some adapters, such as MongoDB's, have no savepoints, and open a transaction that commits by itself instead.
    const kind = args[0] === 'NESTED' && typeormManager() ? 'savepoint' : 'whole';
    const work = args.pop() as (...given: unknown[]) => unknown;
    let current = beginTry(manager, { separate, kind });
    let tries = 0;
    const attempt = async (...given: unknown[]): Promise<unknown> => {
      // MongoDB's driver runs the work again after a conflict, in a new transaction.
      if (tries++ > 0) {
        await current.end('failed');
        current = beginTry(manager, { separate, kind });
      }
      const { transaction, end } = current;
      const entityManager = typeormManager();
      if (entityManager) follow(entityManager, transaction, end);
      try {
        return await transaction.within(() => Promise.resolve(work(...given)));
      } catch (error) {
        // Not after the rollback, or a call that is queuing could start its work during it.
        void end('failed');
        throw error;
      }
    };
    let outcome: Outcome = 'failed';
    try {
      // Not only the work is inside it, since an ORM's subscriber may take a lock just before the commit.
      const value = await current.transaction.within(() => withTransaction(...args, attempt));
      outcome = 'committed';
      return value;
    } finally {
      await current.end(outcome);
      if (outcome === 'failed') reportFailedCall(current.transaction);
    }
  }
}

/** One try of a transaction. Whoever calls `end` waits until its locks have been released. */
interface Try {
  readonly transaction: Transaction;
  readonly end: (outcome: Outcome) => Promise<unknown>;
}

function beginTry(manager: LockManager, traits: Pick<Transaction, 'separate' | 'kind'>): Try {
  const transaction = Object.assign(manager.transactions.begin(), traits);
  let ending: Promise<unknown> | undefined;
  return { transaction, end: (outcome) => (ending ??= transaction.end(outcome)) };
}

/** A savepoint counts, since it can be rolled back by itself. */
function opensTransaction(host: TransactionHost, firstArgument: unknown): boolean {
  const propagation = typeof firstArgument === 'string' ? firstArgument : 'REQUIRED';
  if (propagation === 'REQUIRED') return !host.isTransactionActive();
  return propagation === 'REQUIRES_NEW' || propagation === 'NESTED';
}

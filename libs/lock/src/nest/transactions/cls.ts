// @nestjs-cls/transactional has no hooks. Every transaction of its goes through its host's public `withTransaction`,
// also one from `@Transactional`, so that method is wrapped on the application's own host.
import type { LockManager } from '../../core/lock-manager.js';
import type { Outcome } from '../../core/transactions/transaction.js';
import { type EntityManager, onOutcome } from './typeorm-outcome.js';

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

  async function runWatched(args: unknown[]): Promise<unknown> {
    const separate = args[0] === 'REQUIRES_NEW' && host.isTransactionActive();
    const work = args.pop() as (...given: unknown[]) => unknown;
    let end: ((outcome: Outcome) => Promise<unknown>) | undefined;
    const attempt = async (...given: unknown[]): Promise<unknown> => {
      // MongoDB's driver runs the work again after a conflict, in a new transaction.
      await end?.('failed');
      const transaction = manager.transactions.begin();
      transaction.separate = separate;
      let ending: Promise<unknown> | undefined;
      end = (outcome) => (ending ??= transaction.end(outcome));
      if (host.tx?.connection?.subscribers) onOutcome(host.tx as EntityManager, end);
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
      const value = await withTransaction(...args, attempt);
      outcome = 'committed';
      return value;
    } finally {
      await end?.(outcome);
    }
  }
}

/** A savepoint counts, since it can be rolled back by itself. */
function opensTransaction(host: TransactionHost, firstArgument: unknown): boolean {
  const propagation = typeof firstArgument === 'string' ? firstArgument : 'REQUIRED';
  if (propagation === 'REQUIRED') return !host.isTransactionActive();
  return propagation === 'REQUIRES_NEW' || propagation === 'NESTED';
}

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
  host.withTransaction = (...args) => {
    if (!opensTransaction(host, args[0])) return withTransaction(...args);
    const transaction = manager.transactions.begin();
    transaction.separate = args[0] === 'REQUIRES_NEW' && host.isTransactionActive();
    let ending: Promise<unknown> | undefined;
    const end = (outcome: Outcome): Promise<unknown> => (ending ??= transaction.end(outcome));
    const work = args.pop() as (...given: unknown[]) => unknown;
    const watchedWork = async (...given: unknown[]): Promise<unknown> => {
      if (host.tx?.connection?.subscribers) onOutcome(host.tx as EntityManager, end);
      try {
        return await work(...given);
      } catch (error) {
        // Not after the rollback, or a call that is waiting could start its work during it.
        void end('failed');
        throw error;
      }
    };
    return transaction
      .within(async () => withTransaction(...args, watchedWork))
      .then(
        (value) => end('committed').then(() => value),
        (error: unknown) => end('failed').then(() => Promise.reject(error)),
      );
  };
}

/** A savepoint counts, since it can be rolled back by itself. */
function opensTransaction(host: TransactionHost, firstArgument: unknown): boolean {
  const propagation = typeof firstArgument === 'string' ? firstArgument : 'REQUIRED';
  if (propagation === 'REQUIRED') return !host.isTransactionActive();
  return propagation === 'REQUIRES_NEW' || propagation === 'NESTED';
}

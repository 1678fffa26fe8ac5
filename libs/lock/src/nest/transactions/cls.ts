// @nestjs-cls/transactional has no hooks. Every transaction of its goes through its host's public `withTransaction`,
// also one from `@Transactional`, so that method is wrapped on the application's own host.
import type { LockManager } from '../../core/lock-manager.js';

export interface TransactionHost {
  withTransaction(...args: unknown[]): Promise<unknown>;
  isTransactionActive(): boolean;
}

export function watchTransactionHost(manager: LockManager, host: TransactionHost): void {
  const withTransaction = host.withTransaction.bind(host);
  host.withTransaction = (...args) => {
    if (!opensTransaction(host, args[0])) return withTransaction(...args);
    const transaction = manager.transactions.begin();
    transaction.separate = args[0] === 'REQUIRES_NEW' && host.isTransactionActive();
    return transaction
      .within(async () => withTransaction(...args))
      .then(
        (value) => transaction.end('committed').then(() => value),
        (error: unknown) => transaction.end('failed').then(() => Promise.reject(error)),
      );
  };
}

/** A savepoint counts, since it can be rolled back by itself. */
function opensTransaction(host: TransactionHost, firstArgument: unknown): boolean {
  const propagation = typeof firstArgument === 'string' ? firstArgument : 'REQUIRED';
  if (propagation === 'REQUIRED') return !host.isTransactionActive();
  return propagation === 'REQUIRES_NEW' || propagation === 'NESTED';
}

// How a transaction of TypeORM's ends shows only in its statements. TypeORM also fails one that has committed, if a
// subscriber throws afterwards, and `onRollback: 'rerun'` would then run its work again.
import type { Outcome } from '../../core/transactions/transaction.js';

export interface EntityManager {
  readonly connection: { readonly subscribers: object[] };
  readonly queryRunner?: { readonly isTransactionActive: boolean; readonly isReleased: boolean };
}

export interface QueryEvent {
  readonly query: string;
  readonly manager: EntityManager;
  readonly success?: boolean;
  readonly rawResults?: { readonly command?: string };
}

const listeners = new WeakMap<EntityManager, (outcome: Outcome) => unknown>();

const outcomeSubscriber = {
  beforeQuery({ query, manager }: QueryEvent): void {
    if (query === 'ROLLBACK') listeners.get(manager)?.('failed');
  },
  afterQuery({ query, manager, success, rawResults }: QueryEvent): void {
    // After an SQL error that the application has caught, PostgreSQL answers a COMMIT with ROLLBACK.
    if (query === 'COMMIT' && success)
      listeners.get(manager)?.(rawResults?.command === 'ROLLBACK' ? 'failed' : 'committed');
  },
};

export function subscribe({ connection: { subscribers } }: EntityManager, subscriber: object): void {
  if (!subscribers.includes(subscriber)) subscribers.push(subscriber);
}

/** A savepoint shares its transaction's entity manager, and is not followed. */
export function onOutcome(entityManager: EntityManager, listener: (outcome: Outcome) => unknown): void {
  if (!listeners.has(entityManager)) listeners.set(entityManager, listener);
  subscribe(entityManager, outcomeSubscriber);
}

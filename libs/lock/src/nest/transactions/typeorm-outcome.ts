// How a transaction of TypeORM's ends shows only in its statements. TypeORM also fails one that has committed, if a
// subscriber throws afterwards, and `onRollback: 'rerun'` would then run its work again.
import { noteEnd, noteStatement } from '../../core/transactions/silent-rollbacks.js';
import type { Outcome, Transaction } from '../../core/transactions/transaction.js';

export interface DataSource {
  readonly subscribers: object[];
  createQueryRunner: unknown;
  createEntityManager: unknown;
}

export interface EntityManager {
  readonly connection: DataSource;
  readonly queryRunner?: { readonly isTransactionActive: boolean; readonly isReleased: boolean };
}

export interface QueryEvent {
  /** TypeORM passes on whatever it was given, and `pg` takes an object too. */
  readonly query: string | object;
  /** The driver's own queries have none. */
  readonly manager?: EntityManager;
  readonly success?: boolean;
  readonly rawResults?: { readonly command?: string };
}

/** What `manager.transaction` makes inside a transaction. It gets its `Transaction` when a call first needs that. */
interface Savepoint {
  transaction?: Transaction;
}

type End = (outcome: Outcome) => unknown;

/** TypeORM's own statements that do none of the application's work. */
const CONTROL = /^(START TRANSACTION|SET TRANSACTION|ROLLBACK)/;

/** A savepoint shares its transaction's entity manager. */
const followed = new WeakMap<EntityManager, { transaction: Transaction; end: End }>();
/** Outermost first. */
const savepoints = new WeakMap<EntityManager, Savepoint[]>();

export const outcomeSubscriber = {
  beforeQuery({ query, manager }: QueryEvent): void {
    if (!manager || typeof query !== 'string') return;
    if (query === 'ROLLBACK') endTransaction(manager, 'failed');
    else if (query.startsWith('ROLLBACK TO SAVEPOINT typeorm_')) endSavepoint(manager, 'failed');
  },
  afterQuery({ query, manager, success, rawResults }: QueryEvent): void {
    if (!manager || !success) return;
    const sql = typeof query === 'string' ? query : '';
    if (sql === 'COMMIT')
      endTransaction(manager, rawResults?.command === 'ROLLBACK' ? 'silent rollback' : 'committed');
    else if (sql.startsWith('SAVEPOINT typeorm_'))
      savepoints.set(manager, [...(savepoints.get(manager) ?? []), {}]);
    else if (sql.startsWith('RELEASE SAVEPOINT typeorm_')) endSavepoint(manager, 'committed');
    else if (manager.queryRunner?.isTransactionActive && !CONTROL.test(sql))
      noteStatement(manager.queryRunner);
  },
};

function endTransaction(entityManager: EntityManager, how: Outcome | 'silent rollback'): void {
  noteEnd(entityManager.queryRunner!, how === 'silent rollback');
  followed.get(entityManager)?.end(how === 'committed' ? how : 'failed');
}

function endSavepoint(entityManager: EntityManager, outcome: Outcome): void {
  void savepoints.get(entityManager)?.pop()?.transaction?.end(outcome);
}

export function subscribe({ subscribers }: DataSource, subscriber: object): void {
  if (!subscribers.includes(subscriber)) subscribers.push(subscriber);
}

/** Calls `end` when the entity manager's statements show how `transaction` has ended. */
export function follow(entityManager: EntityManager, transaction: Transaction, end: End): void {
  if (!followed.has(entityManager)) followed.set(entityManager, { transaction, end });
  subscribe(entityManager.connection, outcomeSubscriber);
}

export function openSavepoints(entityManager: EntityManager): Transaction[] {
  const outer = followed.get(entityManager)?.transaction;
  if (!outer) return [];
  return (savepoints.get(entityManager) ?? []).map((each) => (each.transaction ??= outer.part('savepoint')));
}

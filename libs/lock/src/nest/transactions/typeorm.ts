// typeorm-transactional's public hooks reach only the innermost transaction, and do not say whether it is still open.
// So its context is read here, as version 0.5 keeps it: in layers, each with an entity manager and the hooks for that.
import type { EventEmitter } from 'node:events';
import type { LockManager } from '../../core/lock-manager.js';
import { reportCommit } from '../../core/transactions/inner-commits.js';
import { Transaction } from '../../core/transactions/transaction.js';
import { typeormTransactionalStorage } from '../optional.cjs';
import {
  type DataSource,
  type EntityManager,
  follow,
  hasCommitted,
  openSavepoints,
  outcomeSubscriber,
  type QueryEvent,
  subscribe,
} from './typeorm-outcome.js';

const HOOKS = '@transactional/hook';
const MANAGER = '@transactional/data-source/';

type Layer = Map<string, unknown>;

/** Under AsyncLocalStorage the store lists its layers. Under cls-hooked each layer is the prototype of the next. */
interface Store {
  readonly layers?: (Layer | undefined)[];
  readonly storage?: Layer;
}

interface Storage {
  readonly driver?: { readonly store?: Store | null; get(key: string): unknown };
}

/** Set if the package is installed. */
let storage: Storage | undefined;
const transactions = new WeakMap<EntityManager, Transaction>();
/** By its hooks, the entity manager of a transaction that has begun. */
const begun = new WeakMap<EventEmitter, EntityManager>();
const closings = new WeakMap<Transaction, Transaction>();
const commitSent = new WeakSet<EntityManager>();

/**
 * The package takes the entity manager out of the context before TypeORM calls `beforeTransactionCommit`. A lock that
 * a subscriber takes there would be released before the commit, so until then the hooks lead to the entity manager.
 */
const startSubscriber = {
  afterTransactionStart({ manager }: Pick<QueryEvent, 'manager'>): void {
    const hooks = storage?.driver?.get(HOOKS) as EventEmitter | undefined;
    if (hooks && !begun.has(hooks)) begun.set(hooks, manager);
  },
  beforeQuery({ query, manager }: QueryEvent): void {
    if (query === 'COMMIT') commitSent.add(manager);
  },
  /** The rollback hook also fires when a subscriber throws after the commit. */
  afterQuery(event: QueryEvent): void {
    const store = hasCommitted(event) && storage?.driver?.store;
    const layer = store ? layersOf(store).findLast((each) => each.has(HOOKS)) : undefined;
    const hooks = layer?.get(HOOKS) as EventEmitter;
    // Under SUPPORTS there are hooks with no transaction, and this commit may be that of a plain `save`.
    if (begun.get(hooks) !== event.manager || ![...layer!.values()].includes(null)) return;
    reportCommit('unknown');
    hooks.prependOnceListener('rollback', () => reportCommit('failed'));
  },
};

/** Call it at start-up if possible, since a transaction's savepoints may begin before its first lock is taken. */
export function watchDataSource(dataSource: DataSource): void {
  if (!storage) return;
  for (const subscriber of [startSubscriber, outcomeSubscriber]) subscribe(dataSource, subscriber);
}

export function watchTypeorm(manager: LockManager): void {
  storage = typeormTransactionalStorage();
  if (!storage) return;
  const subscriber = commitGuard(manager);
  manager.transactions.addSource(() => {
    const store = storage?.driver?.store;
    return store ? openTransactions(layersOf(store), subscriber) : [];
  });
}

/**
 * The package takes a transaction out of the context before it commits. Locked work that it has not awaited would then
 * read the old rows through another connection. This TypeORM subscriber holds such queries back until the commit.
 */
function commitGuard(manager: LockManager): object {
  const committing = new WeakSet<Transaction>();
  return {
    beforeQuery(event: QueryEvent): unknown {
      const own = transactions.get(event.manager);
      if (own && event.query === 'COMMIT') committing.add(own);
      const around = manager.heldLocks().flatMap(({ keptBy }) => keptBy);
      return around.find((each) => each !== own && committing.has(each))?.ended;
    },
  };
}

/** Outermost first. */
function layersOf(store: Store): Layer[] {
  if (store.layers) return [...store.layers, store.storage].filter((layer) => layer !== undefined);
  const layers: Layer[] = [];
  for (let layer: Store | null = store; layer; layer = Object.getPrototypeOf(layer) as Store | null)
    layers.unshift(new Map(Object.entries(layer)));
  return layers;
}

function openTransactions(layers: Layer[], subscriber: object): Transaction[] {
  const open = new Set<Transaction>();
  const sources = new Set<string>();
  for (const layer of layers) {
    const hooks = layer.get(HOOKS) as EventEmitter;
    for (const [name, value] of layer) {
      if (!name.startsWith(MANAGER)) continue;
      const entityManager = (value as EntityManager | null) ?? beforeCommit(hooks);
      if (!entityManager || !isOpen(entityManager)) continue;
      const whole = transactionOf(entityManager, hooks);
      const transaction = value ? whole : closingOf(whole);
      // The package makes no savepoints, so a second transaction on one data source has its own connection.
      if (!open.has(transaction)) transaction.separate = sources.has(name);
      for (const each of [transaction, ...openSavepoints(entityManager)]) open.add(each);
      sources.add(name);
      watchDataSource(entityManager.connection);
      subscribe(entityManager.connection, subscriber);
    }
  }
  return [...open];
}

function beforeCommit(hooks: EventEmitter): EntityManager | undefined {
  const entityManager = begun.get(hooks);
  return entityManager && !commitSent.has(entityManager) ? entityManager : undefined;
}

/** It keeps a call's locks. But the call cannot join the transaction's own, since it may be on another connection. */
function closingOf(transaction: Transaction): Transaction {
  if (!closings.has(transaction)) closings.set(transaction, transaction.part('closing'));
  return closings.get(transaction)!;
}

/** The hooks of a transaction that has ended stay in the context, and never fire again. */
function isOpen({ queryRunner: runner }: EntityManager): boolean {
  // After a failed ROLLBACK, the runner is released but still says that its transaction is active.
  return runner !== undefined && runner.isTransactionActive && !runner.isReleased;
}

function transactionOf(entityManager: EntityManager, hooks: EventEmitter): Transaction {
  const known = transactions.get(entityManager);
  if (known) return known;
  const transaction = new Transaction();
  follow(entityManager, transaction, (outcome) => transaction.end(outcome));
  // The hooks also fire where no statement tells. Ours go first, since one that throws stops those behind it.
  hooks.prependOnceListener('commit', () => void transaction.end('committed'));
  hooks.prependOnceListener('rollback', () => void transaction.end('failed'));
  transactions.set(entityManager, transaction);
  return transaction;
}

// typeorm-transactional's public hooks reach only the innermost transaction, and do not say whether it is still open.
// So its context is read here, as version 0.5 keeps it: in layers, each with an entity manager and the hooks for that.
import type { EventEmitter } from 'node:events';
import { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { expectLateReport, reportFailedCall } from '../../core/transactions/inner-commits.js';
import { Transaction } from '../../core/transactions/transaction.js';
import { typeormTransactionalStorage } from '../optional.cjs';
import {
  type DataSource,
  type EntityManager,
  follow,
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
const committing = new WeakSet<Transaction>();

/** The package takes the entity manager out of the context before TypeORM begins to commit. */
const subscriber = {
  /**
   * A lock that is taken in `beforeTransactionCommit` would be released before the commit, so until then the hooks lead
   * to the entity manager.
   */
  afterTransactionStart({ manager }: { manager: EntityManager }): void {
    const hooks = storage?.driver?.get(HOOKS) as EventEmitter | undefined;
    if (hooks && !begun.has(hooks)) begun.set(hooks, manager);
  },
  /**
   * Locked work that the transaction has not awaited would read the old rows through another connection, so its queries
   * are held back until the commit.
   */
  beforeQuery({ query, manager }: QueryEvent): unknown {
    if (!manager) return undefined;
    const locks = HeldLock.chain().filter(({ released }) => !released);
    // A transaction that takes no lock is still followed inside idempotent work, which must hear of its commit.
    if (locks.length > 0 && !transactions.has(manager) && isInContext(manager)) openTransactions();
    const own = transactions.get(manager);
    if (query === 'COMMIT') commitSent.add(manager);
    if (query === 'COMMIT' && own) committing.add(own);
    return locks.flatMap(({ keptBy }) => keptBy).find((each) => each !== own && committing.has(each))?.ended;
  },
};

export function watchDataSource(manager: LockManager, dataSource: DataSource): void {
  // Now, since a transaction's savepoints may begin before its first lock is taken.
  addSubscribers(dataSource);
  // And before each call, since `initialize()` drops the subscribers, and may come late or again.
  manager.transactions.addSource(() => {
    addSubscribers(dataSource);
    return [];
  });
}

function addSubscribers(dataSource: DataSource): void {
  if (storage) subscribe(dataSource, subscriber);
  subscribe(dataSource, outcomeSubscriber);
}

export function watchTypeorm(manager: LockManager): void {
  storage = typeormTransactionalStorage();
  if (storage) manager.transactions.addSource(openTransactions);
}

function isInContext(entityManager: EntityManager): boolean {
  return currentLayers().some((layer) => [...layer.values()].includes(entityManager));
}

/** Outermost first. */
function currentLayers(): Layer[] {
  const store = storage?.driver?.store;
  if (!store) return [];
  if (store.layers) return [...store.layers, store.storage].filter((layer) => layer !== undefined);
  const layers: Layer[] = [];
  for (let layer: Store | null = store; layer; layer = Object.getPrototypeOf(layer) as Store | null)
    layers.unshift(new Map(Object.entries(layer)));
  return layers;
}

function openTransactions(): Transaction[] {
  const layers = currentLayers();
  if (layers.length === 0) return [];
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
      addSubscribers(entityManager.connection);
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
  follow(entityManager, transaction, (outcome) => {
    expectLateReport();
    return transaction.end(outcome);
  });
  // The hooks also fire where no statement tells. Ours go first, since one that throws stops those behind it.
  hooks.prependOnceListener('commit', () => void transaction.end('committed'));
  hooks.prependOnceListener('rollback', () => {
    void transaction.end('failed');
    reportFailedCall(transaction);
  });
  transactions.set(entityManager, transaction);
  return transaction;
}

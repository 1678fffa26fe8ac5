// typeorm-transactional's public hooks reach only the innermost transaction, and do not say whether it is still open.
// So its context is read here, as version 0.5 keeps it: in layers, each with an entity manager and the hooks for that.
import type { EventEmitter } from 'node:events';
import type { LockManager } from '../../core/lock-manager.js';
import { Transaction } from '../../core/transaction.js';
import { typeormTransactionalStorage } from '../optional.cjs';

const HOOKS = '@transactional/hook';
const MANAGER = '@transactional/data-source/';

type Layer = Map<string, unknown>;

/** Under AsyncLocalStorage the store lists its layers. Under cls-hooked each layer is the prototype of the next. */
interface Storage {
  readonly driver?: {
    readonly store?: { readonly layers?: (Layer | undefined)[]; readonly storage?: Layer } | null;
  };
}

interface EntityManager {
  readonly queryRunner?: { readonly isTransactionActive: boolean };
}

const transactions = new WeakMap<EntityManager, Transaction>();

export function watchTypeorm(manager: LockManager): void {
  const storage: Storage | undefined = typeormTransactionalStorage();
  if (storage) manager.transactions.addSource(() => openTransactions(layersOf(storage)));
}

/** Outermost first. */
function layersOf({ driver }: Storage): Layer[] {
  const store = driver?.store;
  if (store?.layers) return [...store.layers, store.storage].filter((layer) => layer !== undefined);
  const layers: Layer[] = [];
  for (let layer = store; layer; layer = Object.getPrototypeOf(layer) as typeof store)
    layers.unshift(new Map(Object.entries(layer)));
  return layers;
}

function openTransactions(layers: Layer[]): Transaction[] {
  const open = new Set<Transaction>();
  for (const layer of layers) {
    for (const [name, value] of layer) {
      const entityManager = value as EntityManager | null;
      // The hooks of a transaction that has ended stay in the context, and never fire again.
      if (name.startsWith(MANAGER) && entityManager?.queryRunner?.isTransactionActive)
        open.add(transactionOf(entityManager, layer.get(HOOKS) as EventEmitter));
    }
  }
  return [...open];
}

function transactionOf(entityManager: EntityManager, hooks: EventEmitter): Transaction {
  const known = transactions.get(entityManager);
  if (known) return known;
  const transaction = new Transaction();
  hooks.once('commit', () => void transaction.end('committed'));
  hooks.once('rollback', () => void transaction.end('failed'));
  transactions.set(entityManager, transaction);
  return transaction;
}

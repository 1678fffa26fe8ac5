// Finds @nestjs-cls/transactional, TypeORM, MikroORM and @nestjs/cqrs among the application's providers. They are known
// by their shape, so they need not be installed, and it does not matter how they were loaded.
import type { LockManager } from '../../core/lock-manager.js';
import { type TransactionHost, watchTransactionHost } from './cls.js';
import { type EventBus, watchEventBus } from './listeners.js';
import { type EntityManager, watchMikroOrm } from './mikro-orm.js';
import { watchDataSource } from './typeorm.js';
import type { DataSource } from './typeorm-outcome.js';

/** Hosts, data sources, ORMs and buses. The providers can be looked through more than once. */
const watched = new WeakMap<object, LockManager>();

export function watchTransactions(manager: LockManager, instances: object[]): void {
  const isNew = (found: object): boolean =>
    watched.get(found) !== manager && Boolean(watched.set(found, manager));
  for (const instance of instances) {
    if (has<TransactionHost>(instance, 'withTransaction', 'isTransactionActive') && isNew(instance))
      watchTransactionHost(manager, instance);
    if (
      has<DataSource>(instance, 'createQueryRunner', 'createEntityManager') &&
      instance.subscribers &&
      isNew(instance)
    )
      watchDataSource(manager, instance);
    if (has<EventBus>(instance, 'publisher', 'registerSagas') && isNew(instance))
      watchEventBus(manager, instance);
    const em: unknown = Object.getOwnPropertyDescriptor(instance, 'em')?.value ?? instance;
    if (has<EntityManager>(em, 'getEventManager', 'getTransactionContext') && isNew(em.getEventManager()))
      watchMikroOrm(manager, em);
  }
}

/** Asks the prototype, since a provider may be a proxy that has every property. */
function has<T>(instance: unknown, ...methods: (keyof T)[]): instance is T {
  const prototype = (Object.getPrototypeOf(instance) ?? {}) as object;
  return methods.every((name) => name in prototype);
}

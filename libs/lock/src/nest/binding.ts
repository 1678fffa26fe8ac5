// How a decorated method finds the manager of its application.
import type { LockManager } from '../core/lock-manager.js';
import { classPolicies } from './decorators/policy.js';

/** The injection token, and the property under which an instance keeps what it was given. */
export const LOCK_MANAGER = Symbol.for('nestjs-locked (is LockModule.forRoot() imported?)');

const BOUND_REQUEST = Symbol.for('nestjs-locked.request');

/** What is injected where a test has replaced `LockService` with a mock. */
export const MOCKED = 'mocked';

export type Injected = LockManager | typeof MOCKED;

interface Binder {
  bindProviders(): void;
}

/** Applications that have not bound their providers yet. Another module's `onModuleInit` may call one before then. */
const starting = new Set<WeakRef<Binder>>();

/** Gives the function to call once the application has bound its providers by itself. */
export function bindOnDemand(binder: Binder): () => void {
  const reference = new WeakRef(binder);
  for (const other of starting) if (!other.deref()) starting.delete(other);
  starting.add(reference);
  return () => starting.delete(reference);
}

/** Also checks the instance's decorators, and throws what is wrong with them. */
export function bind<T extends object>(instance: T, manager: Injected): T {
  if (manager !== MOCKED) {
    const policies = classPolicies(Object.getPrototypeOf(instance) as object | null);
    for (const policy of policies) policy.stepFor(manager, instance.constructor);
  }
  return Object.defineProperty(instance, LOCK_MANAGER, {
    value: manager,
    configurable: true,
    writable: true,
  });
}

/** Has every call of the instance's routes come with `request`, for a unit test. */
export function bindRequest(instance: object, request: { headers?: object }): void {
  const headers = Object.entries(request.headers ?? {}).map(([name, value]) => [name.toLowerCase(), value]);
  const value: unknown = Object.create(request, { headers: { value: Object.fromEntries(headers) } });
  Object.defineProperty(instance, BOUND_REQUEST, { value, configurable: true });
}

export function boundRequest(instance: object | undefined): object | undefined {
  return (instance as { [BOUND_REQUEST]?: object } | undefined)?.[BOUND_REQUEST];
}

/** Gives nothing if the instance is not bound, or is bound to a mock. `noManager` then says why. */
export function findManager(instance: object | undefined): LockManager | undefined {
  if (instance && !injected(instance)) for (const binder of starting) binder.deref()?.bindProviders();
  const manager = injected(instance);
  return manager === MOCKED ? undefined : manager;
}

export function noManager(instance: object | undefined, label: string): Error {
  if (injected(instance) === MOCKED) return needsRealService(label);
  return new Error(
    `nestjs-locked: ${label} was called on an object that Nest has not finished creating or did not create. ` +
      'Call it from onModuleInit or later, or pass the instance to LockService.bind()',
  );
}

export function needsRealService(user: string): Error {
  return new Error(
    `nestjs-locked: ${user} needs a real LockService, and this one is a mock. ` +
      'Use `new LockService({ store: new MemoryLockStore() })`',
  );
}

function injected(instance: object | undefined): Injected | undefined {
  return (instance as { [LOCK_MANAGER]?: Injected } | undefined)?.[LOCK_MANAGER];
}

// Makes sure that a wrapper of ours is outermost on each decorated method, above other people's decorators.
// Only there is it certain which request a call belongs to, and only from there can their commit be seen.
import { MetadataScanner } from '@nestjs/core';
import type { LockManager } from '../../core/lock-manager.js';
import {
  hasOnEvent,
  isEventStream,
  isOnlyHttpRoute,
  keepOwnArguments,
  transportOf,
} from '../nest-metadata.js';
import { interceptorEntry } from '../request/lock.interceptor.js';
import { routeEntry } from '../request/route-entry.js';
import { runListener } from '../transactions/listeners.js';
import {
  classPolicies,
  declarer,
  type DecoratedMethod,
  type Method,
  methodOf,
  policiesBelow,
} from './policy.js';
import { defineMethod, standIn, wrap, wrapperOf } from './wrapper.js';

/** For a class and those that it extends. Call it when every decorator has been applied, before Nest reads its routes. */
export function addEntries(prototype: object | null | undefined): void {
  if (!prototype || classPolicies(prototype).length === 0) return;
  // An inherited route stays where it is. As a method of the subclass, Nest would match it before the others.
  for (const name of new MetadataScanner().getAllMethodNames(prototype)) {
    if (!Object.hasOwn(prototype, name)) continue;
    keepOwnArguments(prototype, name);
    addEntry(prototype, name);
  }
  addEntries(Object.getPrototypeOf(prototype) as object | null);
}

/** Start-up sees every controller, but not a provider that is loaded later or that a factory makes. */
export function addEntrySoon(method: DecoratedMethod): void {
  void Promise.resolve().then(() => {
    if (!isOnlyHttpRoute(method.handler)) addEntry(method.prototype, method.name);
  });
}

/** The application of the listeners that have no decorator of ours, and so are given none. */
const listenerManagers = new WeakMap<Method, LockManager>();

/** Such a listener may still call a locked method. Its class gets the entry, since it may be request-scoped. */
export function addListenerEntries(manager: LockManager, prototype: object | null): void {
  for (const name of new MetadataScanner().getAllMethodNames(prototype)) {
    const handler = methodOf(prototype!, name);
    if (!handler || !hasOnEvent(handler) || policiesBelow(handler, prototype!, name).length > 0) continue;
    const entry: Method = listenerManagers.has(handler)
      ? handler
      : standIn(handler, function (...args) {
          return runListener(listenerManagers.get(entry), () => handler.apply(this, args));
        });
    listenerManagers.set(entry, manager);
    defineMethod(declarer(prototype!, name), name, entry);
  }
}

function addEntry(prototype: object, name: string | symbol): void {
  const handler = methodOf(prototype, name);
  const policies = handler ? policiesBelow(handler, prototype, name) : [];
  if (!handler || policies.length === 0) return;
  const wrapper = wrapperOf(handler) ?? wrapperOf(wrap(handler, policies, []))!;
  if (wrapper.entry) return;
  if (wrapper.self !== handler && !defineMethod(prototype, name, wrapper.self)) return;
  wrapper.streamsEvents = isEventStream(handler);
  wrapper.listens = !transportOf(handler) && hasOnEvent(handler);
  wrapper.entry = isOnlyHttpRoute(handler)
    ? routeEntry(prototype, name, policies[0])
    : interceptorEntry(wrapper.self);
}

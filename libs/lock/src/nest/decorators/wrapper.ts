// The function that takes a decorated method's place. Adjacent decorators of ours share one.
import { boundRequest, findManager } from '../binding.js';
import { type FindRequest, takeTicket } from '../request/ticket.js';
import { runListener } from '../transactions/listeners.js';
import { callMethod, type Layer } from './method-call.js';
import { type Method, type Policy, setPolicies } from './policy.js';

export interface Wrapper extends Layer {
  readonly self: Method;
  /** Set on the outermost wrapper, once every decorator has been applied. */
  entry?: FindRequest;
  /** It is the entry of an event's listener. */
  listens?: boolean;
}

/** The wrappers of one method may come from different builds of this package. */
const WRAPPER = Symbol.for('nestjs-locked.wrapper');

/** Gives nothing for someone else's function, even a proxy of our wrapper or one that has copied its properties. */
export function wrapperOf(method: Method): Wrapper | undefined {
  const wrapper = Reflect.get(method, WRAPPER) as Wrapper | undefined;
  return wrapper?.self === method ? wrapper : undefined;
}

/** Gives a wrapper that runs the `added` policies and then does what `method` does. `all` are the method's policies. */
export function wrap(method: Method, all: readonly Policy[], added: readonly Policy[]): Method {
  const adjacent = wrapperOf(method);
  const policies = [...added, ...(adjacent?.policies ?? [])];
  const self: Method = function (...args) {
    const ticket = takeTicket(args);
    if (ticket || !wrapper.entry) return callMethod(wrapper, this, ticket ?? { args });
    if (wrapper.listens) return runListener(findManager(this), () => callMethod(wrapper, this, { args }));
    return wrapper.entry(args, (arrival) => {
      const request = arrival.incoming && boundRequest(this);
      return callMethod(wrapper, this, request ? { args, incoming: { request } } : arrival);
    });
  };
  const wrapper: Wrapper = {
    self,
    method: all[0].method,
    policies,
    inner: adjacent?.inner ?? method,
    innerPolicies: all.slice(policies.length),
  };
  standIn(method, Object.defineProperty(self, WRAPPER, { value: wrapper }));
  setPolicies(self, all);
  return self;
}

/** Gives `replacement` the name, length, properties and metadata of `original`. */
export function standIn(original: Method, replacement: Method): Method {
  // Tracing and transaction decorators ask whether a method is an `AsyncFunction`.
  Object.setPrototypeOf(replacement, Object.getPrototypeOf(original) as object);
  for (const key of Reflect.getMetadataKeys(original)) {
    Reflect.defineMetadata(key, Reflect.getMetadata(key, original), replacement);
  }
  // A decorator may offer something on its function, such as a way to clear a cache.
  return Object.defineProperties(replacement, {
    ...Object.getOwnPropertyDescriptors({ ...original }),
    name: { value: original.name },
    length: { value: original.length },
  });
}

/** Gives `false` where someone else's wrapper has been put there for good. */
export function defineMethod(prototype: object, name: string | symbol, value: Method): boolean {
  return Reflect.defineProperty(prototype, name, { value, writable: true, configurable: true });
}

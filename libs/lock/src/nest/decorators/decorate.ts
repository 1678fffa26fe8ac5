import { Inject } from '@nestjs/common';
import type { LockManager } from '../../core/lock-manager.js';
import { LOCK_MANAGER } from '../binding.js';
import { addEntrySoon } from './entry.js';
import {
  classPolicies,
  declarePolicy,
  type DecoratedMethod,
  type Method,
  methodOf,
  policiesBelow,
  type Policy,
  type PolicySpec,
  type Step,
} from './policy.js';
import { wrap } from './wrapper.js';

export type Decorator = (prototype: object, name: string | symbol, descriptor?: PropertyDescriptor) => void;

/** Makes a decorator that adds a policy to its method, on whichever side other people's decorators are. */
export function decorate(spec: PolicySpec): Decorator {
  return (prototype, name, descriptor) => {
    if (typeof prototype === 'function' || typeof descriptor?.value !== 'function') {
      throw new TypeError(
        `nestjs-locked: @${spec.name} goes on an instance method, which ${String(name)} is not`,
      );
    }
    const method: DecoratedMethod = {
      prototype,
      name,
      label: `${prototype.constructor.name}.${String(name)}`,
      get handler() {
        return methodOf(prototype, name) ?? (descriptor.value as Method);
      },
    };
    const below = descriptor.value as Method;
    const policy: Policy = { ...spec, method, stepFor: preparedOnce(spec, method) };
    const policies = [policy, ...policiesBelow(below, prototype, name)];
    descriptor.value = wrap(below, policies, [policy]);
    if (classPolicies(prototype).length === 0) Inject(LOCK_MANAGER)(prototype, LOCK_MANAGER);
    declarePolicy(policies);
    addEntrySoon(method);
  };
}

function preparedOnce(spec: PolicySpec, method: DecoratedMethod): Policy['stepFor'] {
  const byManager = new WeakMap<LockManager, WeakMap<object, Step>>();
  return (manager, host) => {
    let steps = byManager.get(manager);
    if (!steps) byManager.set(manager, (steps = new WeakMap()));
    let step = steps.get(host);
    try {
      if (!step) steps.set(host, (step = spec.prepare(manager, { ...method, host })));
    } catch (error) {
      throw new TypeError(`${(error as Error).message} (on ${method.label})`, { cause: error });
    }
    return step;
  };
}

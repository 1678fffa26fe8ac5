import { Inject, UseInterceptors } from '@nestjs/common';
import type { Cancellation } from '../core/cancellation.js';
import type { Locker } from '../core/locker.js';
import { HttpCall } from './http-call.js';
import { LockInterceptor } from './lock.interceptor.js';
import { addRule, type Method, type Rule, rulesOf, type Site } from './metadata.js';
import { deliver, returnsOf, type Returns } from './streams.js';

/** The injection token, and the property under which an instance keeps what it was given. */
export const LOCKER = Symbol.for('nestjs-locked (is LockModule.forRoot() imported?)');

const CLASS_RULES = 'nestjs-locked:class-rules';

type Decorator = (prototype: object, name: string | symbol, descriptor?: PropertyDescriptor) => void;

export interface Wrapping extends Rule {
  /** Runs in place of the method. An `HttpCall` as `caller` marks the call that a route received. */
  call(instance: object, args: unknown[], caller: Cancellation | undefined): Promise<unknown>;
}

/** Replaces a method with a wrapper that keeps its name and metadata, whichever side other decorators are on. */
export function decorate(decorator: string, wrap: (site: Site) => Wrapping): Decorator {
  return (prototype, name, descriptor) => {
    if (typeof prototype === 'function' || typeof descriptor?.value !== 'function') {
      throw new TypeError(
        `nestjs-locked: @${decorator} goes on an instance method, which ${String(name)} is not`,
      );
    }
    const original = descriptor.value as Method;
    const site = { prototype, name, original, label: `${prototype.constructor.name}.${String(name)}` };
    const rule = wrap(site);
    const wrapper = wrapperOf(site, rule);
    Object.defineProperties(wrapper, { name: { value: original.name }, length: { value: original.length } });
    for (const key of Reflect.getMetadataKeys(original)) {
      Reflect.defineMetadata(key, Reflect.getMetadata(key, original), wrapper);
    }
    descriptor.value = wrapper;
    if (rulesOf(original).length === 0) UseInterceptors(LockInterceptor)(prototype, name, descriptor);
    addRule(wrapper, rule);

    const known = classRules(prototype);
    if (known.length === 0) Inject(LOCKER)(prototype, LOCKER);
    Reflect.defineMetadata(CLASS_RULES, [...known, rule], prototype);
  };
}

function wrapperOf(site: Site, rule: Wrapping): Method {
  let returns: Returns | undefined;
  return function (...args) {
    const http = HttpCall.claim(rule);
    return deliver((returns ??= returnsOf(site)), (subscription) =>
      http ? rule.call(this, args, http).catch(http.rethrow) : rule.call(this, args, subscription),
    );
  };
}

/** The rules of a class's methods, inherited ones included. */
export function classRules(prototype: object | null | undefined): readonly Rule[] {
  return (prototype && (Reflect.getMetadata(CLASS_RULES, prototype) as Rule[] | undefined)) || [];
}

export function prepareClass(prototype: object | null | undefined, locker: Locker): void {
  for (const rule of classRules(prototype)) rule.prepare(locker);
}

/** Works out a decorator's plan once for each application, and says where any fault in it is. */
export function planner<Plan>(site: Site, make: (locker: Locker) => Plan): (locker: Locker) => Plan {
  const plans = new WeakMap<Locker, Plan>();
  return (locker) => {
    let plan = plans.get(locker);
    try {
      if (!plan) plans.set(locker, (plan = make(locker)));
    } catch (error) {
      throw new TypeError(`${(error as Error).message} (on ${site.label})`, { cause: error });
    }
    return plan;
  };
}

export function lockerOf(instance: object | undefined, site: Site): Locker {
  const locker = (instance as { [LOCKER]?: Locker } | undefined)?.[LOCKER];
  if (locker) return locker;
  throw new Error(
    `nestjs-locked: ${site.label} was called on an object that Nest has not finished creating or did not create. ` +
      'Call it from onModuleInit or later, or pass the instance to LockService.bind()',
  );
}

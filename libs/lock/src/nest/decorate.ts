import { Inject, UseInterceptors } from '@nestjs/common';
import type { Locker } from '../core/locker.js';
import { LockInterceptor } from './lock.interceptor.js';
import { addRule, type Rule, rulesOf } from './metadata.js';

/** The injection token, and the property under which an instance keeps what it was given. */
export const LOCKER = Symbol.for('nestjs-locked (is LockModule.forRoot() imported?)');

const CLASS_RULES = 'nestjs-locked:class-rules';

export type Method = (this: object, ...args: unknown[]) => unknown;

/** A decorated method. Read its metadata late: decorators above ours have not run yet. */
export interface Site {
  readonly prototype: object;
  readonly name: string | symbol;
  /** `Class.method` */
  readonly label: string;
  readonly original: Method;
}

export interface Wrapping {
  readonly responses: Rule['responses'];
  readonly wrapper: Method;
  prepare(locker: Locker): unknown;
}

/** Replaces a method with a wrapper that keeps its name and metadata, whichever side other decorators are on. */
export function decorate(decorator: string, wrap: (site: Site) => Wrapping): MethodDecorator {
  return (prototype, name, descriptor: PropertyDescriptor) => {
    if (typeof prototype === 'function' || typeof descriptor?.value !== 'function') {
      throw new TypeError(
        `nestjs-locked: @${decorator} goes on an instance method, which ${String(name)} is not`,
      );
    }
    const original = descriptor.value as Method;
    const rule = wrap({ prototype, name, original, label: `${prototype.constructor.name}.${String(name)}` });
    const { wrapper } = rule;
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

/** Reads metadata from the method as it ended up, with every decorator applied. */
export function metadataOf(site: Site, key: string): unknown {
  return Reflect.getMetadata(key, (site.prototype as Record<string | symbol, object>)[site.name]);
}

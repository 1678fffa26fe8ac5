import type { IncomingMessage } from 'node:http';
import type { ExecutionContext } from '@nestjs/common';
import type { LockManager } from '../../core/lock-manager.js';

export type Method = (this: object, ...args: unknown[]) => unknown;

/** A method that has one of our decorators. */
export interface DecoratedMethod {
  readonly prototype: object;
  readonly name: string | symbol;
  /** `Class.method` */
  readonly label: string;
  readonly original: Method;
}

/** The same method, as one class has it. */
export interface HostedMethod extends DecoratedMethod {
  /** The class of the instance. It may be a subclass, with decorators of its own. */
  readonly host: object;
}

/** Counts a request before any guard has seen it, and throws to refuse it. Gives what takes the count back. */
export type RequestCounter = (context: ExecutionContext) => Promise<() => void>;

/** What one of our decorators says of a method. */
export interface Rule {
  /** The HTTP statuses that it can answer with, and what each means. */
  readonly responses: Readonly<Record<number, string>>;
  /** The request headers that it needs. */
  readonly headers?: readonly string[];
  /** It must know exactly which request a call belongs to. */
  readonly needsRequest?: boolean;
  /** Sees a route's request before any interceptor has read its body. */
  readonly watchRequest?: (request: IncomingMessage) => void;
  /** A call from the application's own code goes straight to the method. */
  readonly onlyRequests?: boolean;
  /** Runs other people's code that is around the method, for a rule that must know how it ends. */
  readonly enclose?: (outerCode: () => unknown, args?: unknown[]) => unknown;
  /** Has `enclose` run the decorators above this rule. Call it once all have been applied. */
  encloseDecorators(): void;
  /** See stand-in.ts. The module calls it here, since it may come from another build of this package than the rule. */
  meetInterceptor(prototype: object, name: string): void;
  /** Checks it against the method, the instance's class and the store. Throws what is wrong. */
  prepare(manager: LockManager, host: object): { readonly countRequest?: RequestCounter };
}

const METHOD_RULES = 'nestjs-locked:rules';
const CLASS_RULES = 'nestjs-locked:class-rules';

/** The method as it ended up, with every decorator applied. Ask late: those above ours run after it. */
export function handlerOf({ prototype, name }: DecoratedMethod): object {
  return Reflect.get(prototype, name) as object;
}

export function methodRules(method: unknown): readonly Rule[] {
  return (
    (typeof method === 'function' && (Reflect.getMetadata(METHOD_RULES, method) as Rule[] | undefined)) || []
  );
}

export function needsRequest(method: unknown): boolean {
  return methodRules(method).some((rule) => rule.needsRequest);
}

/** The rules of a class's methods, inherited ones included. */
export function classRules(prototype: object | null | undefined): readonly Rule[] {
  return (prototype && (Reflect.getMetadata(CLASS_RULES, prototype) as Rule[] | undefined)) || [];
}

export function addRule(prototype: object, name: string | symbol, method: object, rule: Rule): void {
  const rules = [rule, ...methodRules(method)];
  Reflect.defineMetadata(METHOD_RULES, rules, method);
  Reflect.defineMetadata(METHOD_RULES, rules, prototype, name);
  Reflect.defineMetadata(CLASS_RULES, [...classRules(prototype), rule], prototype);
}

/** For someone else's wrapper that has kept none of the method's metadata. Gives whether it had lost any rules. */
export function restoreRules(prototype: object, name: string | symbol, wrapper: object): boolean {
  const rules: unknown = Reflect.getOwnMetadata(METHOD_RULES, declarer(prototype, name), name);
  if (!rules || methodRules(wrapper).length > 0) return false;
  Reflect.defineMetadata(METHOD_RULES, rules, wrapper);
  return true;
}

/** The nearest prototype that has the method as its own. */
export function declarer(prototype: object, name: string | symbol): object {
  return Object.hasOwn(prototype, name)
    ? prototype
    : declarer(Object.getPrototypeOf(prototype) as object, name);
}

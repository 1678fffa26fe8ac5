import type { Locker } from '../core/locker.js';

/** What one of our decorators says of a method. */
export interface Rule {
  /** The HTTP statuses that it can answer with, and what each means. */
  readonly responses: Readonly<Record<number, string>>;
  /** Checks it against the method and the store. Throws what is wrong. */
  prepare(locker: Locker): void;
}

const RULES = 'nestjs-locked:rules';

export function rulesOf(method: unknown): readonly Rule[] {
  return (typeof method === 'function' && (Reflect.getMetadata(RULES, method) as Rule[] | undefined)) || [];
}

export function addRule(method: object, rule: Rule): void {
  Reflect.defineMetadata(RULES, [rule, ...rulesOf(method)], method);
}

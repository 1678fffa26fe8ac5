import type { Locker } from '../core/locker.js';

export type Method = (this: object, ...args: unknown[]) => unknown;

/** A decorated method. Read its metadata late: decorators above ours have not run yet. */
export interface Site {
  readonly prototype: object;
  readonly name: string | symbol;
  /** `Class.method` */
  readonly label: string;
  readonly original: Method;
}

/** What one of our decorators says of a method. */
export interface Rule {
  /** The HTTP statuses that it can answer with, and what each means. */
  readonly responses: Readonly<Record<number, string>>;
  /** Checks it against the method and the store. Throws what is wrong. */
  prepare(locker: Locker): void;
}

const RULES = 'nestjs-locked:rules';

/** Reads metadata from the method as it ended up, with every decorator applied. */
export function metadataOf(site: Site, key: string): unknown {
  return Reflect.getMetadata(key, (site.prototype as Record<string | symbol, object>)[site.name]);
}

export function rulesOf(method: unknown): readonly Rule[] {
  return (typeof method === 'function' && (Reflect.getMetadata(RULES, method) as Rule[] | undefined)) || [];
}

export function addRule(method: object, rule: Rule): void {
  Reflect.defineMetadata(RULES, [rule, ...rulesOf(method)], method);
}

// The classes whose instances come back as instances.
import { refuse } from '../../../core/values.js';
import { nameOf } from './shapes.js';

export type Class<T = unknown> = abstract new (...args: never[]) => T;

/** A class, alone or with a pair of functions that turn an instance into plain data and back. */
export type ResultType =
  Class | { type: Class; store(instance: never): unknown; restore(stored: never): unknown };

export interface TypeEntry {
  readonly type: Class;
  store?(instance: unknown): unknown;
  restore?(stored: unknown): unknown;
}

/** The classes that need no entry: GraphQL's types, and the errors of Node and Nest. */
export interface BuiltIns {
  has(type: Class): boolean;
  named(name: string): Class | undefined;
}

/** A stored instance names its class. */
export interface Classes {
  readonly listed: ReadonlyMap<string, TypeEntry>;
  readonly builtIns: BuiltIns;
}

export function withTypes<T extends Classes>(base: T, types: unknown): T {
  if (types == null) return base;
  if (!Array.isArray(types)) refuse('types', types, 'an array of classes');
  const listed = new Map(base.listed);
  for (const given of types as (Partial<TypeEntry> | undefined)[]) {
    const entry = typeof given === 'function' ? { type: given as Class } : given;
    const paired = typeof entry?.store === typeof entry?.restore;
    if (typeof entry?.type !== 'function' || !entry.type.name || !paired)
      refuse('types', given, 'a list of named classes, or of { type, store, restore }');
    const name = nameOf(entry.type);
    if ((listed.get(name)?.type ?? entry.type) !== entry.type)
      throw new TypeError(
        `nestjs-locked: \`types\` has two classes named ${name}, and a result keeps only the name`,
      );
    listed.set(name, entry as TypeEntry);
  }
  return { ...base, listed };
}

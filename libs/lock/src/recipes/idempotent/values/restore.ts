// Makes a result's instances again, from a copy (see copy.ts) that has just been read and belongs to nobody else.
import { types } from 'node:util';
import { standInPrototype } from './class-transformer.cjs';
import type { Classes, TypeEntry } from './classes.js';
import type { Copy } from './copy.js';
import type { Making } from './remaking.js';
import { isAtom, isObject, setField, Uncopyable } from './shapes.js';

export function restore({ value, instances = [], flattened = [] }: Copy, classes: Classes): unknown {
  const makings = new Map(instances.map(([standIn, name, making]) => [standIn, { name, making }]));
  const flat = new Map(flattened.map(([standIn, exposure, getters]) => [standIn, { exposure, getters }]));
  const done = new Map<object, unknown>();

  function revive(part: unknown): unknown {
    // Under Jest, V8 gives dates and plain objects of another realm, which GraphQL and class-transformer take for instances.
    if (types.isDate(part)) return new Date(part.getTime());
    if (!isObject(part) || isAtom(part)) return part;
    if (types.isMap(part)) return new Map([...part].map(([name, each]) => [revive(name), revive(each)]));
    if (types.isSet(part)) return new Set([...part].map(revive));
    if (done.has(part)) return done.get(part);
    done.set(part, part);
    const { exposure, getters = {} } = flat.get(part) ?? {};
    if (!Array.isArray(part))
      Object.setPrototypeOf(part, exposure ? standInPrototype(exposure) : Object.prototype);
    for (const [name, each] of Object.entries(part)) setField(part, name, revive(each));
    for (const [name, each] of Object.entries(getters)) setField(part, name, revive(each), false);
    const instance = makings.get(part);
    if (instance) done.set(part, make(entryNamed(instance.name, classes), instance.making, part));
    return done.get(part);
  }

  return revive(value);
}

function entryNamed(name: string, { listed, builtIns }: Classes): TypeEntry {
  const type = listed.get(name)?.type ?? builtIns.named(name);
  if (!type) throw new Uncopyable(`it has an instance of ${name}, which is not in this instance's \`types\``);
  return listed.get(name) ?? { type };
}

function make({ type, restore }: TypeEntry, making: Making, fields: Record<string, unknown>): unknown {
  if (making === 'json') return Reflect.construct(type, [fields.stored]);
  if (making === 'restore') return restore!(fields.stored);
  if (making === 'fields') return Object.setPrototypeOf(fields, type.prototype as object);
  const error = new Error(fields.message as string);
  for (const [name, value] of Object.entries(fields.own as object)) setField(error, name, value);
  return Object.setPrototypeOf(error, type.prototype as object);
}

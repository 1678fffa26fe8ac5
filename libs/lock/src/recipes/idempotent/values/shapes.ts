// What kind of thing a value is, as far as copying and comparing it goes.
import { types } from 'node:util';

/** A value of which no faithful copy can be made. Its message never shows the value. */
export class Uncopyable extends Error {}

/** `#x`, and what TypeScript, Babel and SWC make of it. */
const PRIVATE_FIELD = /this\.#\w|_class_?private_?field/i;

const privateFields = new WeakMap<object, boolean>();

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null;
}

/** Not by comparing prototypes, which differ between realms, as under Jest. */
export function isInstance(value: object): boolean {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return !Array.isArray(value) && prototype !== null && Object.getPrototypeOf(prototype) !== null;
}

/** V8 copies these as they are. */
export function isAtom(value: object): boolean {
  return (
    types.isDate(value) || types.isRegExp(value) || types.isAnyArrayBuffer(value) || ArrayBuffer.isView(value)
  );
}

export function isAnyStream(value: unknown): boolean {
  const methods = ['pipe', 'getStream', 'getReader', 'subscribe', Symbol.asyncIterator];
  return methods.some(
    (name) => typeof (value as Record<string | symbol, unknown> | null)?.[name] === 'function',
  );
}

export function hasToJson(value: object): value is { toJSON(): unknown } {
  return 'toJSON' in value && typeof value.toJSON === 'function';
}

export function classNameOf(instance: object): string {
  return nameOf(instance.constructor) || 'an anonymous class';
}

/** The class of every Mongoose model is called `model`. */
export function nameOf(type: object | undefined): string {
  const { name, modelName } = (type ?? {}) as { name?: string; modelName?: string };
  return modelName ?? name ?? '';
}

/** Whether an instance has more to it than its fields show: private fields, or the slots of a built-in class. */
export function hidesState(instance: object): boolean {
  return (
    Object.prototype.toString.call(instance) !== '[object Object]' || hasPrivateFields(instance.constructor)
  );
}

/** Only a class's source shows them. */
export function hasPrivateFields(type: unknown): boolean {
  if (typeof type !== 'function') return false;
  if (!privateFields.has(type)) {
    const prototype = (type.prototype ?? {}) as object;
    const members = Object.values(Object.getOwnPropertyDescriptors(prototype)).map(
      ({ get, value }) => get ?? value,
    );
    const source = [type, ...members.filter((each) => typeof each === 'function')].join();
    privateFields.set(type, PRIVATE_FIELD.test(source) || hasPrivateFields(Object.getPrototypeOf(type)));
  }
  return privateFields.get(type)!;
}

/** Not assigned, since a field can be called `__proto__`. */
export function setField(target: object, name: string, value: unknown, enumerable = true): void {
  Object.defineProperty(target, name, { value, enumerable, writable: true, configurable: true });
}

export function gettersOf(instance: object): string[] {
  if (!isInstance(instance)) return [];
  const prototype = Object.getPrototypeOf(instance) as object;
  const members = Object.entries(Object.getOwnPropertyDescriptors(prototype));
  return [...members.filter(([, { get }]) => get).map(([name]) => name), ...gettersOf(prototype)];
}

// What stands for an instance whose class will not come back. It is good enough only if a client gets the same JSON
// from it, and the code that reads one of its plain fields gets the same value.
import { isDeepStrictEqual, types } from 'node:util';
import { type Marks, marksOf, TO_PLAIN } from './class-transformer.cjs';
import { classNameOf, hasToJson, hidesState, isAtom, isInstance, isObject, Uncopyable } from './shapes.js';

/** `type` is the class whose decorators apply to the value. */
export interface Field {
  readonly name: string;
  readonly value: unknown;
  readonly type?: unknown;
}

export function needsType(instance: object, why: string): Uncopyable {
  return new Uncopyable(
    `${classNameOf(instance)} ${why}. Add the class to \`types\`, or return a plain object`,
  );
}

/** Gives the instance's fields, or what its `toJSON` gives where that is no record. */
export function shownForm(instance: object): { fields: object } | { json: unknown } {
  if (!hasToJson(instance)) {
    if (types.isNativeError(instance))
      throw needsType(instance, 'is an error class that would not come back');
    if (hidesState(instance)) throw needsType(instance, 'has private state');
    return { fields: instance };
  }
  const json = instance.toJSON();
  if (!isObject(json) || Array.isArray(json) || isAtom(json) || types.isMap(json)) return { json };
  if (Object.keys(json).some((name) => isChanged(Reflect.get(instance, name), json[name])))
    throw needsType(instance, 'changes a field in its `toJSON`');
  return { fields: json };
}

export function readableMarks(instance: object, type: object): Marks | undefined {
  const marks = marksOf(type);
  if (marks !== 'hidden') return marks;
  const why = "the bundle hides class-transformer's decorators. Leave that package out of the bundle";
  throw new Uncopyable(`${classNameOf(instance)} may have excluded fields, and ${why}`);
}

/**
 * Gives the fields that are not excluded, and the exposed getters. A copy keeps `@Exclude()` and a bare `@Expose()`.
 * Nobody knows yet which options a serializer will have, so any other mark must make no difference under any of them.
 */
export function markedFields(
  instance: object,
  shown: object,
  marks: Marks | undefined,
  isListed: (part: object) => boolean,
): Field[] {
  const fields = new Map(Object.entries(shown).filter(([, value]) => typeof value !== 'function'));
  if (!marks) return [...fields].map(([name, value]) => ({ name, value }));
  const names = new Set([...fields.keys(), ...marks.exposure.names]);
  return [...names]
    .filter((name) => !marks.isExcluded(name))
    .map((name) => {
      let value: unknown = fields.has(name) ? fields.get(name) : memberOf(shown, name);
      const type = marks.typeOf(instance, name);
      // A `Decimal` or an `ObjectId` is usually marked so that a serializer shows the same text as its JSON does.
      if (isObject(value) && hasToJson(value) && !isAtom(value) && !isListed(value)) {
        const marked = serialized(instance, marks, name);
        if ((type === String ? String(marked) : marked) === value.toJSON()) value = value.toJSON();
      }
      if (marks.hasOptions(name)) throw needsType(instance, `has options in a decorator on \`${name}\``);
      if (!isOfType(value, type)) throw needsType(instance, `changes \`${name}\` with @Type()`);
      // A serializer reads the instance, and never its `toJSON`.
      const mayDiffer =
        marks.transformsOf(name).length > 0 || (shown !== instance && marks.exposure.names.includes(name));
      if (mayDiffer && !isDeepStrictEqual(value, serialized(instance, marks, name)))
        throw needsType(instance, `changes \`${name}\` with @Transform() or in its \`toJSON\``);
      return { name, value, type };
    })
    .filter(({ name, value }) => fields.has(name) || value !== undefined);
}

/** What a serializer makes of one member, before it goes on to that member's own parts. */
export function serialized(instance: object, marks: Marks | undefined, name: string): unknown {
  let value = memberOf(instance, name);
  for (const transform of marks?.transformsOf(name) ?? []) {
    value = transform({
      value,
      key: name,
      obj: instance,
      type: TO_PLAIN,
      get options(): never {
        throw needsType(instance, `reads the serializer's options for \`${name}\``);
      },
    });
  }
  return value;
}

/** A field, a getter, or what a method gives. */
function memberOf(instance: object, name: string): unknown {
  const member: unknown = Reflect.get(instance, name);
  return typeof member === 'function' ? member.call(instance) : member;
}

/** Otherwise a serializer converts the value, or shows it by the marks of another class than its own. */
function isOfType(value: unknown, type: unknown): boolean {
  if (!type || value == null) return true;
  if (Array.isArray(value) || types.isSet(value)) return [...value].every((part) => isOfType(part, type));
  return value.constructor === type || (isObject(value) && !isInstance(value));
}

/**
 * A field that is left out has not changed. An instance in a field is no plain value, and may be shown in any way,
 * as an ORM shows a relation by its id.
 */
function isChanged(own: unknown, shown: unknown): boolean {
  if (own === undefined || shown === undefined || own === shown || typeof own === 'function') return false;
  // Mongoose shows bytes and a UUID through classes of the driver's.
  if (isObject(shown) && (ArrayBuffer.isView(own) || (hasToJson(shown) && shown.toJSON() === own)))
    return false;
  if (!isObject(own) || isAtom(own)) return !isDeepStrictEqual(own, shown);
  if (isInstance(own)) return false;
  return !isObject(shown) || Object.keys(shown).some((name) => isChanged(own[name], shown[name]));
}

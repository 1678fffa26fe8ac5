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

function needsType(instance: object, why: string): Uncopyable {
  return new Uncopyable(
    `${classNameOf(instance)} ${why}. Add the class to \`types\`, or return a plain object`,
  );
}

/** Gives the instance's fields, or what its `toJSON` gives where that is no record. */
export function shownForm(instance: object, type: unknown): Field[] | { json: unknown } {
  if (!hasToJson(instance)) {
    if (types.isNativeError(instance))
      throw needsType(instance, 'is an error class that would not come back');
    if (hidesState(instance)) throw needsType(instance, 'has private state');
    return markedFields(instance, type, Object.entries(instance));
  }
  const json = instance.toJSON();
  if (!isObject(json) || Array.isArray(json) || isAtom(json) || types.isMap(json)) return { json };
  if (Object.keys(json).some((name) => isChanged(Reflect.get(instance, name), json[name])))
    throw needsType(instance, 'changes a field in its `toJSON`');
  return markedFields(instance, type, Object.entries(json));
}

export function readableMarks(instance: object, type: unknown): Marks | undefined {
  const marks = marksOf(type);
  if (marks !== 'hidden') return marks;
  const why = "the bundle hides class-transformer's decorators. Leave that package out of the bundle";
  throw new Uncopyable(`${classNameOf(instance)} may have excluded fields, and ${why}`);
}

/** Applies class-transformer's decorators to one level. Run on nested values, it would show a `Decimal`'s internals. */
function markedFields(instance: object, type: unknown, entries: [string, unknown][]): Field[] {
  const marks = readableMarks(instance, type);
  const fields = new Map(entries.filter(([, value]) => typeof value !== 'function'));
  if (!marks) return [...fields].map(([name, value]) => ({ name, value }));
  for (const name of marks.exposed.keys()) {
    if (fields.has(name) || hasToJson(instance) || !(name in instance)) continue;
    fields.set(name, memberOf(instance, name));
  }
  return [...fields]
    .filter(([name]) => !marks.isExcluded(name))
    .map(([name, value]) => markedField(instance, marks, name, value));
}

function markedField(instance: object, marks: Marks, name: string, value: unknown): Field {
  const exposed = marks.exposed.get(name);
  const transforms = marks.transformsOf(name);
  const conditional = [exposed, ...transforms.map(({ options }) => options)].some(
    (each) => each?.groups?.length || each?.since !== undefined || each?.until !== undefined,
  );
  // Under `excludeExtraneousValues` a field without @Expose() is hidden, and otherwise it is shown.
  if (conditional || (!exposed && marks.exposed.size > 0 && value !== undefined))
    throw needsType(instance, `shows \`${name}\` only under some options of the serializer`);
  if ((exposed?.name ?? name) !== name) throw needsType(instance, `renames \`${name}\` with @Expose()`);
  const shown = transformed(instance, marks, name, value);
  if (isChanged(value, shown) || isConverted(value, shown))
    throw needsType(instance, `changes \`${name}\` with @Transform()`);
  return { name, value: shown, type: marks.typeOf(instance, name) };
}

/** What class-transformer reads for a field, a getter or an exposed method. */
export function memberOf(instance: object, name: string): unknown {
  const member: unknown = Reflect.get(instance, name);
  return typeof member === 'function' ? member.call(instance) : member;
}

export function transformed(instance: object, marks: Marks, name: string, value: unknown): unknown {
  let shown = value;
  for (const { transformFn } of marks.transformsOf(name))
    shown = transformFn({ value: shown, key: name, obj: instance, type: TO_PLAIN, options: {} });
  return shown;
}

/** Whether a transform has made more of an instance than its text, as when it turns a `Decimal` into cents. */
function isConverted(own: unknown, shown: unknown): boolean {
  if (!isObject(own) || !hasToJson(own) || shown === own || shown === undefined) return false;
  return !isDeepStrictEqual(own.toJSON(), shown);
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

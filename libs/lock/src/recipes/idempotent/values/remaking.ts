// What is stored of an instance whose class comes back, and whether it will then behave as before.
import { isDeepStrictEqual, types } from 'node:util';
import type { Marks } from './class-transformer.cjs';
import type { Class, TypeEntry } from './classes.js';
import {
  classNameOf,
  gettersOf,
  hasPrivateFields,
  hasToJson,
  hidesState,
  isObject,
  Uncopyable,
} from './shapes.js';
import { type Field, serialized } from './shown-form.js';

/** How an instance is made again: from its fields, as an error, by its constructor from its JSON, or by `restore`. */
export type Making = 'fields' | 'error' | 'json' | 'restore';

/** A replay has no use for these, and they may hold anything. */
const ERROR_INTERNALS = ['stack', 'cause', 'options'];

const NONSENSE = '?!';

const THREW = Symbol('threw');

export function partsOf(instance: object, { type, store }: TypeEntry): { making: Making; fields: Field[] } {
  if (store) return { making: 'restore', fields: [{ name: 'stored', value: store(instance) }] };
  const fields = Object.entries(instance).map(([name, value]) => ({ name, value }));
  if (types.isNativeError(instance) && !hasPrivateFields(type)) {
    // The message is apart from the fields, since an error's JSON does not show it.
    const own = Object.entries(instance).filter(([name]) => !ERROR_INTERNALS.includes(name));
    const parts = [
      { name: 'message', value: instance.message },
      { name: 'own', value: Object.fromEntries(own) },
    ];
    return { making: 'error', fields: parts };
  }
  // As for a Decimal, an ObjectId or a URL.
  const json = hasToJson(instance) ? instance.toJSON() : undefined;
  if (json !== undefined && !isObject(json) && remakes(instance, type, json))
    return { making: 'json', fields: [{ name: 'stored', value: json }] };
  if (hidesState(instance) || fields.some(({ value }) => typeof value === 'function'))
    throw needsPair(instance, 'cannot be made again from its fields');
  return { making: 'fields', fields };
}

/** Whether the constructor makes an equal instance of `json`. It does not if `toJSON` rounds, or leaves a field out. */
function remakes(instance: object, type: Class, json: unknown): boolean {
  // Luxon's constructor ignores text and gives the present time, which would match a date that has just been made.
  const ofNonsense = construct(type, NONSENSE)?.json;
  const readsArgument = ofNonsense == null || ofNonsense === 'NaN' || String(ofNonsense).includes(NONSENSE);
  return (
    readsArgument && isDeepStrictEqual(construct(type, json), { json, fields: Object.entries(instance) })
  );
}

function construct(type: Class, argument: unknown): { json: unknown; fields: unknown } | undefined {
  try {
    const made = Reflect.construct(type, [argument]) as { toJSON(): unknown };
    return { json: made.toJSON(), fields: Object.entries(made) };
  } catch {
    return undefined;
  }
}

/** Whatever is computed from an excluded field, or from a part that has lost its class, may differ on a replay. */
export function requireSameMembers(instance: object, remade: object, marks: Marks | undefined): void {
  const computed = (name: string): boolean =>
    !Object.hasOwn(remade, name) || Boolean(marks?.transformsOf(name).length);
  const names = [...Object.keys(remade), ...gettersOf(instance), ...(marks?.exposure.names ?? [])];
  if (hasToJson(instance)) names.push('toJSON');
  for (const name of names.filter(computed)) {
    const shown = (each: object): unknown => {
      try {
        return serialized(each, marks, name);
      } catch (error) {
        if (error instanceof Uncopyable) throw needsPair(instance, `cannot be checked in \`${name}\``);
        // As a getter does whose relation was not loaded.
        return THREW;
      }
    };
    if (!isSameJson(shown(remade), shown(instance)))
      throw new Uncopyable(
        `${classNameOf(instance)} computes \`${name}\` from an excluded field or a class that is not in \`types\`. ` +
          'Add the classes of its fields to `types`, or give its entry a `store` and a `restore`',
      );
  }
}

/** An `ObjectId` and its text are the same, but not a `Decimal` and its cents. */
function isSameJson(one: unknown, other: unknown): boolean {
  const jsonOf = (value: unknown): unknown => (isObject(value) && hasToJson(value) ? value.toJSON() : value);
  return isDeepStrictEqual(one, other) || isDeepStrictEqual(jsonOf(one), jsonOf(other));
}

export function needsPair(instance: object, why: string): Uncopyable {
  return new Uncopyable(
    `${classNameOf(instance)} ${why}. Give its entry in \`types\` a \`store\` and a \`restore\``,
  );
}

// Turns a result into data that V8 can store. A duplicate gets the same value or none, so whatever would come back
// different is refused.
import { isDeepStrictEqual, types } from 'node:util';
import type { Marks } from './class-transformer.cjs';
import type { Class, Classes, TypeEntry } from './classes.js';
import {
  classNameOf,
  hasPrivateFields,
  hasToJson,
  hidesState,
  isAnyStream,
  isAtom,
  isInstance,
  isObject,
  nameOf,
  setField,
  Uncopyable,
} from './shapes.js';
import { type Field, memberOf, readableMarks, shownForm, transformed } from './shown-form.js';

/** How an instance is made again: from its fields, as an error, by its constructor from its JSON, or by `restore`. */
export type Making = 'fields' | 'error' | 'json' | 'restore';

export interface Copy {
  readonly value: unknown;
  /** The objects in `value` that stand for instances. */
  readonly instances?: [standIn: object, className: string, making: Making][];
  /** The objects in `value` that stand for Mongoose documents, and their virtual fields. */
  readonly virtuals?: [standIn: object, fields: Record<string, unknown>][];
}

/** A replay has no use for these, and they may hold anything. */
const ERROR_INTERNALS = ['stack', 'cause', 'options'];

const NONSENSE = '?!';

export class Copier {
  /** A release that does not restore instances would give a different value. */
  needsClasses = false;
  private readonly instances: NonNullable<Copy['instances']> = [];
  private readonly virtuals: NonNullable<Copy['virtuals']> = [];
  private readonly seen = new Map<object, unknown>();
  /** The instances being copied that a replay can make only after their parts. No part can refer back to one. */
  private readonly madeLast = new Set<object>();

  /** How many instances have lost their class. */
  private flattened = 0;

  constructor(private readonly classes: Classes) {}

  /** Throws `Uncopyable`, or whatever a getter or a `toJSON` throws. */
  copy(result: unknown): Copy {
    const { instances, virtuals } = this;
    const value = this.copyOf(result);
    return { value, ...(instances.length + virtuals.length > 0 && { instances, virtuals }) };
  }

  /** `declared` is the class that `@Type()` gives the value. */
  private copyOf(value: unknown, declared?: unknown): unknown {
    if (typeof value === 'function' || typeof value === 'symbol')
      throw new Uncopyable(`it has a ${typeof value}. Return only data, such as a query's \`rows\``);
    if (!isObject(value)) return value;
    if (this.madeLast.has(value)) throw new Uncopyable(`${classNameOf(value)} refers to itself`);
    if (this.seen.has(value)) return this.seen.get(value);
    const entry = isInstance(value) ? this.entryOf(value) : undefined;
    if (entry) return this.copyInstance(value, entry);
    if (isAtom(value)) return value;
    if (isAnyStream(value)) throw new Uncopyable('it is a stream');
    if (types.isMap(value) && !hasToJson(value))
      return new Map([...value].map(([name, part]) => [this.copyOf(name), this.copyOf(part, declared)]));
    if (types.isSet(value) && !hasToJson(value))
      return new Set([...value].map((part) => this.copyOf(part, declared)));

    const fields = Object.entries(value).map(([name, part]) => ({ name, value: part }));
    if (Array.isArray(value)) {
      const items = fields.map((field) => ({ ...field, type: declared }));
      return this.fill(value, new Array(value.length), items);
    }
    if (!isInstance(value) && !declared) return this.fill(value, {}, fields);
    if (isInstance(value)) this.flattened++;
    const shown = shownForm(value, isInstance(value) ? (declared ?? value.constructor) : declared);
    if ('json' in shown) return this.copyOf(shown.json);
    const standIn = this.fill(value, {}, shown);
    const virtuals = this.copyVirtuals(value, standIn);
    const members = [...Object.keys(value), ...gettersOf(value)];
    this.requireUnread(
      value,
      members.filter((name) => Reflect.get(standIn, name) === undefined && !virtuals.includes(name)),
    );
    return standIn;
  }

  private fill(original: object, copy: object, fields: Field[]): object {
    this.seen.set(original, copy);
    for (const { name, value, type } of fields) setField(copy, name, this.copyOf(value, type));
    return copy;
  }

  private entryOf(instance: object): TypeEntry | undefined {
    const type = instance.constructor as Class;
    const listed = this.classes.listed.get(classNameOf(instance));
    if (listed?.type === type) return listed;
    // An ORM's entity that is a GraphQL type too cannot be made again from its fields.
    return !hasToJson(instance) && this.classes.builtIns.has(type) ? { type } : undefined;
  }

  private copyInstance(instance: object, entry: TypeEntry): object {
    const { making, fields } = partsOf(instance, entry);
    const marks = making === 'fields' ? readableMarks(instance, entry.type) : undefined;
    const kept = fields.filter(({ name }) => !marks?.isExcluded(name));
    if (marks && kept.length < fields.length) requireSameMembers(instance, kept, marks);
    this.needsClasses ||=
      making !== 'fields' ||
      this.classes.listed.has(nameOf(entry.type)) ||
      kept.some(({ name }) => marks?.exposed.size || marks?.transformsOf(name).length);
    const typed = kept.map((field) => ({ ...field, type: marks?.typeOf(instance, field.name) }));
    this.requireUnread(
      instance,
      fields.filter((field) => !kept.includes(field)).map(({ name }) => name),
    );
    if (making !== 'fields') this.madeLast.add(instance);
    const { flattened } = this;
    const standIn = this.fill(instance, {}, typed);
    this.madeLast.delete(instance);
    // An ORM's `toJSON` calls on its parts, and gives other JSON if they are plain.
    if (making === 'fields' && hasToJson(instance) && this.flattened > flattened)
      throw needsPair(instance, 'has a `toJSON`, and parts whose classes are not in `types`');
    this.instances.push([standIn, nameOf(entry.type), making]);
    return standIn;
  }

  /** GraphQL reads an instance's members and not its JSON, so one that the copy lacks would be `null` on a replay. */
  private requireUnread(instance: object, lost: string[]): void {
    const name = lost.find((each) => this.classes.isRead?.(each) && Reflect.get(instance, each) != null);
    if (name)
      throw needsPair(
        instance,
        `would come back without \`${name}\`, which is a field in the GraphQL schema`,
      );
  }

  /** GraphQL reads a Mongoose document's `id` and other virtual fields, which its JSON leaves out. */
  private copyVirtuals(document: object, standIn: object): string[] {
    const { $isMongooseDocumentPrototype, schema } = document as MongooseDocument;
    if (!$isMongooseDocumentPrototype) return [];
    const names = Object.keys(schema?.virtuals ?? {}).filter((name) => !(name in standIn));
    this.virtuals.push([
      standIn,
      Object.fromEntries(names.map((name) => [name, this.copyOf(Reflect.get(document, name))])),
    ]);
    return names;
  }
}

interface MongooseDocument {
  readonly $isMongooseDocumentPrototype?: boolean;
  readonly schema?: { readonly virtuals: object };
}

function partsOf(instance: object, { type, store }: TypeEntry): { making: Making; fields: Field[] } {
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
  if (json !== undefined && !isObject(json) && remakes(type, json))
    return { making: 'json', fields: [{ name: 'stored', value: json }] };
  if (hidesState(instance) || fields.some(({ value }) => typeof value === 'function'))
    throw needsPair(instance, 'cannot be made again from its fields');
  return { making: 'fields', fields };
}

/** Luxon's constructor ignores text and gives the present time, which would match a date that has just been made. */
function remakes(type: Class, json: unknown): boolean {
  const ofNonsense = jsonFrom(type, NONSENSE);
  const readsArgument = ofNonsense == null || ofNonsense === 'NaN' || String(ofNonsense).includes(NONSENSE);
  return readsArgument && Object.is(jsonFrom(type, json), json);
}

function jsonFrom(type: Class, argument: unknown): unknown {
  try {
    return (Reflect.construct(type, [argument]) as { toJSON(): unknown }).toJSON();
  } catch {
    return undefined;
  }
}

/** An excluded field is never stored, so whatever is computed from one would differ on a replay. */
function requireSameMembers(instance: object, kept: Field[], marks: Marks): void {
  const remade = Object.create(Object.getPrototypeOf(instance) as object) as object;
  for (const { name, value } of kept) setField(remade, name, value);
  const names = [...kept.map(({ name }) => name), ...gettersOf(instance), ...marks.exposed.keys()];
  if (hasToJson(instance)) names.push('toJSON');
  for (const name of names) {
    const shown = (each: object): unknown => transformed(each, marks, name, memberOf(each, name));
    if (!isDeepStrictEqual(shown(remade), shown(instance)))
      throw needsPair(instance, `reads an excluded field in \`${name}\``);
  }
}

function gettersOf(instance: object): string[] {
  if (!isInstance(instance)) return [];
  const prototype = Object.getPrototypeOf(instance) as object;
  const members = Object.entries(Object.getOwnPropertyDescriptors(prototype));
  return [...members.filter(([, { get }]) => get).map(([name]) => name), ...gettersOf(prototype)];
}

function needsPair(instance: object, why: string): Uncopyable {
  return new Uncopyable(
    `${classNameOf(instance)} ${why}. Give its entry in \`types\` a \`store\` and a \`restore\``,
  );
}

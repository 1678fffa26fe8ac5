// Turns a result into data that V8 can store. A duplicate gets the same value or none, so whatever would come back
// different is refused.
import { types } from 'node:util';
import type { Exposure } from './class-transformer.cjs';
import type { Class, Classes, TypeEntry } from './classes.js';
import type { Readers, SerializerOptions } from './readers.js';
import { type Making, needsPair, partsOf, requireSameMembers } from './remaking.js';
import {
  classNameOf,
  gettersOf,
  hasToJson,
  isAnyStream,
  isAtom,
  isInstance,
  isObject,
  nameOf,
  setField,
  Uncopyable,
} from './shapes.js';
import { type Field, markedFields, needsType, readableMarks, shownForm } from './shown-form.js';

export interface Copy {
  readonly value: unknown;
  /** The objects in `value` that stand for instances. */
  readonly instances?: [standIn: object, className: string, making: Making][];
  /** The objects in `value` that have lost their class. `getters` can be read, but JSON does not show them. */
  readonly flattened?: [standIn: object, exposure: Exposure, getters: Record<string, unknown>][];
}

const UNMARKED: Exposure = { names: [], all: false };

export class Copier {
  /** A release that does not restore instances would give a different value. */
  needsClasses = false;
  private readonly instances: NonNullable<Copy['instances']> = [];
  private readonly flattened: NonNullable<Copy['flattened']> = [];
  /** For each object, its copy under each `@Type()`, since one field may hide what another shows. */
  private readonly seen = new Map<object, Map<unknown, object>>();
  /** The instances being copied that a replay can make only after their parts. No part can refer back to one. */
  private readonly madeLast = new Set<object>();
  /** How many instances have lost their class or an excluded field, which code around them may read. */
  private losses = 0;
  /** The copies with such a loss in them, which counts again for each instance that refers to one. */
  private readonly lossy = new Set<unknown>();

  constructor(
    private readonly classes: Classes,
    private readonly readers: Readers,
  ) {}

  /** Throws `Uncopyable`, or whatever a getter or a `toJSON` throws. */
  copy(result: unknown): Copy {
    const { instances, flattened } = this;
    const value = this.copyOf(result);
    return { value, ...(instances.length + flattened.length > 0 && { instances, flattened }) };
  }

  /** `type` is the class that `@Type()` gives the value. */
  private copyOf(value: unknown, type?: unknown): unknown {
    if (typeof value === 'function' || typeof value === 'symbol')
      throw new Uncopyable(`it has a ${typeof value}. Return only data, such as a query's \`rows\``);
    if (!isObject(value)) return value;
    if (this.madeLast.has(value)) throw new Uncopyable(`${classNameOf(value)} refers to itself`);
    const entry = isInstance(value) ? this.entryOf(value) : undefined;
    const declared = entry || type === value.constructor ? undefined : type;
    const seen = this.seen.get(value)?.get(declared);
    const { losses } = this;
    if (this.lossy.has(seen)) this.losses++;
    const copy = seen ?? (entry ? this.copyInstance(value, entry) : this.copyUnlisted(value, declared));
    if (this.losses > losses && isObject(copy)) this.lossy.add(copy);
    return copy;
  }

  private copyUnlisted(value: object, declared: unknown): unknown {
    if (isAtom(value)) return value;
    if (isAnyStream(value)) throw new Uncopyable('it is a stream');
    if (types.isMap(value) && !hasToJson(value))
      return new Map([...value].map(([name, part]) => [this.copyOf(name), this.copyOf(part, declared)]));
    if (types.isSet(value) && !hasToJson(value))
      return new Set([...value].map((part) => this.copyOf(part, declared)));

    const fields = Object.entries(value).map(([name, part]) => ({ name, value: part }));
    if (Array.isArray(value)) {
      const items = fields.map((field) => ({ ...field, type: declared }));
      return this.fill(value, new Array(value.length), items, declared);
    }
    return isInstance(value) || declared ? this.flatten(value, declared) : this.fill(value, {}, fields);
  }

  /** Copies an instance without its class. */
  private flatten(instance: object, declared: unknown): unknown {
    if (isInstance(instance)) {
      this.losses++;
      this.requireSerializableCopy(instance);
    }
    const shown = shownForm(instance);
    if ('json' in shown) return this.copyOf(shown.json);
    if (declared && isInstance(instance))
      throw needsType(instance, 'is in a field whose @Type() names another class');
    const marks = readableMarks(instance, declared ?? instance.constructor);
    const fields = markedFields(instance, shown.fields, marks, (part) => this.entryOf(part) !== undefined);
    const standIn = this.fill(instance, {}, fields, declared);

    const inJson = Object.keys(shown.fields);
    const getters = Object.fromEntries(Object.entries(standIn).filter(([name]) => !inJson.includes(name)));
    for (const name of virtualsOf(instance).filter((each) => !(each in standIn)))
      getters[name] = this.copyOf(Reflect.get(instance, name));
    this.flattened.push([standIn, marks?.exposure ?? UNMARKED, getters]);

    const members = [...Object.getOwnPropertyNames(instance), ...gettersOf(instance)];
    this.requireUnread(
      instance,
      members.filter((name) => Reflect.get(standIn, name) === undefined && !(name in getters)),
    );
    return standIn;
  }

  private fill(original: object, copy: object, fields: Field[], declared?: unknown): object {
    this.seen.set(original, (this.seen.get(original) ?? new Map()).set(declared, copy));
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
    const excluded = fields.filter((field) => !kept.includes(field)).map(({ name }) => name);
    this.requireUnread(instance, excluded);
    this.requireAlwaysExcluded(instance, excluded);
    this.needsClasses ||=
      making !== 'fields' ||
      this.classes.listed.has(nameOf(entry.type)) ||
      kept.some(({ name }) => marks?.exposure.names.length || marks?.transformsOf(name).length);

    if (making !== 'fields') this.madeLast.add(instance);
    const standIn = this.fill(instance, {}, []);
    // What the instance's own code will find on a replay.
    const remade = Object.create(Object.getPrototypeOf(instance) as object) as object;
    const before = this.losses;
    for (const { name, value } of kept) {
      const { losses } = this;
      const copy = this.copyOf(value, marks?.typeOf(instance, name));
      setField(standIn, name, copy);
      setField(remade, name, this.losses > losses ? copy : value);
    }
    this.madeLast.delete(instance);
    if (excluded.length > 0) this.losses++;
    if (making === 'fields' && this.losses > before) requireSameMembers(instance, remade, marks);
    this.instances.push([standIn, nameOf(entry.type), making]);
    return standIn;
  }

  /**
   * A serializer ignores `toJSON`, and shows what an instance's own functions give. With a `type` it treats a copy
   * unlike an instance, and with the other options it does not go by the marks that the copy was made by.
   */
  private requireSerializableCopy(instance: object): void {
    const { serializers } = this.readers;
    if (serializers.length === 0) return;
    if (hasToJson(instance) || Object.values(instance).some((each) => typeof each === 'function'))
      throw needsType(instance, 'is shown by ClassSerializerInterceptor differently from its JSON');
    for (const option of ['type', 'ignoreDecorators', 'transformerPackage'] as const)
      if (serializers.some((each) => each[option]))
        throw needsType(instance, `may lose its class before a serializer with \`${option}\``);
  }

  /** A serializer that goes by another class's marks, or by none, may show an excluded field to the first caller. */
  private requireAlwaysExcluded(instance: object, excluded: string[]): void {
    const name = excluded.find((each) => Reflect.get(instance, each) !== undefined);
    const mayShow = ({ type, ignoreDecorators }: SerializerOptions): boolean | undefined =>
      ignoreDecorators || (type && !(instance instanceof type));
    if (name && this.readers.serializers.some(mayShow))
      throw needsPair(instance, `would come back without \`${name}\`, which a serializer's options may show`);
  }

  /** GraphQL would answer `null` for a member that the copy lacks. */
  private requireUnread(instance: object, lost: string[]): void {
    const name = lost.find(
      (each) => this.readers.isGraphqlField(each) && Reflect.get(instance, each) != null,
    );
    if (name)
      throw needsPair(
        instance,
        `would come back without \`${name}\`, which is a field in the GraphQL schema`,
      );
  }
}

/** A Mongoose document's `id` and other virtual fields, which its JSON leaves out. */
function virtualsOf(document: object): string[] {
  const { $isMongooseDocumentPrototype, schema } = document as {
    $isMongooseDocumentPrototype?: boolean;
    schema?: { virtuals: object };
  };
  return $isMongooseDocumentPrototype ? Object.keys(schema?.virtuals ?? {}) : [];
}

// Reads the marks that class-transformer's decorators leave on a class. The package does not document their storage,
// but @nestjs/mapped-types reads it too. CommonJS in both builds: it loads on first use, and bundlers accept a missing
// package inside `try`.

interface Mark {
  readonly options?: Record<string, unknown>;
}

interface Storage {
  getStrategy(type: unknown): string;
  getExposedProperties(type: unknown, direction: number): string[];
  getExcludedProperties(type: unknown, direction: number): string[];
  findExposeMetadata(type: unknown, field: string): Mark | undefined;
  findExcludeMetadata(type: unknown, field: string): Mark | undefined;
  findTypeMetadata(
    type: unknown,
    field: string,
  ): (Mark & { reflectedType: unknown; typeFunction?(options: object): unknown }) | undefined;
  findTransformMetadatas(
    type: unknown,
    field: string,
    direction: number,
  ): (Mark & { transformFn(params: object): unknown })[];
}

/** Where a class has `@Expose()`: on these fields and getters, and perhaps on itself. */
export interface Exposure {
  readonly names: readonly string[];
  readonly all: boolean;
}

/** What a class's decorators say of how its instances are sent. */
export interface Marks {
  readonly exposure: Exposure;
  isExcluded(field: string): boolean;
  /** Whether a decorator on the field has an option, such as `groups` or `name`, which a copy would lose. */
  hasOptions(field: string): boolean;
  /** The field's `@Transform()` functions, in the order in which a serializer calls them. */
  transformsOf(field: string): ((params: object) => unknown)[];
  /** The class that `@Type()` gives the field. Its marks apply even to a plain object there. */
  typeOf(instance: object, field: string): unknown;
}

const TO_CLASS = 0;
export const TO_PLAIN = 1;

/** `storage` is missing where a bundler has taken the package from another of its builds. */
let found: { Expose?(): (target: object, name?: string) => void; storage?: Storage } | undefined;
const known = new WeakMap<object, Marks>();
const standIns = new Map<string, object>();

function load(): NonNullable<typeof found> {
  if (found) return found;
  found = {};
  try {
    found.Expose = require('class-transformer').Expose;
    const storage: Storage = require('class-transformer/cjs/storage').defaultMetadataStorage;
    class Probe {}
    found.Expose!()(Probe);
    if (storage.getStrategy(Probe) === 'exposeAll') found.storage = storage;
  } catch {
    // Without the package no class has marks. Without its storage, any may have.
  }
  return found;
}

/** Gives `'hidden'` where the class may have marks that cannot be read. */
export function marksOf(type: object): Marks | 'hidden' | undefined {
  const { Expose, storage } = load();
  if (!storage) return Expose && 'hidden';
  if (!known.has(type)) known.set(type, readMarks(storage, type));
  return known.get(type);
}

/**
 * The prototype of a copy that has lost its class. A serializer's options treat instances and plain objects differently:
 * under `excludeExtraneousValues`, a plain copy would show every field that the instance hid.
 */
export function standInPrototype(exposure: Exposure): object {
  const { Expose } = load();
  if (!Expose) return Object.prototype;
  const key = JSON.stringify(exposure);
  if (!standIns.has(key)) {
    class Replayed {}
    if (exposure.all) Expose()(Replayed);
    for (const name of exposure.names) Expose()(Replayed.prototype, name);
    standIns.set(key, Replayed.prototype);
  }
  return standIns.get(key)!;
}

function readMarks(storage: Storage, type: object): Marks {
  const names = storage.getExposedProperties(type, TO_PLAIN);
  const excluded = storage.getExcludedProperties(type, TO_PLAIN);
  const strategy = storage.getStrategy(type);
  return {
    exposure: { names, all: strategy === 'exposeAll' },
    isExcluded: (field) => excluded.includes(field) || (strategy === 'excludeAll' && !names.includes(field)),
    hasOptions(field) {
      // Those for the way in count too, since a serializer with a `type` makes an instance of the copy first.
      const all = [
        storage.findExposeMetadata(type, field),
        storage.findExcludeMetadata(type, field),
        storage.findTypeMetadata(type, field),
        ...[TO_CLASS, TO_PLAIN].flatMap((way) => storage.findTransformMetadatas(type, field, way)),
      ];
      const options = all.flatMap((mark) => Object.entries(mark?.options ?? {}));
      return options.some(([name, value]) => value && name !== 'toPlainOnly' && value !== field);
    },
    transformsOf: (field) =>
      storage.findTransformMetadatas(type, field, TO_PLAIN).map(({ transformFn }) => transformFn),
    typeOf(object, property) {
      const mark = storage.findTypeMetadata(type, property);
      return mark?.typeFunction?.({ newObject: {}, object, property }) ?? mark?.reflectedType;
    },
  };
}

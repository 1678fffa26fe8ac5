// Reads the marks that class-transformer's decorators leave on a class. The package does not document their storage,
// but @nestjs/mapped-types reads it too. CommonJS in both builds: it loads on first use, and bundlers accept a missing
// package inside `try`.

interface Conditions {
  readonly name?: string;
  readonly groups?: string[];
  readonly since?: number;
  readonly until?: number;
}

interface Transform {
  readonly options?: Conditions;
  transformFn(params: object): unknown;
}

interface Storage {
  getStrategy(type: unknown): string;
  getExposedProperties(type: unknown, direction: number): string[];
  getExcludedProperties(type: unknown, direction: number): string[];
  findExposeMetadata(type: unknown, field: string): { options?: Conditions };
  findTypeMetadata(type: unknown, field: string): { typeFunction?(options: object): unknown } | undefined;
  findTransformMetadatas(type: unknown, field: string, direction: number): Transform[];
}

/** What a class's decorators say of how its instances are sent. */
export interface Marks {
  /** The fields and getters that have `@Expose()`, with its options. */
  readonly exposed: Map<string, Conditions>;
  isExcluded(field: string): boolean;
  transformsOf(field: string): Transform[];
  /** The class that `@Type()` gives the field. Its marks apply even to a plain object there. */
  typeOf(instance: object, field: string): unknown;
}

export const TO_PLAIN = 1;

let storage: Storage | 'absent' | 'hidden' | undefined;

function load(): NonNullable<typeof storage> {
  let found: typeof storage = 'absent';
  try {
    const transformer = require('class-transformer');
    found = 'hidden';
    const candidate: Storage = require('class-transformer/cjs/storage').defaultMetadataStorage;
    // A bundler can take the package from another of its builds, and this storage then stays empty.
    class Probe {}
    transformer.Exclude()(Probe);
    if (candidate.getStrategy(Probe) === 'excludeAll') found = candidate;
  } catch {
    // Without the package no class has marks. Without its storage, any may have.
  }
  return found;
}

/** Gives `'hidden'` where the class may have marks that cannot be read. */
export function marksOf(type: unknown): Marks | 'hidden' | undefined {
  const found = (storage ??= load());
  if (typeof found === 'string') return found === 'hidden' ? found : undefined;
  const names = found.getExposedProperties(type, TO_PLAIN);
  const exposed = new Map(names.map((name) => [name, found.findExposeMetadata(type, name).options ?? {}]));
  const excluded = found.getExcludedProperties(type, TO_PLAIN);
  const excludesAll = found.getStrategy(type) === 'excludeAll';
  return {
    exposed,
    isExcluded: (field) => excluded.includes(field) || (excludesAll && !exposed.has(field)),
    transformsOf: (field) => found.findTransformMetadatas(type, field, TO_PLAIN),
    typeOf: (object, property) =>
      found.findTypeMetadata(type, property)?.typeFunction?.({ newObject: {}, object, property }),
  };
}

// CommonJS in both builds: it loads on first use, and bundlers accept a missing package inside `try`.

interface Transformer {
  Exclude(): (type: unknown) => void;
  instanceToPlain(instance: object, options: object): Record<string, unknown>;
}

/** Where its decorators leave their marks. It does not document this, but @nestjs/mapped-types reads it too. */
interface Marks {
  getStrategy(type: unknown): string;
  getExposedMetadatas(type: unknown): unknown[];
  getExcludedMetadatas(type: unknown): unknown[];
  findTypeMetadata(type: unknown, field: string): unknown;
  findTransformMetadatas(type: unknown, field: string, direction: number): unknown[];
}

const TO_PLAIN = 1;

let loaded: { transformer?: Transformer; marks?: Marks } | undefined;

function load(): NonNullable<typeof loaded> {
  if (loaded) return loaded;
  loaded = {};
  try {
    const transformer: Transformer = (loaded.transformer = require('class-transformer'));
    const marks: Marks = require('class-transformer/cjs/storage').defaultMetadataStorage;
    // A bundler can take the package from another of its builds, and this storage then stays empty.
    class Probe {}
    transformer.Exclude()(Probe);
    if (isMarked(new Probe(), marks)) loaded.marks = marks;
  } catch {
    // Without the package no class has marks. Without its storage, any may have.
  }
  return loaded;
}

/**
 * What `ClassSerializerInterceptor` would show of an instance, if its class has a say in that. Others are left
 * alone, since class-transformer calls the functions in their fields and flattens their maps.
 */
export function shownFields(instance: object): Record<string, unknown> | undefined {
  const { transformer, marks } = load();
  if (marks && !isMarked(instance, marks)) return undefined;
  return transformer?.instanceToPlain(instance, { enableCircularCheck: true });
}

function isMarked(instance: object, marks: Marks): boolean {
  const type = instance.constructor;
  return (
    marks.getStrategy(type) !== 'none' ||
    marks.getExposedMetadatas(type).length + marks.getExcludedMetadatas(type).length > 0 ||
    Object.keys(instance).some(
      (field) =>
        marks.findTypeMetadata(type, field) || marks.findTransformMetadatas(type, field, TO_PLAIN).length > 0,
    )
  );
}

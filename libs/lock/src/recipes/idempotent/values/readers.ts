// The parts of an application that read an instance's members rather than its JSON, and so can tell it from its copy.
// A service cannot know which route or resolver will get its result, so each of them counts for every result.
import type { LockManager } from '../../../core/lock-manager.js';

/** The options of a `ClassSerializerInterceptor`, or of one route's `@SerializeOptions()`, that matter here. */
export interface SerializerOptions {
  readonly type?: abstract new (...args: never[]) => unknown;
  readonly ignoreDecorators?: boolean;
  readonly transformerPackage?: unknown;
}

export interface Readers {
  /** Empty if the application has no `ClassSerializerInterceptor`. */
  readonly serializers: readonly SerializerOptions[];
  isGraphqlField(name: string): boolean;
}

export const NO_READERS: Readers = { serializers: [], isGraphqlField: () => false };

/** The decorators and the module may come from different builds of this package. */
const READERS = Symbol.for('nestjs-locked.readers');

export function setReaders(manager: LockManager, readers: Readers): void {
  Reflect.set(manager, READERS, readers);
}

export function readersOf(manager: LockManager): Readers {
  return (Reflect.get(manager, READERS) as Readers | undefined) ?? NO_READERS;
}

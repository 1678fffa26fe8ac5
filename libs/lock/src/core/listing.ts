import { LockError, LockUnavailableError } from './errors.js';

const PAGE = 64;

/** Passes on a store's scan for `text`, which fails as any other call does if the store cannot be reached. */
export async function* scanned<T>(text: string, scan: AsyncIterable<T> | Iterable<T>): AsyncIterable<T> {
  try {
    yield* scan;
  } catch (error) {
    throw error instanceof LockError ? error : new LockUnavailableError(text, error);
  }
}

/** Gives what `inspect` finds for each name. It asks for a page of them at a time, so that they share a round trip. */
export async function* inspected<Name, T>(
  names: AsyncIterable<Name>,
  inspect: (name: Name) => Promise<T | undefined>,
): AsyncIterable<T> {
  const page: Name[] = [];
  const inspectPage = async (): Promise<T[]> => {
    const all: (T | undefined)[] = await Promise.all(page.splice(0).map(inspect));
    return all.filter((found) => found !== undefined);
  };
  for await (const name of names) if (page.push(name) === PAGE) yield* await inspectPage();
  yield* await inspectPage();
}

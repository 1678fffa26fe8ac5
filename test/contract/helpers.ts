import { once } from 'node:events';
import { inspect } from 'node:util';
import { type Lock, LockService, MemoryLockStore } from 'nestjs-locked';
import { sleep, until } from '../support/wait';

export { now, sleep, until } from '../support/wait';

export const range = (length: number) => Array.from({ length }, (_, index) => index);

export const FREE = { holders: [], waiting: 0, waiters: [] };

/** A service on the memory store, and its table of claims, which is otherwise private. */
export function openedUp(options = {}) {
  const store = new MemoryLockStore();
  const connect = jest.spyOn(store, 'connect');
  const locks = new LockService({ store, ...options });
  return { locks, table: connect.mock.calls[0][0] as any };
}

/** A promise that the test settles by hand. */
export function gate<T = void>() {
  let open: (value: T) => void;
  const opened = new Promise<T>((resolve) => (open = resolve));
  return { open, opened };
}

/** Gives the error with which a call fails. */
export function failureOf(call: PromiseLike<unknown>): Promise<any> {
  return Promise.resolve(call).then(
    (value) => Promise.reject(new Error(`Expected a failure, and got ${inspect(value)}`)),
    (error) => error,
  );
}

/** Resolves when the lock's signal has fired. */
export async function told({ signal }: Lock) {
  if (!signal.aborted) await once(signal, 'abort');
}

export const queued = (locks: LockService, key: string, count: number) =>
  until(async () => (await locks.inspect(key)).waiting === count, `${count} waiters on ${key}`);

/** For a claim that gave up, whose withdrawal its caller does not wait for. */
export const freed = (locks: LockService, key: string) =>
  until(
    async () => {
      const { holders, waiting } = await locks.inspect(key);
      return holders.length + waiting === 0;
    },
    `${key} to be free`,
    // Less than the default lease, so a claim that was merely left to expire fails.
    6000,
  );

export const holderIds = async (locks: LockService, key: string) =>
  (await locks.inspect(key)).holders.map(({ id }) => id);

export async function listed(locks: LockService, prefix?: string) {
  const all = [];
  for await (const lock of locks.list(prefix)) all.push(lock);
  return all;
}

/** Work that counts how many calls are inside it at once. */
export function room(stay = 2) {
  const seen = {
    inside: 0,
    most: 0,
    visits: 0,
    async visit() {
      seen.most = Math.max(seen.most, ++seen.inside);
      await sleep(stay);
      seen.inside--;
      seen.visits++;
    },
  };
  return seen;
}

export function expectGrowing(tokens: number[]) {
  expect(tokens.length).toBeGreaterThan(1);
  expect(tokens.filter((token) => !Number.isSafeInteger(token) || token <= 0)).toEqual([]);
  expect(tokens).toEqual([...new Set(tokens)].sort((one, other) => one - other));
}

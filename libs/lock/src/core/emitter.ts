// A listener inherits the async context of the transaction that emitted its event, which need not wait for it. If it
// joined that transaction's lock, it would read the old rows while the commit is on its way.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { HeldLock } from './held-lock.js';
import type { Transaction } from './transaction.js';

/** What was open and held where an event was emitted. */
export interface Emitter {
  readonly transactions: readonly Transaction[];
  readonly locks: readonly HeldLock[];
}

const context = new AsyncLocalStorage<Promise<Emitter | undefined>>();

/** Runs a listener of `emitter`. Whether that awaits the listener shows only once the listener has begun. */
export function listenTo<T>(emitter: Emitter, isAwaited: Promise<boolean>, listen: () => T): T {
  const earlier = unwaitingEmitter();
  return context.run(
    isAwaited.then((awaited) => (awaited ? earlier : emitter)),
    listen,
  );
}

/** The nearest emitter that does not wait for the calling code. */
export function unwaitingEmitter(): Promise<Emitter | undefined> | undefined {
  return context.getStore();
}

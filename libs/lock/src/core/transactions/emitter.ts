// A listener inherits the async context of the code that emitted its event, which need not wait for it. If it joined
// that code's lock, it would run beside the holder, or read the old rows while the commit is on its way.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { HeldLock } from '../holding/held-lock.js';
import type { Transaction } from './transaction.js';

/** What was open and held where an event was emitted. */
export interface Emitter {
  readonly transactions: readonly Transaction[];
  readonly locks: readonly HeldLock[];
  /** When its listener may join its locks: 0 if it awaits the listener, and `Infinity` if it cannot. */
  readonly joinsFrom: number;
}

const context = new AsyncLocalStorage<Promise<Emitter>>();

/** Runs a listener. Whether its emitter waits for it shows only once it has begun. */
export function listenTo<T>(emitter: Promise<Emitter>, listen: () => T): T {
  const earlier = currentEmitter();
  // What a listener may not join, the listeners that it awaits may not join either.
  const strictest = Promise.all([emitter, earlier]).then(([own, outer]) =>
    outer && outer.joinsFrom > own.joinsFrom ? outer : own,
  );
  return context.run(strictest, listen);
}

export function currentEmitter(): Promise<Emitter> | undefined {
  return context.getStore();
}

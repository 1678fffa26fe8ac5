// Tells a listener that its emitter awaits, which may join the emitter's locks, from one that must queue for them
// (see core/transactions/emitter.ts).
import { setImmediate } from 'node:timers/promises';
import { now } from '../../core/time/clock.js';
import { type Emitter, listenTo } from '../../core/transactions/emitter.js';
import type { LockManager } from '../../core/lock-manager.js';

/** How long a listener waits for the commit if it may be awaited unseen, as after `return events.emitAsync()`. */
const WAIT_IN_DOUBT = 1000;

/** The frame through which @nestjs/event-emitter calls every listener. */
const NESTS_WRAPPER = /wrapFunctionInTryCatchBlocks|event-subscribers\.loader/;

/** The `EventBus` of @nestjs/cqrs. Its handlers and sagas start inside its publisher's `publish`. */
export interface EventBus {
  publisher: { publish(...args: unknown[]): unknown };
  registerSagas: unknown;
}

export function watchEventBus(manager: LockManager, bus: EventBus): void {
  const { publisher } = bus;
  // A publisher of the application's own is left alone. It usually sends its events out of the process.
  if (publisher.constructor.name !== 'DefaultPubSub') return;
  const publish = (...args: unknown[]): unknown => runListener(manager, () => publisher.publish(...args));
  bus.publisher = Object.assign(Object.create(publisher) as object, { publish });
}

export function runListener(manager: LockManager | undefined, listen: () => unknown): unknown {
  const transactions = manager?.transactions.open() ?? [];
  const locks = manager?.heldLocks() ?? [];
  if (transactions.length + locks.length === 0) return listen();
  let tell!: (joinsFrom: number) => void;
  const emitter = new Promise<Emitter>((resolve) => {
    tell = (joinsFrom) => resolve({ transactions, locks, joinsFrom });
  });
  let result: unknown;
  try {
    result = listenTo(emitter, listen);
    return result instanceof Promise ? tellWhenToJoin(result, tell) : result;
  } finally {
    if (!(result instanceof Promise)) tell(Infinity);
  }
}

/** Only the async stack trace shows which functions await a promise. */
async function tellWhenToJoin(result: Promise<unknown>, tell: (joinsFrom: number) => void): Promise<unknown> {
  // By the next turn, the emitter has begun to wait, if it ever does.
  const hasEnded = await Promise.race([Promise.allSettled([result]), setImmediate(false)]);
  const [, , ...all] = new Error().stack?.split('\n') ?? [];
  // Node's own frames show whenever another callback runs in the same turn, and none of them awaits anything.
  const frames = all.filter((frame) => !frame.includes('node:internal'));
  const callers = frames.filter((frame) => !NESTS_WRAPPER.test(frame));
  // `emit` drops what Nest's wrapper returns, and `emitAsync` gives it to `Promise.all`.
  if (hasEnded || (callers.length === 0 && frames.length > 0)) tell(Infinity);
  else tell(callers.every((frame) => frame.includes('Promise.all')) ? now() + WAIT_IN_DOUBT : 0);
  return result;
}

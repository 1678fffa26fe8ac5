// Tells a listener that its transaction awaits, which may join that transaction's locks, from one that must wait for
// the commit (see core/emitter.ts).
import { setImmediate } from 'node:timers/promises';
import { listenTo } from '../../core/emitter.js';
import type { LockManager } from '../../core/lock-manager.js';

/**
 * `emitAsync` waits for its listeners in `Promise.all`, and a frame below that is a caller that awaits `emitAsync`.
 * Only the async stack trace shows this. Where it shows nothing, the listener waits for the commit, which is safe.
 */
const AWAITED = /Promise\.all \(index \d+\)\n/;

export function runListener(manager: LockManager | undefined, listen: () => unknown): unknown {
  const transactions = manager?.transactions.open();
  if (!manager || !transactions?.length) return listen();
  let tell!: (awaited: boolean) => void;
  const isAwaited = new Promise<boolean>((resolve) => (tell = resolve));
  const result = listenTo({ transactions, locks: manager.heldLocks() }, isAwaited, listen);
  if (result instanceof Promise) return tellIfAwaited(result, tell);
  tell(false);
  return result;
}

async function tellIfAwaited(result: Promise<unknown>, tell: (awaited: boolean) => void): Promise<unknown> {
  // By the next turn, the emitter has begun to wait, if it ever does.
  const hasEnded = await Promise.race([Promise.allSettled([result]), setImmediate(false)]);
  tell(!hasEnded && AWAITED.test(new Error().stack ?? ''));
  return result;
}

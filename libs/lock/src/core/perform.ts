import { within } from './chain.js';
import { LockLostError } from './errors.js';
import type { Hold } from './hold.js';
import type { LockedWork } from './lock.js';

/** Runs `work` under `hold`, releases it, and only then settles. The work's own error wins over a loss. */
export function perform<T>(
  hold: Hold,
  work: LockedWork<T>,
  resolve: (result: T) => void,
  reject: (error: unknown) => void,
): void {
  const failed = (error: unknown): void => hold.end(() => reject(error));
  const finished = (result: T): void =>
    hold.end(() =>
      hold.loss ? reject(new LockLostError(hold.loss.key, hold.loss.cause, result)) : resolve(result),
    );
  try {
    Promise.resolve(within(hold, work, hold)).then(finished, failed);
  } catch (error) {
    failed(error);
  }
}

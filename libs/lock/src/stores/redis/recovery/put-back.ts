import { now, orAfter, sleep } from '../../../core/time/clock.js';
import { QUIET_MIN, RETRY_SOON } from '../../../core/time/time-limits.js';

/** Sends what a server has lost until it answers. Gives that answer, or nothing once it is no longer `wanted`. */
export async function putBack<T extends { readonly status: string }>(
  wanted: () => boolean,
  send: () => Promise<T>,
): Promise<T | undefined> {
  while (wanted()) {
    const reply = await send();
    if (reply.status !== 'unavailable') return reply;
    await sleep(RETRY_SOON);
  }
  return undefined;
}

/**
 * Waits for `tasks`, but only while they make progress, so that a dead shard does not hold up the others' recovery.
 * `progressAt` gives the last time at which one of them got further without ending.
 */
export async function whileProgressing(
  tasks: Promise<unknown>[],
  progressAt = (): number => 0,
): Promise<void> {
  let lastEnded = now();
  const all = Promise.all(tasks.map((task) => task.then(() => (lastEnded = now()))));
  const patience = (): number => Math.max(lastEnded, progressAt()) + QUIET_MIN - now();
  while (patience() > 0) if (await orAfter<unknown>(all, patience(), false)) return;
}

import type { LockCall } from '../claims/acquire.js';
import { Alarm } from '../time/clock.js';
import { LockLostError } from '../errors.js';
import type { HeldLock } from './held-lock.js';
import { isStream, lockedStream, type RunLocked, type Stream } from './streams.js';
import { SUBSCRIBER_WAIT } from '../time/time-limits.js';

export type Work<T> = (lock: HeldLock) => T | PromiseLike<T>;

/**
 * Takes the lock, unless it is `held` already, runs `work` under it, releases it, and only then settles.
 * The work's own error wins over a loss.
 */
export async function runWork<T>(call: LockCall, work: Work<T>, held?: HeldLock): Promise<T> {
  let lock: HeldLock;
  try {
    lock = held ?? call.enter(await call.takeKeys());
  } catch (error) {
    throw await call.giveUp(error);
  }
  let result: T;
  try {
    // Resolved inside the context, since some thenables, such as database queries, start when `then` is called.
    result = await lock.within(() => Promise.resolve(work(lock)));
    if (isStream(result)) return keepForSubscriber(call, lock, result) as T;
  } catch (error) {
    await lock.release();
    throw error;
  }
  await lock.release();
  if (lock.loss) throw new LockLostError(lock.loss.key, lock.loss.cause, result);
  return result;
}

/** The first subscriber gets the lock that is held already, if it comes soon. Any other takes it anew. */
function keepForSubscriber(call: LockCall, lock: HeldLock, stream: Stream): Stream {
  const unclaimed = new Alarm(() => {
    // Work behind the stream may have begun without a subscriber.
    lock.interrupt(new LockLostError(lock.key, new Error('nobody subscribed to its stream in time')));
    void lock.release();
  }).in(SUBSCRIBER_WAIT);
  const run: RunLocked = (work, cancellation) => {
    const kept = unclaimed.due < Infinity && !lock.released;
    unclaimed.clear();
    return kept ? runWork(call, work, lock) : runWork(call.again(cancellation), work);
  };
  const { freesOnUnsubscribe, settings } = call.request;
  return lockedStream(stream, run, freesOnUnsubscribe ? 0 : settings.ttl);
}

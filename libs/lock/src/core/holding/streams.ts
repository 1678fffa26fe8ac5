// Results that do their work later, when they are subscribed to or iterated.
import { isGeneratorObject } from 'node:util/types';
import { isObservable, Observable, type Subscriber } from 'rxjs';
import { type Cancellation, fromSubscription } from '../time/cancellation.js';
import { Alarm } from '../time/clock.js';
import { LockLostError } from '../errors.js';
import type { HeldLock } from './held-lock.js';

/** Runs `work` under the lock that the stream belongs to. */
export type RunLocked = (
  work: (lock: HeldLock) => Promise<void>,
  cancellation?: Cancellation,
) => Promise<void>;

export type Stream = Observable<unknown> | AsyncGenerator;

export function isStream(result: unknown): result is Stream {
  if (typeof result !== 'object' || result === null) return false;
  if (!isGeneratorObject(result)) return isObservable(result);
  if (Symbol.asyncIterator in result) return true;
  throw new TypeError(
    'nestjs-locked: a generator cannot wait for a lock; use an async generator or an array',
  );
}

/** The same stream, run under the lock. `linger` is how long the lock may outlast the subscriber. */
export function lockedStream(source: Stream, run: RunLocked, linger: number): Stream {
  if (!isObservable(source)) return lockedGenerator(source, run);
  return new Observable((subscriber) => {
    run((lock) => follow(source, lock, linger, subscriber), fromSubscription(subscriber)).then(
      () => subscriber.complete(),
      (error: unknown) => subscriber.error(error),
    );
  });
}

/** Runs a stream that has no subscriber, until it ends or the lock's signal fires. */
export async function exhaust(source: Stream, lock: HeldLock, linger: number): Promise<void> {
  if (isObservable(source)) return follow(source, lock, linger);
  while (!lock.signal.aborted) if ((await source.next()).done) return;
  await source.return(undefined);
}

/**
 * Subscribes until the source ends or is no longer wanted. Unsubscribing does not stop a promise behind it,
 * so the subscription then lasts until the next value, for at most `linger`.
 */
function follow(
  source: Observable<unknown>,
  lock: HeldLock,
  linger: number,
  subscriber?: Subscriber<unknown>,
): Promise<void> {
  return new Promise<void>((resolve, reject) => {
    const { signal } = lock;
    signal.throwIfAborted();
    // The signal closes whatever the source has left open, such as a request, before the next holder enters.
    const interrupt = (): void =>
      lock.interrupt(new LockLostError(lock.key, new Error('its stream was unsubscribed')));
    if (subscriber?.closed) {
      interrupt();
      return resolve();
    }
    // Made by hand, so that a source which emits as it is subscribed to can be stopped too.
    let inner!: Subscriber<unknown>;
    const stop = (): void => {
      if (inner.closed) return;
      lock.within(() => inner.unsubscribe());
      interrupt();
    };
    const timeout = new Alarm(stop);
    const leave = (): void => {
      if (lock.loss || linger === 0) stop();
      else if (!inner.closed && timeout.due === Infinity) timeout.in(linger);
    };
    new Observable((created) => void (inner = created)).subscribe({
      next(value) {
        subscriber?.next(value);
        if (subscriber?.closed || signal.aborted) stop();
      },
      error: reject,
    });
    inner.add(() => {
      timeout.clear();
      resolve();
    });
    signal.addEventListener('abort', leave);
    subscriber?.add(leave);
    source.subscribe(inner);
  });
}

async function* lockedGenerator(source: AsyncGenerator, run: RunLocked): AsyncGenerator {
  let finish!: (outcome?: Promise<never>) => void;
  let running!: Promise<void>;
  const lock = await new Promise<HeldLock>((entered, refused) => {
    running = run((held) => {
      entered(held);
      return new Promise((resolve) => (finish = resolve));
    });
    running.catch(refused);
  });
  try {
    while (!lock.signal.aborted) {
      const step = await lock.within(() => source.next());
      if (step.done) return step.value;
      yield step.value;
    }
  } catch (error) {
    finish(Promise.reject(error));
  } finally {
    // The source cleans up under the lock. Then `running` gives its error, or the loss.
    await lock.within(() => source.return(undefined)).finally(() => finish());
    await running;
  }
}

import {
  from,
  isObservable,
  lastValueFrom,
  mergeMap,
  Observable,
  observable,
  of,
  type Subscription,
} from 'rxjs';
import type { Cancellation } from '../core/cancellation.js';
import { within } from '../core/chain.js';
import type { Hold } from '../core/hold.js';
import type { Locker } from '../core/locker.js';
import { Alarm } from '../core/timed.js';
import { metadataOf, type Site } from './metadata.js';

/** How long a stream that came out of a promise keeps its lock for a subscriber. */
const SUBSCRIBER_WAIT = 100;

const UNSUBSCRIBED = 'The subscriber left before the lock was granted';

/** What lets a promise pass for the stream that it gives. */
const STREAM_METHODS = Object.fromEntries(
  ['pipe', 'subscribe', 'forEach', observable].map((name) => [
    name,
    function (this: Promise<unknown>, ...args: unknown[]): unknown {
      const stream = flat(this.then());
      return Reflect.apply(Reflect.get(stream, name) as () => unknown, stream, args);
    },
  ]),
);

/** What a caller expects back from the method. `'either'`: its declaration does not say. */
export type Returns = 'promise' | 'stream' | 'either';

export function returnsOf(site: Site): Returns {
  const declared = Reflect.getMetadata('design:returntype', site.prototype, site.name) as
    { prototype?: object } | undefined;
  if (declared === Promise) return 'promise';
  return declared?.prototype && 'subscribe' in declared.prototype ? 'stream' : 'either';
}

export function isEventStream(site: Site): boolean {
  return Boolean(metadataOf(site, '__sse__'));
}

/** Gives the result of `start` in the form that the method's callers expect. */
export function deliver(returns: Returns, start: (subscription?: Cancellation) => Promise<unknown>): unknown {
  if (returns === 'promise') return start();
  if (returns === 'stream') {
    return new Observable((subscriber) => flat(start(unsubscribed(subscriber))).subscribe(subscriber));
  }
  // Whether it is a stream shows only once the method has run, so the result serves as both.
  return Object.assign(start(), STREAM_METHODS);
}

function flat(result: Promise<unknown>): Observable<unknown> {
  return from(result).pipe(mergeMap((value) => (isObservable(value) ? value : of(value))));
}

/** Ends a wait when its subscriber leaves. */
function unsubscribed(subscription: Subscription): Cancellation {
  return {
    throwIfCancelled() {
      if (subscription.closed) throw new Error(UNSUBSCRIBED);
    },
    watch(cancel) {
      const teardown = (): void => cancel(new Error(UNSUBSCRIBED));
      subscription.add(teardown);
      return () => subscription.remove(teardown);
    },
  };
}

/** Runs a stream to its end, for a caller that wants one answer and must not be able to cut the work short. */
export function drained(result: unknown): unknown {
  if (result instanceof Promise)
    return result.then((value) => (isObservable(value) ? drained(value) : value));
  return isObservable(result) ? lastValueFrom(result, { defaultValue: undefined }) : result;
}

/**
 * Stretches `held` over the first subscription to `source`. If none comes soon the lock is released,
 * and any later subscription takes it anew.
 */
export function spanned(
  locker: Locker,
  source: Observable<unknown>,
  held: Hold,
  acquire: (subscription: Cancellation) => Promise<Hold>,
): Observable<unknown> {
  let spare: Hold | undefined = held;
  const unused = new Alarm(() => {
    void spare?.release();
    spare = undefined;
  }).in(SUBSCRIBER_WAIT);

  return new Observable((subscriber) => {
    const follow = (hold: Hold): Promise<void> =>
      new Promise((resolve, reject) => {
        const { signal } = hold;
        signal.throwIfAborted();
        if (subscriber.closed) return resolve();
        const inner = source.subscribe({
          next: (value) => subscriber.next(value),
          error: reject,
          complete: resolve,
        });
        const stop = (): void => {
          inner.unsubscribe();
          resolve();
        };
        signal.addEventListener('abort', stop);
        subscriber.add(() => within(hold, stop, undefined));
      });
    const taken = spare ? Promise.resolve(spare) : acquire(unsubscribed(subscriber));
    spare = undefined;
    unused.sleep();
    taken
      .then((hold) => locker.run(hold, () => follow(hold)))
      .then(
        () => subscriber.complete(),
        (error: unknown) => subscriber.error(error),
      );
  });
}

import { from, isObservable, lastValueFrom, mergeMap, Observable, observable, of } from 'rxjs';
import { type Cancellation, fromSubscription } from '../../core/time/cancellation.js';
import type { DecoratedMethod } from './policy.js';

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

const declared = new WeakMap<DecoratedMethod, Returns>();

export function returnsOf(method: DecoratedMethod): Returns {
  if (!declared.has(method)) declared.set(method, declaredResult(method));
  return declared.get(method)!;
}

function declaredResult({ prototype, name }: DecoratedMethod): Returns {
  const type = Reflect.getMetadata('design:returntype', prototype, name) as
    { prototype?: object } | undefined;
  if (type === Promise) return 'promise';
  return type?.prototype && 'subscribe' in type.prototype ? 'stream' : 'either';
}

/** Gives the result of `start` in the form that the method's callers expect. */
export function deliver(returns: Returns, start: (subscription?: Cancellation) => Promise<unknown>): unknown {
  if (returns === 'promise') return start();
  if (returns === 'stream') {
    return new Observable((subscriber) => flat(start(fromSubscription(subscriber))).subscribe(subscriber));
  }
  // Whether it is a stream shows only once the method has run, so the result serves as both.
  return alsoStream(start());
}

export function alsoStream(result: Promise<unknown>): Promise<unknown> {
  return Object.assign(result, STREAM_METHODS);
}

function flat(result: Promise<unknown>): Observable<unknown> {
  return from(result).pipe(mergeMap((value) => (isObservable(value) ? value : of(value))));
}

/** Runs a stream to its end, for a caller that wants one answer and must not be able to cut the work short. */
export async function drained(result: unknown): Promise<unknown> {
  const value = await result;
  return isObservable(value) ? lastValueFrom(value, { defaultValue: undefined }) : value;
}

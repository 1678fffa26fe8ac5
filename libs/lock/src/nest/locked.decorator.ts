import { isObservable, type Observable } from 'rxjs';
import type { LockRequest } from '../core/acquisition.js';
import type { Cancellation } from '../core/cancellation.js';
import { within } from '../core/chain.js';
import { LockBusyError } from '../core/errors.js';
import type { Hold } from '../core/hold.js';
import type { Locker } from '../core/locker.js';
import { type LockOptions, OPTION_NAMES, settle } from '../core/options.js';
import { choice } from '../core/values.js';
import { decorate, lockerOf, planner, type Wrapping } from './decorate.js';
import { HttpCall } from './http-call.js';
import { compileKeys, type KeySource } from './key-template.js';
import type { Site } from './metadata.js';
import { drained, isEventStream, spanned } from './streams.js';
import { BUSY, UNAVAILABLE } from './swagger.js';

/** The options of `@Locked`. */
export interface LockedOptions<Args extends unknown[] = never[]> extends LockOptions {
  /** When the lock is busy: throw (the default), return `undefined`, or return what the function gives. */
  onBusy?: 'throw' | 'skip' | ((error: LockBusyError, ...args: Args) => unknown);
}

/** What a decorated method returns. It cannot be synchronous, since it has to wait for Redis. */
export type AsyncResult = PromiseLike<unknown> | Observable<unknown>;

/** Compiles only on an asynchronous method whose arguments fit `Args`. */
export type AsyncMethodDecorator<Args extends unknown[]> = <Method extends (...args: never[]) => AsyncResult>(
  target: object,
  name: string | symbol,
  // Optional, or `applyDecorators` would not take it.
  descriptor?: TypedPropertyDescriptor<Method> &
    (((...args: Args) => void) extends (...args: Parameters<Method>) => void
      ? unknown
      : 'the parameters of the key or onBusy function do not fit this method'),
) => void;

/**
 * Runs the method one call at a time for each key, across all instances.
 *
 * @param key A key, a template such as `'order:{param.id}'` or `'user:{0.id}'`, an array of those,
 *   or a function of the method's arguments.
 */
export function Locked<Args extends unknown[] = []>(
  key: KeySource<Args>,
  options?: LockedOptions<Args>,
): AsyncMethodDecorator<Args> {
  return decorate('Locked', (site) => wrap(site, key, options as LockedOptions<unknown[]> | undefined));
}

function wrap(site: Site, key: unknown, options: LockedOptions<unknown[]> | undefined): Wrapping {
  const prepare = planner(site, (locker) => {
    const settings = settle(locker.defaults, options, [...OPTION_NAMES, 'onBusy']);
    locker.check(settings);
    return {
      settings,
      keys: compileKeys(key, site),
      onBusy: busyHandler(options?.onBusy),
      events: isEventStream(site),
    };
  });

  async function call(instance: object, args: unknown[], caller: Cancellation | undefined): Promise<unknown> {
    const locker = lockerOf(instance, site);
    const { settings, keys, onBusy, events } = prepare(locker);
    const request = { keys: keys(args), settings, label: site.label, cancellation: caller };
    let hold: Hold;
    try {
      hold = await locker.acquire(request);
    } catch (error) {
      if (onBusy && error instanceof LockBusyError) return onBusy(error, ...args);
      throw error;
    }
    const work = (): unknown => site.original.apply(instance, args);
    if (caller instanceof HttpCall && !events) return await locker.run(hold, () => drained(work()));
    return await runOrStream(locker, hold, request, work);
  }

  const throws = (options?.onBusy ?? 'throw') === 'throw';
  return { prepare, call, responses: throws ? { ...BUSY, ...UNAVAILABLE } : UNAVAILABLE };
}

async function runOrStream(
  locker: Locker,
  hold: Hold,
  request: LockRequest,
  work: () => unknown,
): Promise<unknown> {
  let result: unknown;
  try {
    result = await within(hold, work, undefined);
  } catch (error) {
    await hold.release();
    throw error;
  }
  if (isObservable(result))
    return spanned(locker, result, hold, (cancellation) => locker.acquire({ ...request, cancellation }));
  return await locker.run(hold, () => result);
}

function busyHandler(
  onBusy: LockedOptions<unknown[]>['onBusy'],
): ((error: LockBusyError, ...args: unknown[]) => unknown) | undefined {
  if (typeof onBusy === 'function') return onBusy;
  return choice('onBusy', onBusy ?? 'throw', ['throw', 'skip']) === 'skip' ? () => undefined : undefined;
}

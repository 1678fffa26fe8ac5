import type { Observable } from 'rxjs';
import { LockBusyError } from '../../core/errors.js';
import { labelOf, type LockOptions, OPTION_NAMES, resolveSettings } from '../../core/options.js';
import { choice } from '../../core/values.js';
import { decorate, type Prepare, type Wrapper } from './decorate.js';
import { compileKeys, type KeySource, readsRequest } from '../keys/key-template.js';
import { isEventStream } from '../nest-metadata.js';
import { isQueueWorker, requeuing } from '../jobs/queue-worker.js';
import { drained } from './return-value.js';
import { handlerOf } from './rules.js';
import { BUSY, UNAVAILABLE } from '../swagger.js';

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
  const responses = (options?.onBusy ?? 'throw') === 'throw' ? { ...BUSY, ...UNAVAILABLE } : UNAVAILABLE;
  const prepare: Prepare = (manager, method) => {
    // A job that waited for its lock would keep a worker's slot from the other jobs.
    const defaults = isQueueWorker(method) ? { ...manager.defaults, wait: 0 } : manager.defaults;
    const settings = resolveSettings(defaults, options, [...OPTION_NAMES, 'onBusy']);
    manager.check(settings);
    const label = labelOf(options, method.label);
    const keysOf = compileKeys(key, method);
    const onBusy = busyHandler((options as LockedOptions<unknown[]> | undefined)?.onBusy);
    const events = isEventStream(handlerOf(method));

    const wrapper: Wrapper = async (call) => {
      const { args, http, cancellation, proceed } = call;
      const request = {
        keys: keysOf(call),
        settings,
        label,
        cancellation,
        freesOnUnsubscribe: events,
      };
      let started = false;
      try {
        return await manager.run(request, () => {
          started = true;
          return http && !events ? drained(proceed()) : proceed();
        });
      } catch (error) {
        if (onBusy && !started && error instanceof LockBusyError) return onBusy(error, ...args);
        throw error;
      }
    };
    return requeuing(manager, method, wrapper, options?.onBusy == null);
  };
  return decorate('Locked', responses, prepare, { needsRequest: readsRequest(key) });
}

function busyHandler(
  onBusy: LockedOptions<unknown[]>['onBusy'],
): ((error: LockBusyError, ...args: unknown[]) => unknown) | undefined {
  if (typeof onBusy === 'function') return onBusy;
  return choice('onBusy', onBusy ?? 'throw', ['throw', 'skip']) === 'skip' ? () => undefined : undefined;
}

import type { Observable } from 'rxjs';
import { LockBusyError, LockLostError } from '../../core/errors.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { isWriter, labelOf, type LockOptions, OPTION_NAMES, resolveSettings } from '../../core/options.js';
import { choice, count } from '../../core/values.js';
import { defaultWait } from '../jobs/listeners.js';
import { compileKeys, type KeySource } from '../keys/key-template.js';
import { type LimitSource, varyingLimit } from '../keys/limit-source.js';
import { answersItself, isEventStream } from '../nest-metadata.js';
import { holdWhileStreaming } from '../request/streamed-response.js';
import { BUSY, UNAVAILABLE } from '../swagger.js';
import { decorate } from './decorate.js';
import type { Call, HostedMethod, Step } from './policy.js';
import { drained } from './return-value.js';

/** The options of `@Locked`. */
export interface LockedOptions<Args extends unknown[] = never[]> extends Omit<LockOptions, 'limit'> {
  /** Admits this many holders at once: a number, a placeholder, or a function of the method's arguments. Default 1. */
  limit?: LimitSource<Args>;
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
  return decorate({
    name: 'Locked',
    prepare: (manager, method) => locking(manager, method, key, options as LockedOptions<unknown[]>),
    responses: (options?.onBusy ?? 'throw') === 'throw' ? { ...BUSY, ...UNAVAILABLE } : UNAVAILABLE,
    awaitsCommit: true,
  });
}

function locking(
  manager: LockManager,
  method: HostedMethod,
  key: unknown,
  options: LockedOptions<unknown[]> | undefined,
): Step {
  const defaults = { ...manager.defaults, wait: defaultWait(method, manager.defaults.wait) };
  const permits = varyingLimit(options?.limit, method, (value, name) => count(name, value));
  // Any number of permits will do for the checks at start-up.
  const fixed = (permits ? { ...options, limit: 2 } : options) as LockOptions | undefined;
  const settings = resolveSettings(defaults, fixed, [...OPTION_NAMES, 'onBusy']);
  manager.check(settings);
  const label = labelOf(options, method.label);
  const keysOf = compileKeys(key, method);
  const onBusy = busyHandler(options?.onBusy);
  const writes = isWriter(settings, options);
  const events = isEventStream(method.handler);
  const ownResponse = answersItself(method.prototype, method.name);

  return {
    async run(call, next) {
      const { args, http, cancellation, policy } = call;
      const request = {
        keys: keysOf(call),
        settings: permits ? { ...settings, limit: await permits.read(call) } : settings,
        label,
        cancellation,
        writes,
        policy,
        freesOnUnsubscribe: events,
      };
      let entered = false;
      let returned: Call['returned'];
      const work = async (lock: HeldLock): Promise<unknown> => {
        entered = true;
        const value = await (http && !events ? drained(next()) : next());
        returned = { value };
        if (http) holdWhileStreaming(lock, http, value, ownResponse);
        return value;
      };
      try {
        return await manager.run(request, work);
      } catch (error) {
        if (error instanceof LockLostError) call.returned ??= returned;
        if (entered || !(error instanceof LockBusyError)) throw error;
        if (onBusy) return onBusy(error, ...args);
        call.failsJob = options?.onBusy != null;
        throw error;
      }
    },
  };
}

function busyHandler(
  onBusy: LockedOptions<unknown[]>['onBusy'],
): ((error: LockBusyError, ...args: unknown[]) => unknown) | undefined {
  if (typeof onBusy === 'function') return onBusy;
  return choice('onBusy', onBusy ?? 'throw', ['throw', 'skip']) === 'skip' ? () => undefined : undefined;
}

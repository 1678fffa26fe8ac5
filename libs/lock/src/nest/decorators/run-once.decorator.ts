import { knownOptions } from '../../core/values.js';
import { periodicTurn, runNow, runOnce, type RunOnceOptions } from '../../recipes/jobs/run-once.js';
import { decorate, type Prepare } from './decorate.js';
import { arrive } from '../jobs/firing.js';
import { compileKey, type KeySource, readsRequest } from '../keys/key-template.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import { drained } from './return-value.js';
import { handlerOf } from './rules.js';
import { addEntry, isScheduled, refuseUnseenOverride } from '../jobs/schedule.js';
import { UNAVAILABLE } from '../swagger.js';

/**
 * Lets one instance run each tick of the method's `@Cron`, or run it once a period under `@Interval` or `per`.
 * Elsewhere the call gives `undefined`. A scheduled method that is called by hand runs, and uses up no tick.
 */
export function RunOnce<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options: Partial<RunOnceOptions> = {},
): AsyncMethodDecorator<Args> {
  const prepare: Prepare = (manager, method) => {
    manager.recipes('runOnce');
    knownOptions(options, ['per']);
    const scheduled = isScheduled(handlerOf(method));
    const given = options.per == null ? undefined : periodicTurn(options.per);
    if (!given && !scheduled)
      throw new TypeError('nestjs-locked: @RunOnce needs `per`, or @Cron or @Interval on the same method');
    const template = compileKey(key, method);

    return async (call) => {
      const key = template.fill(call);
      const { tick, start } = arrive(call.instance, method.name, call.args, key);
      if (!tick) refuseUnseenOverride(method);
      const work = (): Promise<unknown> => start(() => drained(call.proceed()));
      const job = { key, label: method.label, work };
      const turn = scheduled && !tick ? undefined : (given ?? tick?.turn);
      if (!turn) return runNow(manager, job);
      const result = await runOnce(manager, job, turn, tick?.nextAt);
      return result.ran ? result.value : undefined;
    };
  };
  const decorator = decorate('RunOnce', UNAVAILABLE, prepare, { needsRequest: readsRequest(key) });
  return (prototype, name, descriptor) => {
    decorator(prototype, name, descriptor);
    // By then a `@Cron` or `@Interval` above this decorator has been applied too, and no scheduler has read it yet.
    void Promise.resolve().then(() => addEntry(prototype, name));
  };
}

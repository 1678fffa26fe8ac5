import { knownOptions } from '../../core/values.js';
import { periodicTurn, runNow, runOnce, type RunOnceOptions } from '../../recipes/jobs/run-once.js';
import { decorate } from './decorate.js';
import { currentFiring } from '../jobs/firing.js';
import { compileKey, type KeySource } from '../keys/key-template.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import { drained } from './return-value.js';
import type { PolicySpec } from './policy.js';
import { addTickEntry, hasTickEntry, isScheduled, refuseUnseenOverride } from '../jobs/schedule.js';
import { UNAVAILABLE } from '../swagger.js';

/**
 * Lets one instance run each tick of the method's `@Cron`, or run it once a period under `@Interval` or `per`.
 * Elsewhere the call gives `undefined`. A scheduled method that is called by hand runs, and uses up no tick.
 */
export function RunOnce<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options: Partial<RunOnceOptions> = {},
): AsyncMethodDecorator<Args> {
  const prepare: PolicySpec['prepare'] = (manager, method) => {
    // Throws at start-up if the store is a quorum.
    manager.recipes('runOnce');
    knownOptions(options, ['per']);
    const scheduled = isScheduled(method.handler);
    const given = options.per == null ? undefined : periodicTurn(options.per);
    if (!given && !scheduled)
      throw new TypeError('nestjs-locked: @RunOnce needs `per`, or @Cron or @Interval on the same method');
    const template = compileKey(key, method);

    return {
      async run(call, next) {
        const key = template.fill(call);
        refuseUnseenOverride(method);
        const firing = hasTickEntry(method) ? currentFiring(call.instance, method) : undefined;
        const tick = firing?.tickFor(key);
        const proceed = (): Promise<unknown> => drained(next());
        const job = { key, label: method.label, work: () => firing?.start(key, proceed) ?? proceed() };
        const turn = scheduled && !tick ? undefined : (given ?? tick?.turn);
        if (!turn) return runNow(manager, job);
        const result = await runOnce(manager, job, turn, tick?.nextAt);
        return result.ran ? result.value : undefined;
      },
    };
  };
  const decorator = decorate({ name: 'RunOnce', prepare, responses: UNAVAILABLE });
  return (prototype, name, descriptor) => {
    decorator(prototype, name, descriptor);
    // By then a `@Cron` or `@Interval` above this decorator has been applied too, and no scheduler has read it yet.
    void Promise.resolve().then(() => addTickEntry(prototype, name));
  };
}

import { LockUnavailableError } from '../core/errors.js';
import { describe } from '../core/log.js';
import { knownOptions } from '../core/values.js';
import { periodicTurn, runOnce, type RunOnceOptions } from '../recipes/run-once.js';
import { decorate, lockerOf, planner } from './decorate.js';
import { compileKey, type KeySource } from './key-template.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import { scheduleOf } from './schedule.js';
import { drained } from './streams.js';
import { UNAVAILABLE } from './swagger.js';

/**
 * Lets one instance run each tick of the method's `@Cron`, or run it once a period under `@Interval` or `per`.
 * Elsewhere the call gives `undefined`.
 */
export function RunOnce<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options: Partial<RunOnceOptions> = {},
): AsyncMethodDecorator<Args> {
  return decorate('RunOnce', (site) => {
    const prepare = planner(site, (locker) => {
      locker.require('runOnce');
      knownOptions(options, ['per']);
      const schedule = scheduleOf(site);
      const given = options.per == null ? undefined : periodicTurn(options.per);
      const turn = given ? () => given : schedule;
      if (!turn)
        throw new TypeError('nestjs-locked: @RunOnce needs `per`, or @Cron or @Interval on the same method');
      return { turn, scheduled: schedule !== undefined, fill: compileKey(key, site) };
    });

    async function call(instance: object, args: unknown[]): Promise<unknown> {
      const locker = lockerOf(instance, site);
      const { turn, scheduled, fill } = prepare(locker);
      let started = false;
      try {
        const result = await runOnce(locker, fill(args), turn(), site.label, () => {
          started = true;
          return drained(site.original.apply(instance, args));
        });
        return result.ran ? result.value : undefined;
      } catch (error) {
        // The scheduler logs a failed job. An outage would make it log every tick on every instance.
        if (started || !scheduled || !(error instanceof LockUnavailableError)) throw error;
        locker.log.write('error', site.label, `${site.label} did not run: ${describe(error)}`);
        return undefined;
      }
    }

    return { prepare, call, responses: UNAVAILABLE };
  });
}

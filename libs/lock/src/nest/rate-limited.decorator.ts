import { RateLimitError } from '../core/errors.js';
import { rateLimit, type RateLimitOptions, settleRate } from '../recipes/rate-limit.js';
import { decorate, lockerOf, planner } from './decorate.js';
import { compileKey, type KeySource } from './key-template.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import { UNAVAILABLE } from './swagger.js';

/** Allows at most `limit` calls for each key in any window of `per`, across all instances. Keys are as in `@Locked`. */
export function RateLimited<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options: RateLimitOptions,
): AsyncMethodDecorator<Args> {
  return decorate('RateLimited', (site) => {
    const prepare = planner(site, (locker) => {
      locker.require('rateLimit');
      return { rate: settleRate(options), fill: compileKey(key, site) };
    });

    async function call(instance: object, args: unknown[]): Promise<unknown> {
      const locker = lockerOf(instance, site);
      const { rate, fill } = prepare(locker);
      const filled = fill(args);
      const { allowed, retryAfter } = await rateLimit(locker, filled, rate);
      if (!allowed) throw new RateLimitError(filled, retryAfter);
      return site.original.apply(instance, args);
    }

    return { prepare, call, responses: { 429: 'Too many requests', ...UNAVAILABLE } };
  });
}

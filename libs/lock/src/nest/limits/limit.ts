// One rate limit of a decorator or of the module, checked against its method.
import type { LockManager } from '../../core/lock-manager.js';
import { refuse } from '../../core/values.js';
import {
  costMax,
  RATE_OPTIONS,
  type RateLimitOptions,
  resolveLimit,
  resolveRate,
  wholeUpTo,
} from '../../recipes/limits/rate-limit.js';
import type { HostedMethod, Limit } from '../decorators/policy.js';
import { compileKey } from '../keys/key-template.js';
import { type LimitSource, varyingLimit } from '../keys/limit-source.js';
import { BadKeyException } from '../keys/placeholder.js';
import { routeArguments } from '../nest-metadata.js';
import { countingOf } from './request-counting.js';

/** The options of `@RateLimited`. */
export interface RateLimitedOptions<Args extends unknown[] = never[]> extends Omit<
  RateLimitOptions,
  'limit' | 'cost'
> {
  /** A number, a placeholder, or a function of the method's arguments. `Infinity` exempts the call, and 0 refuses it. */
  limit: LimitSource<Args>;
  /**
   * `'requests'` counts before every guard and pipe, on the raw request. `'failures'` does too, and gives the count back
   * if the request succeeds. `'calls'` counts when the method is called.
   * By default, a key with the caller's address counts requests, and any other counts calls.
   */
  counts?: 'requests' | 'failures' | 'calls';
  /** How much of the limit a call uses, or a function of the method's arguments that gives it. Default 1. */
  cost?: number | ((...args: Args) => number);
}

export function compileLimit(
  manager: LockManager,
  method: HostedMethod,
  key: unknown,
  options: RateLimitedOptions<unknown[]>,
  names = [...RATE_OPTIONS, 'counts'],
): Limit {
  manager.recipes('rateLimit');
  const costOf = typeof options?.cost === 'function' ? options.cost : undefined;
  const varying = varyingLimit(options?.limit, method, resolveLimit);
  const fixed = options && { ...options, ...(costOf && { cost: 1 }), ...(varying && { limit: Infinity }) };
  const rate = resolveRate(fixed as RateLimitOptions, method.label, names);
  const template = compileKey(key, method);
  const counting = countingOf(
    options.counts,
    new Set([...template.kinds, ...(varying?.kinds ?? [])]),
    method,
  );
  const onlyFailures = counting === 'failures';
  if (onlyFailures && options.cost != null)
    refuse('cost', options.cost, "left out with `counts: 'failures'`, where each failure counts once");
  const routed = routeArguments(method);

  function checkedCost(given: unknown, limit: number): number {
    const wanted = `a whole number from 0 to ${costMax(limit)}`;
    const checked = wholeUpTo(costMax(limit), given);
    if (checked === undefined && routed.length > 0)
      throw new BadKeyException(`The cost of the request must be ${wanted}`);
    return checked ?? refuse('cost', given, wanted);
  }

  return {
    counting,
    routed,
    async charge(input) {
      const limit = varying ? await varying.read(input) : rate.limit;
      if (limit === Infinity) return undefined;
      const filled = template.fill(input);
      const cost = costOf ? checkedCost(costOf(...input.args), limit) : rate.cost;
      return { ...rate, key: filled, limit, cost, onlyFailures };
    },
  };
}

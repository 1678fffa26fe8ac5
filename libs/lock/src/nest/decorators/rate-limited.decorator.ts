import { finished } from 'node:stream';
import { Alarm } from '../../core/clock.js';
import { RateLimitError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { DEFAULT_WAIT } from '../../core/time-limits.js';
import { refuse } from '../../core/values.js';
import {
  costWithin,
  Count,
  RATE_OPTIONS,
  type RateLimitOptions,
  resolveRate,
} from '../../recipes/limits/rate-limit.js';
import { type Class, decorateMethodOrClass } from './class-decorator.js';
import { incomingOf } from '../request/incoming.js';
import { compileKey, type KeySource } from '../keys/key-template.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import { routeArguments } from '../nest-metadata.js';
import { BadKeyException } from '../keys/placeholder.js';
import { countsRequests, rawArguments } from '../request/request-counting.js';
import type { Call, HostedMethod, Step } from './policy.js';
import { UNAVAILABLE } from '../swagger.js';

/** The options of `@RateLimited`. */
export interface RateLimitedOptions<Args extends unknown[] = never[]> extends Omit<RateLimitOptions, 'cost'> {
  /**
   * `'requests'` counts before every guard and pipe, on the raw request. `'calls'` counts when the method is called.
   * By default, a key with the caller's address counts requests, and any other counts calls.
   */
  counts?: 'requests' | 'calls';
  /** How much of the limit a call uses, or a function of the method's arguments that gives it. Default 1. */
  cost?: number | ((...args: Args) => number);
}

const LIMITED = { 429: 'Too many requests' };

/**
 * Allows at most `limit` calls for each key in any window of `per`, across all instances. Keys are as in `@Locked`.
 * On a controller, it limits all its routes together, and those of its subclasses.
 */
export function RateLimited<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options: RateLimitedOptions<Args>,
): ((controller: Class) => void) & AsyncMethodDecorator<Args> {
  const responses = options?.onUnavailable === 'allow' ? LIMITED : { ...LIMITED, ...UNAVAILABLE };
  const prepare = (manager: LockManager, method: HostedMethod): Step =>
    limiter(manager, method, key, options as RateLimitedOptions<unknown[]>);
  return decorateMethodOrClass({ name: 'RateLimited', prepare, responses });
}

function limiter(
  manager: LockManager,
  method: HostedMethod,
  key: unknown,
  options: RateLimitedOptions<unknown[]>,
): Step {
  manager.recipes('rateLimit');
  const costOf = typeof options?.cost === 'function' ? options.cost : undefined;
  const fixed = (costOf ? { ...options, cost: 1 } : options) as RateLimitOptions;
  const rate = resolveRate(fixed, method.label, [...RATE_OPTIONS, 'counts']);
  const template = compileKey(key, method);
  const early = countsRequests(options.counts, template, method);
  const routed = routeArguments(method);

  function cost(args: unknown[]): number {
    if (!costOf) return rate.cost;
    const given = costOf(...args);
    const wanted = `a whole number from 0 to ${rate.limit}`;
    const checked = costWithin(rate.limit, given);
    if (checked === undefined && routed.length > 0)
      throw new BadKeyException(`The cost of the request must be ${wanted}`);
    return checked ?? refuse('cost', given, wanted);
  }

  async function count(call: Pick<Call, 'args' | 'request' | 'http'>): Promise<Count> {
    const filled = template.fill(call);
    const counted = new Count(manager, filled, { ...rate, cost: cost(call.args) });
    const result = await counted.ask();
    call.http?.setRateHeaders(rate.limit, result);
    if (!result.allowed) throw new RateLimitError(filled, result.retryAfter);
    return counted;
  }

  const countRequest: Step['countRequest'] = async (context) => {
    const { request, http } = incomingOf(context);
    const counted = await count({ args: rawArguments(routed, context, request), request, http });
    if (counted.crowded && http) finished(http.raw, () => counted.keep());
    // GraphQL gives no sign when a guard has turned the call away.
    else if (counted.crowded) new Alarm(() => counted.keep(), false).in(2 * DEFAULT_WAIT);
    return () => counted.takeBack();
  };

  const run: Step['run'] = async (call, next) => {
    if (early && call.counted) return next();
    const counted = await count(call);
    call.onRefusal(() => counted.takeBack());
    try {
      return await next();
    } finally {
      // A refusal is undone only once this has thrown.
      if (counted.crowded) setImmediate(() => counted.keep());
    }
  };
  // Without its request, a call that the guard has counted would count twice.
  return early ? { run, countRequest, needsRequest: true } : { run };
}

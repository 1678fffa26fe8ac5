import type { LockManager } from '../../core/lock-manager.js';
import { type Class, decorateMethodOrClass } from '../decorators/class-decorator.js';
import type { AsyncMethodDecorator } from '../decorators/locked.decorator.js';
import type { Call, HostedMethod, Limit, Step } from '../decorators/policy.js';
import { drained } from '../decorators/return-value.js';
import type { KeySource } from '../keys/key-template.js';
import { UNAVAILABLE } from '../swagger.js';
import { compileLimit, type RateLimitedOptions } from './limit.js';
import { skipsRateLimits } from './skip.decorator.js';
import { Tally } from './tally.js';

const NAME = 'RateLimited';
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
    limiter(manager, compileLimit(manager, method, key, options as RateLimitedOptions<unknown[]>));
  return decorateMethodOrClass({ name: NAME, prepare, responses }, (route) => !skipsRateLimits(route));
}

function limiter(manager: LockManager, limit: Limit): Step {
  const early = limit.counting !== 'calls';
  const run: Step['run'] = async (call, next, following) => {
    const { tallies, uncounted } = call;
    const countedEarly = early && call.counted;
    const proceed = countedEarly ? () => follow(tallies[0], call, next) : next;
    if (!countedEarly) uncounted.push(limit);
    // The last of adjacent limits counts them all, in one round trip.
    if (following?.name === NAME || uncounted.length === 0) return proceed();
    const charges = await Promise.all(uncounted.splice(0).map((each) => each.charge(call)));
    const tally = await new Tally(manager, call.http).count(charges, tallies);
    tallies.push(tally);
    call.onRefusal(() => tally.takeBack());
    return follow(tally, call, proceed);
  };
  // Without its request, a call that the guard has counted would count twice.
  return early ? { run, requestLimit: limit, needsRequest: true } : { run };
}

function follow(tally: Tally, call: Call, next: () => unknown): unknown {
  if (!tally.pending) return next();
  // A resolver's stream fails only once it runs.
  return tally.follow(tally.countsFailures && !call.http ? () => drained(next()) : next);
}

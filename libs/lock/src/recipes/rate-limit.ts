import type { Locker } from '../core/locker.js';
import type { RateLimitResult } from '../core/store.js';
import { count, type Duration, finiteDuration, knownOptions } from '../core/values.js';

/** At most `limit` calls in any window of `per`. */
export interface RateLimitOptions {
  limit: number;
  per: Duration;
}

export interface Rate {
  readonly limit: number;
  readonly per: number;
}

export function settleRate(options: RateLimitOptions): Rate {
  knownOptions(options, ['limit', 'per']);
  return { limit: count('limit', options.limit), per: finiteDuration('per', options.per, 1) };
}

export function rateLimit(locker: Locker, key: string, { limit, per }: Rate): Promise<RateLimitResult> {
  locker.require('rateLimit');
  const request = { key, id: locker.desk.newId(), limit, per };
  return locker.ask(key, (store, reply) => store.rate(request, reply));
}

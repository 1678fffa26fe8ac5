import {
  RATE_WINDOW,
  type RateLimitResult,
  type RateRequest,
  type RateStore,
} from '../../../core/recipe-store.js';
import { type Answer, answer, type Reply } from '../../../core/store.js';
import type { Context, Outcome } from '../batching/operation.js';
import { RATES } from '../scripts/rates.js';

const { entriesMax, entriesPerCall } = RATE_WINDOW;

const done = (): Answer<void> => answer(undefined);

/** Rate limits in Redis. */
export class RedisRates implements RateStore {
  /** `mayFold`: whether every instance that counts on this name can read a ledger. */
  constructor(
    private readonly context: Context,
    private readonly mayFold: (name: string) => boolean,
  ) {}

  count({ key, id, limit, per, cost }: RateRequest, expiresAt: number): Reply<Answer<RateLimitResult>> {
    const name = this.context.names.rate(key, per);
    // Release 0.1.0 sees only entries.
    const entries = Math.min(
      cost,
      cost > entriesPerCall && !this.mayFold(name) ? entriesMax : entriesPerCall,
    );
    return this.context.submit({
      script: RATES,
      key: name,
      action: `count ${per} ${limit} ${cost} ${entries}`,
      id,
      expiresAt,
      keepFor: per,
      alone: entries > entriesPerCall,
      decode: verdict,
    });
  }

  uncount({ key, id, per, cost }: RateRequest): Reply<Answer<void>> {
    const name = this.context.names.rate(key, per);
    return this.context.submit({
      script: RATES,
      key: name,
      action: `uncount ${per} ${cost}`,
      id,
      decode: done,
    });
  }

  fold({ key, id, per }: RateRequest): void {
    const name = this.context.names.rate(key, per);
    if (this.mayFold(name))
      void this.context.submit({ script: RATES, key: name, action: `fold ${per}`, id, decode: done });
  }

  reset(key: string, per: number, expiresAt: number): Reply<Answer<void>> {
    const name = this.context.names.rate(key, per);
    return this.context.submit({
      script: RATES,
      key: name,
      action: 'reset',
      id: '',
      expiresAt,
      decode: done,
    });
  }
}

function verdict(outcome: Outcome): Answer<RateLimitResult> {
  const [remaining, retryAfter, resetAfter] = outcome as number[];
  return answer({ allowed: retryAfter === 0, remaining, retryAfter, resetAfter });
}

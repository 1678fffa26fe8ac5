import type { RateLimitResult, RateRequest, RateStore } from '../../../core/recipe-store.js';
import { type Answer, answer, type Reply } from '../../../core/store.js';
import type { Context, Operation, Outcome } from '../batching/operation.js';
import { RATES } from '../scripts/rates.js';

const done = (): Answer<void> => answer(undefined);

/** Rate limits in Redis. */
export class RedisRates implements RateStore {
  constructor(
    private readonly context: Context,
    _unused?: (name: string) => boolean,
  ) {}

  count({ key, id, limit, per, cost }: RateRequest, expiresAt: number): Reply<Answer<RateLimitResult>> {
    return this.context.submit({
      script: RATES,
      key: this.context.names.rate(key, per),
      action: `count ${per} ${limit} ${cost}`,
      id,
      expiresAt,
      keepFor: per,
      decode: verdict,
    });
  }

  uncount({ key, id, per, cost }: RateRequest): Reply<Answer<void>> {
    return this.change(key, per, { action: `uncount ${per} ${cost}`, id });
  }

  fold({ key, id, per }: RateRequest): void {
    void this.change(key, per, { action: `fold ${per}`, id });
  }

  reset(key: string, per: number, expiresAt: number): Reply<Answer<void>> {
    return this.change(key, per, { action: 'reset', id: '', expiresAt });
  }

  private change(
    key: string,
    per: number,
    operation: Pick<Operation, 'action' | 'id' | 'expiresAt'>,
  ): Reply<Answer<void>> {
    const name = this.context.names.rate(key, per);
    return this.context.submit({ ...operation, script: RATES, key: name, decode: done });
  }
}

function verdict(outcome: Outcome): Answer<RateLimitResult> {
  const [remaining, retryAfter, resetAfter] = outcome as number[];
  return answer({ allowed: retryAfter === 0, remaining, retryAfter, resetAfter });
}

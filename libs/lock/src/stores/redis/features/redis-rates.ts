import type {
  RateRequest,
  RateState,
  RateStore,
  RateVerdict,
  Settlement,
} from '../../../core/contract/recipe-store.js';
import { type Answer, answer, type Reply } from '../../../core/contract/store.js';
import type { Context, Operation, Outcome } from '../batching/operation.js';
import { RATES, readVerdict } from '../scripts/rates.js';

const nothing = (): void => undefined;

/**
 * A class, since V8 may decide after a burst of calls to allocate an object literal in its old generation. Every later
 * call of that process would then take half as much CPU again.
 */
class Counting implements Operation<Answer<RateVerdict>> {
  readonly script = RATES;
  readonly action: string;
  readonly id: string;
  readonly keepFor: number | undefined;
  private readonly limit: number;

  constructor(
    readonly key: string,
    { id, limit, per, cost, blockFor = 0, attemptSpan = 0 }: RateRequest,
    readonly expiresAt: number,
  ) {
    this.action = `count ${per} ${limit} ${cost} ${blockFor} ${attemptSpan}`;
    this.id = id;
    this.keepFor = cost > 0 ? per : undefined;
    this.limit = limit;
  }

  decode(outcome: Outcome): Answer<RateVerdict> {
    return answer(readVerdict(outcome, this.limit));
  }
}

/** Rate limits in Redis. */
export class RedisRates implements RateStore {
  /** `scan` gives the names of the sorted sets that match a pattern. */
  constructor(
    private readonly context: Context,
    private readonly scan: (pattern: string) => AsyncIterable<string>,
  ) {}

  count(request: RateRequest, expiresAt: number): Reply<Answer<RateVerdict>> {
    return this.context.submit(
      new Counting(this.context.names.rate(request.key, request.per), request, expiresAt),
    );
  }

  uncount({ key, id, per, cost }: RateRequest): Reply<Answer<void>> {
    return this.submit(key, per, { action: `uncount ${per} ${cost}`, id }, nothing);
  }

  fold({ key, id, per }: RateRequest): void {
    void this.submit(key, per, { action: `fold ${per}`, id }, nothing);
  }

  fail({ key, id, per, limit, blockFor }: RateRequest): Reply<Answer<boolean>> {
    return this.submit(key, per, { action: `fail ${per} ${limit} ${blockFor}`, id }, Boolean);
  }

  settle(
    { key, id, per, limit, cost: from, debt: owed = 0 }: RateRequest,
    to: number,
  ): Reply<Answer<Settlement>> {
    const action = `settle ${per} ${limit} ${from} ${to} ${owed}`;
    return this.submit(key, per, { action, id, keepFor: per }, (outcome) => {
      const [cost, debt] = outcome as number[];
      return { cost, debt };
    });
  }

  block(key: string, per: number, span: number): Reply<Answer<void>> {
    return this.submit(key, per, { action: `block ${per} ${span}`, id: '', keepFor: span }, nothing);
  }

  reset(key: string, per: number, expiresAt: number): Reply<Answer<void>> {
    return this.submit(key, per, { action: 'reset', id: '', expiresAt }, nothing);
  }

  inspect(key: string, per: number): Reply<Answer<RateState>> {
    return this.submit(key, per, { action: `inspect ${per}`, id: '' }, (outcome) => {
      const [used, resetAfter, blockedFor] = outcome as number[];
      return { key, per, used, resetAfter, blockedFor };
    });
  }

  async *windows(text: string): AsyncIterable<{ key: string; per: number }> {
    const { names } = this.context;
    for await (const name of this.scan(names.ratePattern(text))) {
      const window = names.rateOf(name);
      if (window) yield window;
    }
  }

  private submit<T>(
    key: string,
    per: number,
    operation: Pick<Operation, 'action' | 'id' | 'expiresAt' | 'keepFor'>,
    read: (outcome: Outcome) => T,
  ): Reply<Answer<T>> {
    const decode = (outcome: Outcome): Answer<T> => answer(read(outcome));
    return this.context.submit({
      ...operation,
      script: RATES,
      key: this.context.names.rate(key, per),
      decode,
    });
  }
}

import { now, orAfter } from '../../core/clock.js';
import { LockUnavailableError } from '../../core/errors.js';
import { channels } from '../../core/events.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import { type Labelled, labelOf } from '../../core/options.js';
import {
  RATE_WINDOW,
  type RateLimitResult,
  type RateRequest,
  type RateStore,
} from '../../core/recipe-store.js';
import type { Answer, Reply } from '../../core/store.js';
import { OUTAGE_TRY, requestExpiry } from '../../core/time-limits.js';
import { choice, count, type Duration, finiteDuration, knownOptions, refuse } from '../../core/values.js';
import { Change } from '../take-back.js';

/** At most `limit` calls in any window of `per`. */
export interface RateLimitOptions extends Labelled {
  limit: number;
  per: Duration;
  /** How much of the limit the call uses. Default 1. */
  cost?: number;
  /** `'allow'` lets calls through while Redis cannot answer. Default `'throw'`. */
  onUnavailable?: 'throw' | 'allow';
}

export interface Rate {
  readonly limit: number;
  readonly per: number;
  readonly cost: number;
  readonly failsOpen: boolean;
  readonly label: string;
}

export const RATE_OPTIONS = ['limit', 'per', 'cost', 'onUnavailable', 'label'];

export function resolveRate(options: RateLimitOptions, label: string, names = RATE_OPTIONS): Rate {
  knownOptions(options, names);
  const limit = count('limit', options.limit);
  const cost = options.cost ?? 1;
  return {
    limit,
    per: finiteDuration('per', options.per, 1),
    cost: costWithin(limit, cost) ?? refuse('cost', cost, `a whole number from 0 to the limit, ${limit}`),
    failsOpen: choice('onUnavailable', options.onUnavailable ?? 'throw', ['throw', 'allow']) === 'allow',
    label: labelOf(options, label),
  };
}

/** Gives nothing for a cost that could never be allowed. */
export function costWithin(limit: number, value: unknown): number | undefined {
  const cost = typeof value === 'string' && value.trim() !== '' ? Number(value) : value;
  return typeof cost === 'number' && Number.isInteger(cost) && cost >= 0 && cost <= limit ? cost : undefined;
}

/** One call's count. It is asked for, and then either taken back or kept. */
export class Count {
  private readonly rates: RateStore;
  private readonly request: RateRequest;
  private readonly change: Change;
  /** Whether the store may be waiting to hear that the call is kept. */
  crowded = false;

  constructor(
    private readonly manager: LockManager,
    key: string,
    private readonly rate: Rate,
  ) {
    const { limit, per, cost } = rate;
    this.rates = manager.recipes('rateLimit').rates;
    this.request = { key, id: manager.newId(), limit, per, cost };
    this.change = new Change(manager, () => this.rates.uncount(this.request), per);
  }

  async ask(): Promise<RateLimitResult> {
    const { key } = this.request;
    const { limit, cost, failsOpen, label } = this.rate;
    const outage = failsOpen && this.manager.outage();
    let result: RateLimitResult;
    try {
      result = await (outage
        ? this.tryOnce(outage)
        : this.manager.ask(key, (expiresAt) => this.send(expiresAt)));
    } catch (error) {
      if (failsOpen && error instanceof LockUnavailableError) return this.letThrough(error);
      this.takeBack();
      throw error;
    }
    if (result.allowed) this.crowded = cost > 0 && limit - result.remaining > RATE_WINDOW.entriesMax;
    else if (channels.limited.hasSubscribers) channels.limited.publish({ key, keys: [key], label });
    return result;
  }

  /** For a call that got 503. */
  takeBack(): void {
    this.crowded = false;
    void this.change.takeBack();
  }

  /** For a call that can no longer get 503. Only then may a crowded key forget which call it was. */
  keep(): void {
    if (this.crowded) this.rates.fold(this.request);
  }

  private send(expiresAt: number): Reply<Answer<RateLimitResult>> {
    return this.change.attempt(this.rates.count(this.request, expiresAt));
  }

  /** The outage may be another shard's, so it is worth a try, but not a wait on every call. */
  private async tryOnce(outage: Error): Promise<RateLimitResult> {
    const reply = await orAfter(this.send(requestExpiry(now(), Infinity)), OUTAGE_TRY, undefined);
    if (reply?.status === 'ok') return reply.value;
    throw new LockUnavailableError(this.request.key, outage);
  }

  private letThrough(error: LockUnavailableError): RateLimitResult {
    const { key, limit, cost } = this.request;
    this.crowded = this.change.inDoubt && limit > RATE_WINDOW.entriesMax;
    this.manager.log.write(
      'warn',
      'uncounted',
      `Rate limit "${key}" let a call through uncounted: ${describe(error)}`,
    );
    return { allowed: true, remaining: limit - cost, retryAfter: 0, resetAfter: 0 };
  }
}

export async function rateLimit(
  manager: LockManager,
  key: string,
  options: RateLimitOptions,
): Promise<RateLimitResult> {
  const call = new Count(manager, key, resolveRate(options, 'rateLimit'));
  const result = await call.ask();
  call.keep();
  return result;
}

export function resetRateLimit(
  manager: LockManager,
  key: string,
  options: Pick<RateLimitOptions, 'per' | 'label'>,
): Promise<void> {
  // The limit's own options may be given whole.
  knownOptions(options, RATE_OPTIONS);
  labelOf(options, 'resetRateLimit');
  const per = finiteDuration('per', options.per, 1);
  const { rates } = manager.recipes('resetRateLimit');
  return manager.ask(key, (expiresAt) => rates.reset(key, per, expiresAt));
}

import { now, orAfter } from '../../core/time/clock.js';
import { LockUnavailableError } from '../../core/errors.js';
import { channels, type LockEvent } from '../../core/events.js';
import type { AskOptions, LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import {
  RATE_WINDOW,
  type RateLimitResult,
  type RateRequest,
  type RateStore,
  type RateVerdict,
  SETTLED,
} from '../../core/contract/recipe-store.js';
import type { Answer, Reply } from '../../core/contract/store.js';
import { DEFAULT_WAIT, OUTAGE_TRY, requestExpiry } from '../../core/time/time-limits.js';
import { Change } from '../take-back.js';

/** An attempt whose outcome is not known after this long is taken to have failed. */
export const ATTEMPT_MAX = 2 * DEFAULT_WAIT;

export interface Rate {
  /** `Infinity` exempts the call, and 0 refuses it. */
  readonly limit: number;
  readonly per: number;
  readonly cost: number;
  readonly blockFor?: number;
  /** Only attempts that have failed start a block, and a refusal does not, since the rest may yet succeed. */
  readonly onlyFailures?: boolean;
  readonly failsOpen?: boolean;
  readonly label: string;
  /** Which of a paced key's limits it is. */
  readonly name?: string;
}

/** One call's count against one limit. It is asked for, and then either taken back or kept. */
export class Count {
  request: RateRequest;
  /** Set once it has been asked for and answered. */
  result: RateLimitResult | undefined;
  private readonly rates: RateStore;
  private readonly change: Change;
  /** It has been counted, and neither taken back nor kept. */
  private open = false;
  /** The store may be waiting to hear that the call is kept. */
  private crowded = false;
  /** The part of its settled cost that is not in `request`, since it had left the window. */
  private past = 0;

  /** The limits of one call share an `id`. */
  constructor(
    private readonly manager: LockManager,
    key: string,
    readonly rate: Rate,
    id = manager.newId(),
  ) {
    const { limit, per, cost, blockFor, onlyFailures } = rate;
    this.rates = manager.recipes('rateLimit').rates;
    this.request = onlyFailures
      ? { key, id, limit, per, cost, attemptSpan: ATTEMPT_MAX }
      : { key, id, limit, per, cost, blockFor };
    this.change = new Change(manager, () => this.rates.uncount(this.request), per);
  }

  /** No window would ever have room for it. */
  get hopeless(): boolean {
    return Math.max(this.rate.cost, 1) > this.rate.limit;
  }

  /** Whether `keep` would do anything. */
  get awaitsKeeping(): boolean {
    return this.open && (this.crowded || channels.counted.hasSubscribers);
  }

  async ask(options?: AskOptions): Promise<RateLimitResult> {
    const { key } = this.request;
    const { limit, per, cost, failsOpen } = this.rate;
    if (this.hopeless)
      return (this.result = { allowed: false, remaining: 0, retryAfter: per, resetAfter: 0 });
    if (limit === Infinity) return (this.result = this.uncounted());
    const outage = failsOpen && this.manager.outage();
    let verdict: RateVerdict;
    try {
      verdict = await (outage
        ? this.tryOnce(outage)
        : this.manager.ask(key, (expiresAt) => this.send(expiresAt), options));
    } catch (error) {
      if (failsOpen && error instanceof LockUnavailableError) return (this.result = this.letThrough(error));
      this.takeBack();
      throw error;
    }
    const { allowed, remaining, retryAfter, resetAfter, blocks } = verdict;
    this.open = allowed && cost > 0;
    this.crowded = limit - remaining > RATE_WINDOW.entriesMax;
    if (!this.open) this.change.didNothing();
    if (blocks) this.publish('blocked', { span: this.rate.blockFor });
    return (this.result = { allowed, remaining, retryAfter, resetAfter });
  }

  /** For a call that is refused after all, or whose count is given back. */
  takeBack(): void {
    this.open = false;
    void this.change.takeBack();
  }

  /** For a call that can no longer be refused. Only then may a crowded key forget which call it was. */
  keep(): void {
    if (!this.open) return;
    this.open = false;
    if (this.crowded) this.rates.fold(this.request);
    this.publish('counted', { cost: this.past + this.request.cost });
  }

  /** Keeps it as an attempt that has failed, and so is no longer in progress. Never rejects. */
  async fail(mayBlock: boolean): Promise<void> {
    if (!this.open) return;
    const request = { ...this.request, blockFor: this.rate.blockFor };
    if (!mayBlock || !request.blockFor) {
      this.keep();
      return void this.rates.settle(request, request.cost);
    }
    this.crowded = false;
    this.keep();
    // If Redis is away, the attempt stays counted, and only starts no block.
    const blocks = await this.manager.ask(request.key, () => this.rates.fail(request)).catch(() => false);
    if (blocks) this.publish('blocked', { span: request.blockFor });
  }

  /** Replaces its cost. */
  async settle(cost: number): Promise<void> {
    const { request } = this;
    const rest = Math.max(cost - this.past, 0);
    if (rest === request.cost) return;
    const settled = await this.manager.ask(request.key, () => this.rates.settle(request, rest));
    this.request = { ...request, ...settled, id: request.id + SETTLED };
    this.past = cost - settled.cost;
    this.open ||= request.cost === 0;
    this.crowded = request.limit > RATE_WINDOW.entriesMax;
  }

  publish(name: 'limited' | 'counted' | 'blocked', details?: Partial<LockEvent>): void {
    if (!channels[name].hasSubscribers) return;
    const { key } = this.request;
    const { label, name: limit } = this.rate;
    channels[name].publish({ key, keys: [key], label, ...(limit && { limit }), ...details });
  }

  private send(expiresAt: number): Reply<Answer<RateVerdict>> {
    return this.change.attempt(this.rates.count(this.request, expiresAt));
  }

  /** The outage may be another shard's, so it is worth a try, but not a wait on every call. */
  private async tryOnce(outage: Error): Promise<RateVerdict> {
    const reply = await orAfter(this.send(requestExpiry(now(), Infinity)), OUTAGE_TRY, undefined);
    if (reply?.status === 'ok') return reply.value;
    throw new LockUnavailableError(this.request.key, outage);
  }

  private letThrough(error: LockUnavailableError): RateLimitResult {
    const { key, limit } = this.request;
    this.open = this.change.inDoubt;
    this.crowded = limit > RATE_WINDOW.entriesMax;
    this.manager.log.write(
      'warn',
      'uncounted',
      `Rate limit "${key}" let a call through uncounted: ${describe(error)}`,
    );
    return this.uncounted();
  }

  private uncounted(): RateLimitResult {
    return { allowed: true, remaining: this.rate.limit - this.rate.cost, retryAfter: 0, resetAfter: 0 };
  }
}

/** Counts all of them or none, in one round trip. Of those that refuse, gives the one that does so for longest. */
export async function countTogether(
  counts: readonly Count[],
  options?: AskOptions,
): Promise<Count | undefined> {
  const hopeless = counts.find((count) => count.hopeless);
  const outcomes = await Promise.allSettled(
    (hopeless ? [hopeless] : counts).map((each) => each.ask(options)),
  );
  const [refusing] = counts
    .filter(({ result }) => result?.allowed === false)
    .sort((one, other) => other.result!.retryAfter - one.result!.retryAfter);
  const failed = outcomes.find((outcome) => outcome.status === 'rejected');
  if (refusing || failed) for (const count of counts) if (count.result) count.takeBack();
  if (failed && !refusing) throw failed.reason;
  return refusing;
}

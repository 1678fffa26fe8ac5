import { scanned } from '../../core/listing.js';
import type { LockManager } from '../../core/lock-manager.js';
import { type Labelled, labelOf } from '../../core/options.js';
import type { RateLimitResult, RateState } from '../../core/contract/recipe-store.js';
import { choice, type Duration, finiteDuration, knownOptions, refuse } from '../../core/values.js';
import { Count, type Rate } from './count.js';

/** At most `limit` calls in any window of `per`. */
export interface RateLimitOptions extends Labelled {
  /** `Infinity` exempts the call, and 0 refuses it. */
  limit: number;
  per: Duration;
  /** How much of the limit the call uses. Default 1. */
  cost?: number;
  /** Refuses the key for this long once it is over its limit. */
  blockFor?: Duration;
  /** `'allow'` lets calls through while Redis cannot answer. Default `'throw'`. */
  onUnavailable?: 'throw' | 'allow';
}

export const RATE_OPTIONS = ['limit', 'per', 'cost', 'blockFor', 'onUnavailable', 'label'];
export const AMOUNT_MAX = 1e9;

export function resolveRate(options: RateLimitOptions, label: string, names = RATE_OPTIONS): Rate {
  knownOptions(options, names);
  const limit = resolveLimit(options.limit);
  const cost = options.cost ?? 1;
  const most = costMax(limit);
  return {
    limit,
    per: finiteDuration('per', options.per, 1),
    cost: wholeUpTo(most, cost) ?? refuse('cost', cost, `a whole number from 0 to the limit, ${most}`),
    blockFor: options.blockFor == null ? 0 : finiteDuration('blockFor', options.blockFor, 1),
    failsOpen: choice('onUnavailable', options.onUnavailable ?? 'throw', ['throw', 'allow']) === 'allow',
    label: labelOf(options, label),
  };
}

export function resolveLimit(value: unknown, name = 'limit'): number {
  if (value === Infinity || (typeof value === 'string' && /^\s*infinity\s*$/i.test(value))) return Infinity;
  return (
    wholeUpTo(AMOUNT_MAX, value) ?? refuse(name, value, 'a whole number from 0 to 1,000,000,000, or Infinity')
  );
}

/** A greater cost could never be allowed. A limit of 0 refuses a call whatever it costs. */
export function costMax(limit: number): number {
  return Math.min(limit || Infinity, AMOUNT_MAX);
}

/** Gives nothing unless `value` is a whole number from 0 to `most`, or the text of one. */
export function wholeUpTo(most: number, value: unknown): number | undefined {
  const number = typeof value === 'string' && value.trim() !== '' ? Number(value) : value;
  return typeof number === 'number' && Number.isInteger(number) && number >= 0 && number <= most
    ? number
    : undefined;
}

export async function rateLimit(
  manager: LockManager,
  key: string,
  options: RateLimitOptions,
): Promise<RateLimitResult> {
  const count = new Count(manager, key, resolveRate(options, 'rateLimit'));
  const result = await count.ask();
  if (result.allowed) count.keep();
  else count.publish('limited');
  return result;
}

export function resetRateLimit(
  manager: LockManager,
  key: string,
  options: Pick<RateLimitOptions, 'per' | 'label'>,
): Promise<void> {
  // The limit's own options may be given whole.
  knownOptions(options, [...RATE_OPTIONS, 'counts']);
  labelOf(options, 'resetRateLimit');
  const per = finiteDuration('per', options.per, 1);
  const { rates } = manager.recipes('resetRateLimit');
  return manager.ask(key, (expiresAt) => rates.reset(key, per, expiresAt));
}

/** The windows in use whose key has `text` in it and is `wanted`. It scans Redis. */
export async function findWindows(
  manager: LockManager,
  text: string,
  wanted: (key: string) => boolean,
): Promise<RateState[]> {
  const { rates } = manager.recipes('rateLimit');
  const found: RateState[] = [];
  for await (const { key, per } of scanned(text, rates.windows(text)))
    if (wanted(key)) found.push(await manager.ask(key, () => rates.inspect(key, per)));
  return found
    .filter(({ used, blockedFor }) => used + blockedFor > 0)
    .sort((one, other) => one.key.localeCompare(other.key) || one.per - other.per);
}

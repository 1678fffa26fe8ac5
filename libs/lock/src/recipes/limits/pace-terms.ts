// The options of a paced call, and the names under which a paced key is kept.
import type { LockManager } from '../../core/lock-manager.js';
import { labelOf, type LockOptions, resolveSettings, type Settings } from '../../core/options.js';
import { count, type Duration, finiteDuration, knownOptions, refuse } from '../../core/values.js';
import type { Rate } from './count.js';
import { AMOUNT_MAX, resolveLimit, wholeUpTo } from './rate-limit.js';

/** Amounts by the name of their limit. */
export type Costs = Readonly<Record<string, number | undefined>>;

/** The options of `pace`. `wait` is a minute by default. */
export interface PaceOptions extends Pick<LockOptions, 'wait' | 'ttl' | 'signal' | 'label'> {
  /** Windows by name. A call starts when each has room for it. */
  limits?: Readonly<Record<string, { limit: number; per: Duration }>>;
  /** What the call is expected to use of a limit. Default 1 of each. */
  cost?: Costs;
  /** How many places there are. By default any number of calls run at once. */
  concurrency?: number;
  /** How many of the places the call takes. Default 1. */
  weight?: number;
}

export interface PaceTerms {
  /** The places are a lock with these settings, whose `limit` is the concurrency. */
  readonly settings: Settings;
  readonly weight: number;
  readonly rates: readonly Rate[];
  readonly label: string;
}

export const PACE_WAIT = 60_000;
const NAMES = ['limits', 'cost', 'concurrency', 'weight', 'wait', 'ttl', 'signal', 'label'];
const LIMIT_NAME = /^[\w.-]{1,64}$/;
/** Each place is a claim of its own. */
const WEIGHT_MAX = 1000;

export const paceNames = {
  gate: (key: string): string => `pace:${key}`,
  places: (key: string): string => `pace-places:${key}`,
  window: (key: string, name: string): string => `pace:${key}:${name}`,
  /** A pause is a block on a window that counts nothing. */
  pause: (key: string): { key: string; per: number } => ({ key: `pace:${key}`, per: 1 }),
  /** The limit whose window is `windowKey`, if that is one of this paced key's. */
  limitOf(key: string, windowKey: string): string | undefined {
    const name = windowKey.slice(paceNames.window(key, '').length);
    return LIMIT_NAME.test(name) && windowKey === paceNames.window(key, name) ? name : undefined;
  },
};

export function resolvePace(
  manager: LockManager,
  options: PaceOptions,
  defaults: { label: string; wait: number },
): PaceTerms {
  manager.recipes('pace');
  knownOptions(options, NAMES);
  const base = { ...manager.defaults, wait: defaults.wait, maxHold: Infinity, reentrant: false };
  const label = labelOf(options, defaults.label);
  const limit = options.concurrency == null ? Infinity : concurrencyOf(options.concurrency);
  if (options.concurrency == null && options.weight != null)
    refuse('weight', options.weight, 'given with `concurrency`, whose places it takes');
  const most = Math.min(limit, WEIGHT_MAX);
  const weight =
    wholeUpTo(most, options.weight ?? 1) ||
    refuse('weight', options.weight, `a whole number from 1 to ${most}`);
  const rates = resolveLimits(options.limits ?? {}, label);
  const costs = resolveCosts('cost', options.cost ?? {}, rates, (rate) => rate.limit || Infinity);
  return {
    settings: { ...resolveSettings(base, options, NAMES), limit },
    weight: limit === Infinity ? 1 : weight,
    rates: rates.map((rate) => ({ ...rate, cost: costs.get(rate) ?? 1 })),
    label,
  };
}

/** Gives the amounts that `costs` names, each of which may be up to `most` of its limit. */
export function resolveCosts(
  option: 'cost' | 'settle',
  costs: Costs,
  rates: readonly Rate[],
  most: (rate: Rate) => number = () => Infinity,
): Map<Rate, number> {
  if (typeof costs !== 'object' || costs === null)
    refuse(option, costs, 'an object, such as { tokens: 500 }');
  const amounts = new Map<Rate, number>();
  for (const [name, given] of Object.entries(costs)) {
    const rate =
      rates.find((each) => each.name === name) ??
      refuse(
        option,
        costs,
        `for the limits that \`limits\` names (${rates.map((each) => each.name).join(', ')})`,
      );
    // A provider may leave its usage out of an answer.
    if (given == null) continue;
    const top = Math.min(most(rate), AMOUNT_MAX);
    // An estimate is often a quotient, such as a text's length over 4.
    const positive = ['number', 'string'].includes(typeof given) && given > 0;
    const amount = wholeUpTo(top, positive ? Math.ceil(given) : given);
    amounts.set(rate, amount ?? refuse(`${option}.${name}`, given, `a number from 0 to ${top}`));
  }
  return amounts;
}

function concurrencyOf(value: unknown): number {
  return value === Infinity ? value : count('concurrency', value);
}

function resolveLimits(limits: NonNullable<PaceOptions['limits']>, label: string): Rate[] {
  const example = "windows by name, such as { requests: { limit: 60, per: '1m' } }";
  if (typeof limits !== 'object' || Array.isArray(limits)) refuse('limits', limits, example);
  return Object.entries(limits).map(([name, window]) => {
    if (!LIMIT_NAME.test(name) || !window || typeof window !== 'object') refuse('limits', limits, example);
    knownOptions(window, ['limit', 'per']);
    const stated = finiteDuration(`limits.${name}.per`, window.per, 1);
    const per = stated + marginOf(stated);
    return { name, limit: resolveLimit(window.limit, `limits.${name}.limit`), per, cost: 1, label };
  });
}

/** A provider counts a call when it arrives, so a slow call and a quick one are closer there than they were here. */
export function marginOf(per: number): number {
  return Math.min(Math.max(Math.ceil(per / 50), 50), 1000);
}

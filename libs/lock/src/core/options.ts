import { DEFAULT_WAIT } from './time/time-limits.js';
import { choice, count, duration, type Duration, flag, knownOptions, leaseLength, refuse } from './values.js';

/** The options for which the module can set defaults. */
export interface LockDefaults {
  /** The lease: how long a dead holder blocks others. Renewed while the work runs. Default 10 s. */
  ttl?: Duration;
  /** How long to queue: `0` tries once, `Infinity` never gives up. Default 5 s. */
  wait?: Duration;
  /** After this long the signal fires and renewal stops. No limit by default. */
  maxHold?: Duration;
  /** Lets the call join a lock that its own call chain holds. Default `false`. */
  reentrant?: boolean;
  /** Inside a transaction, keeps a writer's lock until that transaction has ended. Default `true`. */
  untilCommit?: boolean;
}

export interface Labelled {
  /** Names the call in events, metrics and `inspect`. The same for every key, such as `'checkout'`. */
  label?: string;
}

/** The options of one locked call. */
export interface LockOptions extends LockDefaults, Labelled {
  /** `false` gives a fixed lease, which another process can end with `release(key, id)`. Default `true`. */
  renew?: boolean;
  /** Cancels the wait, which rejects with the signal's reason. */
  signal?: AbortSignal;
  /** Readers share the lock with each other. Default `'write'`. */
  mode?: 'read' | 'write';
  /** Admits this many holders at once. Default 1. */
  limit?: number;
}

export interface Settings {
  readonly ttl: number;
  readonly wait: number;
  readonly maxHold: number;
  readonly reentrant: boolean;
  readonly untilCommit: boolean;
  readonly renew: boolean;
  readonly limit: number;
  readonly signal: AbortSignal | undefined;
}

export const DEFAULTS: Settings = {
  ttl: 10_000,
  wait: DEFAULT_WAIT,
  maxHold: Infinity,
  reentrant: false,
  untilCommit: true,
  renew: true,
  limit: 1,
  signal: undefined,
};

export const DEFAULT_NAMES = ['ttl', 'wait', 'maxHold', 'reentrant', 'untilCommit'];
export const OPTION_NAMES = [...DEFAULT_NAMES, 'renew', 'signal', 'mode', 'limit', 'label'];
const LABEL_MAX = 200;

export function resolveSettings(
  base: Settings,
  options: LockOptions | undefined,
  names = OPTION_NAMES,
): Settings {
  if (options === undefined) return base;
  knownOptions(options, names);
  const { ttl, wait, maxHold, reentrant, untilCommit, renew, signal } = options;
  if (signal != null && typeof signal.addEventListener !== 'function')
    refuse('signal', signal, 'an AbortSignal');
  return {
    ttl: ttl == null ? base.ttl : leaseLength(ttl),
    wait: wait == null ? base.wait : duration('wait', wait),
    maxHold:
      maxHold == null ? base.maxHold : duration('maxHold', maxHold) || refuse('maxHold', maxHold, 'above 0'),
    reentrant: reentrant == null ? base.reentrant : flag('reentrant', reentrant),
    untilCommit: untilCommit == null ? base.untilCommit : flag('untilCommit', untilCommit),
    renew: renew == null ? true : flag('renew', renew),
    limit: admission(options),
    signal: signal ?? undefined,
  };
}

/** Whether it asks for a writer's lock. A call that names `limit` shares out capacity, even if the limit is 1. */
export function isWriter({ limit }: Settings, options: { limit?: unknown } | undefined): boolean {
  return limit === 1 && options?.limit == null;
}

export function labelOf(options: Labelled | undefined, fallback: string): string {
  const label: unknown = options?.label ?? fallback;
  const fits =
    typeof label === 'string' && (label === fallback || (label !== '' && label.length <= LABEL_MAX));
  return fits ? label : refuse('label', label, `text of 1 to ${LABEL_MAX} characters`);
}

function admission({ mode, limit }: LockOptions): number {
  const reads = choice('mode', mode ?? 'write', ['read', 'write']) === 'read';
  if (limit == null) return reads ? Infinity : 1;
  if (reads) refuse('limit', limit, "left out with `mode: 'read'`, which admits any number");
  return count('limit', limit);
}

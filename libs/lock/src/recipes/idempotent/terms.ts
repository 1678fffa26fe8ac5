import type { LockManager } from '../../core/lock-manager.js';
import { labelOf, type LockOptions, resolveSettings, type Settings } from '../../core/options.js';
import { choice, type Duration, finiteDuration, flag, refuse } from '../../core/values.js';
import type { ResultFormat } from './kept-result.js';
import { type ResultType, withTypes } from './values/classes.js';

/** How a call ended, as `keepIf` sees it. */
export interface CallOutcome {
  value?: unknown;
  error?: unknown;
  /** That of the response. Outside HTTP it is 200, or the error's. */
  status: number;
}

/** The options of `idempotent` and `@Idempotent`. */
export interface IdempotentOptions<Fingerprint = unknown> extends Pick<LockOptions, 'ttl' | 'signal'> {
  /** How long the result is remembered. Default 24 h. */
  keep?: Duration;
  /** How long a duplicate waits for the first run, before `LockBusyError`. Default 30 s. */
  wait?: Duration;
  /** What a duplicate must repeat, or `false` for nothing. */
  fingerprint?: Fingerprint | false;
  /** Signed-in users may get one another's results. Default `false`. */
  shared?: boolean;
  /** `false` remembers the result at once, whatever becomes of the transaction around the call. Default `true`. */
  untilCommit?: boolean;
  /** When the transaction around the call is rolled back, duplicates get 410 (the default), or run the work again. */
  onRollback?: 'throw' | 'rerun';
  /** Says whether to remember an outcome. By default, whenever nothing was thrown. */
  keepIf?: (outcome: CallOutcome) => boolean | PromiseLike<boolean>;
  /** Classes whose instances come back as instances, besides the module's. */
  types?: readonly ResultType[];
  /** Names the call in events and metrics. */
  label?: string;
}

export interface IdempotentTerms {
  readonly settings: Settings;
  readonly keep: number;
  readonly shared: boolean;
  readonly reruns: boolean;
  readonly keepIf: IdempotentOptions['keepIf'];
  readonly format: ResultFormat;
  readonly label: string;
}

export const DUPLICATE_WAIT = 30_000;

const NAMES = [
  'keep',
  'wait',
  'fingerprint',
  'shared',
  'untilCommit',
  'onRollback',
  'keepIf',
  'types',
  'ttl',
  'signal',
  'label',
];

/** The decorators and the module may come from different builds of this package. */
const FORMAT = Symbol.for('nestjs-locked.result-format');

export function setFormat(manager: LockManager, format: ResultFormat): void {
  Object.defineProperty(manager, FORMAT, { value: format });
}

export function formatOf(manager: LockManager): ResultFormat {
  return Reflect.get(manager, FORMAT) as ResultFormat;
}

export function resolveTerms(
  manager: LockManager,
  options: IdempotentOptions = {},
  label: string,
  wait = DUPLICATE_WAIT,
): IdempotentTerms {
  manager.results();
  // A hold that ended while the work went on would let a duplicate run beside it.
  const defaults = { ...manager.defaults, wait, maxHold: Infinity, reentrant: false };
  const { keepIf } = options;
  if (keepIf != null && typeof keepIf !== 'function') refuse('keepIf', keepIf, 'a function');
  return {
    keepIf,
    format: withTypes(formatOf(manager), options.types),
    settings: resolveSettings(defaults, options, NAMES),
    keep: finiteDuration('keep', options.keep ?? '24h', 1),
    shared: flag('shared', options.shared ?? false),
    reruns: choice('onRollback', options.onRollback ?? 'throw', ['throw', 'rerun']) === 'rerun',
    label: labelOf(options, label),
  };
}

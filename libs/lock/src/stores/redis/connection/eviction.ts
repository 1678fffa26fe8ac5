import type { Context } from '../batching/operation.js';
import type { Info } from './probe.js';
import { SetupError } from '../setup-error.js';

const UNCHECKED =
  'The Redis user may not run INFO, or it names no maxmemory-policy. ' +
  'Locks work, but are safe only under noeviction or a volatile-* policy';

/** What a server's eviction policy means for our keys. */
export interface EvictionVerdict {
  /** Why the server might drop a held lock. */
  readonly unsafe?: SetupError;
  /** Whether keys may have an expiry. Under volatile-*, that would let Redis evict them. */
  readonly expires: boolean;
}

export class Eviction {
  private judged = false;

  constructor(private readonly context: Context) {}

  judge(info: Info = {}): EvictionVerdict {
    const { instance, settings } = this.context;
    const policy = info.maxmemory_policy;
    if (!policy && !this.judged) instance.log.write('warn', 'info', UNCHECKED);
    this.judged = true;
    return {
      unsafe: settings.allowEviction ? undefined : evictionRisk(info),
      expires: policy === 'noeviction' || policy?.startsWith('allkeys') === true,
    };
  }
}

/** Why this server might drop a held lock to make room, if it might. */
export function evictionRisk({ maxmemory_policy: policy, maxmemory }: Info): SetupError | undefined {
  if (!policy || policy === 'noeviction' || policy.startsWith('volatile-')) return undefined;
  if (policy.startsWith('allkeys-') && maxmemory === '0') return undefined;
  return new SetupError(
    `the maxmemory-policy of Redis is ${policy}, so it may evict a held lock. ` +
      'Set it to noeviction or a volatile-* policy, or accept that risk with `allowEviction: true`',
  );
}

import type { Context } from '../batching/operation.js';
import type { Info } from './probe.js';
import { SetupError } from '../setup-error.js';

const UNCHECKED =
  'The Redis user may not run INFO, or it names no maxmemory-policy. ' +
  'Locks work, but are safe only under noeviction or a volatile-* policy';

/** What a server's eviction policy means for our keys. */
export class Eviction {
  /** Why it might drop a held lock. */
  unsafe: SetupError | undefined;
  /** Whether keys may have an expiry. Under volatile-*, that would let Redis evict them. */
  expires = false;
  private judged = false;

  constructor(private readonly context: Context) {}

  /** Gives `true` if keys that were written with an expiry can now be evicted. */
  judge(info: Info = {}): boolean {
    const { instance, settings } = this.context;
    const policy = info.maxmemory_policy;
    const hadExpiries = this.expires;
    this.expires = policy === 'noeviction' || policy?.startsWith('allkeys') === true;
    this.unsafe = settings.allowEviction ? undefined : evictionRisk(info);
    if (!policy && !this.judged) instance.log.write('warn', 'info', UNCHECKED);
    this.judged = true;
    return hadExpiries && !this.expires;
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

import { SetupError } from '../setup-error.js';
import type { Info } from './probe.js';

/** The values of `maxmemory-policy`. */
export const EVICTION_POLICIES = [
  'noeviction',
  'volatile-lru',
  'volatile-lfu',
  'volatile-random',
  'volatile-ttl',
  'allkeys-lru',
  'allkeys-lfu',
  'allkeys-random',
] as const;

/** A server's `maxmemory-policy`. */
export type EvictionPolicy = (typeof EVICTION_POLICIES)[number];

/** What the application says about eviction. */
export interface EvictionSettings {
  readonly allowEviction?: boolean;
  readonly evictionPolicy?: string;
}

/** What a server's eviction policy means for our keys. */
export interface EvictionVerdict {
  /** Why the server might drop a held lock. */
  readonly unsafe?: SetupError;
  /** Whether keys may have an expiry. Under volatile-*, that would let Redis evict them. */
  readonly expires: boolean;
}

export function judgeEviction(
  info: Info | undefined,
  { allowEviction, evictionPolicy }: EvictionSettings,
): EvictionVerdict {
  const told = info?.maxmemory_policy;
  // A stated policy may be out of date, so only one that the server tells allows expiries.
  const expires = told === 'noeviction' || told?.startsWith('allkeys') === true;
  if (allowEviction) return { expires };
  const policy = told ?? evictionPolicy;
  return { expires, unsafe: policy ? evictionRisk({ ...info, maxmemory_policy: policy }) : unknownPolicy() };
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

function unknownPolicy(): SetupError {
  return new SetupError(
    'Redis does not tell its maxmemory-policy, and an allkeys-* policy may evict a held lock. Let the Redis user ' +
      'run INFO, or look the policy up and give it as `evictionPolicy`, or accept that risk ' +
      'with `allowEviction: true`',
  );
}

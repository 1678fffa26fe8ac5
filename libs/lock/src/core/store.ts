import type { Log } from './log.js';

/** The longest lease given by hand-over, and the longest that a silent waiter keeps its place. */
export const HANDOVER_MAX = 10_000;

/** A request for one place on one key. Every operation on it is idempotent by `id`. */
export interface Claim {
  readonly key: string;
  /** The lock's public id, with `/n` after it where one lock makes several claims on a key. */
  readonly id: string;
  /** The most holders that it tolerates, itself included: 1 for a writer, `Infinity` for a reader. */
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  /** Once false, an acquire or renewal that has not been sent must not be. */
  readonly active: boolean;
  /** A hint: it never met another claim on its key. */
  readonly unopposed?: boolean;
}

export interface Grant extends Claim {
  readonly token: number;
}

export interface Failure {
  readonly status: 'unavailable';
  readonly cause: Error;
  /** Whether the store may have applied the operation all the same. */
  readonly sent: boolean;
  readonly retryIn: number;
}

export type Admission =
  | { readonly status: 'granted'; readonly token: number; readonly id?: string }
  /** `fresh`: it took the last place just now. `retryIn`: when a holder's lease may end. */
  | { readonly status: 'queued'; readonly fresh: boolean; readonly retryIn: number }
  /** Not in the queue: it was the last try, or there is no queue to join. */
  | { readonly status: 'busy'; readonly retryAfter: number; readonly retryIn: number }
  | { readonly status: 'forced' };

export interface Standing {
  readonly status: 'ok' | 'gone' | 'forced';
  /** On a release: others have asked for this key. */
  readonly contended?: boolean;
}

export interface Answer<T> {
  readonly status: 'ok';
  readonly value: T;
}

/** Called once, never synchronously, and within a few seconds. */
export type Reply<T> = (answer: T | Failure) => void;

/** One holder of a lock. */
export interface LockHolder {
  id: string;
  /** `host:pid` */
  owner: string;
  token: number;
  /** When it was granted, in milliseconds since 1970 by Redis's clock. */
  since: number;
  /** Milliseconds left of its lease. */
  expiresIn: number;
}

/** Who holds a lock, and how many wait for it. */
export interface LockState {
  holders: LockHolder[];
  waiting: number;
}

/** The verdict on one rate-limited call. */
export interface RateLimitResult {
  allowed: boolean;
  /** Calls left in the current window. */
  remaining: number;
  /** Milliseconds until a call would be allowed; 0 when this one was. */
  retryAfter: number;
}

export interface RateRequest {
  readonly key: string;
  readonly id: string;
  readonly limit: number;
  readonly per: number;
}

/** Asks for the right to run: for a `tick` of a schedule, or else once in `per`, up to `slack` early. */
export interface TurnRequest {
  readonly key: string;
  readonly id: string;
  readonly per: number;
  readonly slack: number;
  readonly tick: number;
}

export type Feature = 'limit' | 'rateLimit' | 'runOnce';

/** What a store tells the process that uses it. These only shorten waits; none is needed for safety. */
export interface StoreHost {
  readonly client: string;
  readonly owner: string;
  readonly log: Log;
  /** The longest lease in use here, or that could be at any moment. */
  longestLease(): number;
  /** `after` is a local time that preceded the grant; without it the grant is only a hint. */
  granted(key: string, id: string, token: number, after: number | undefined): void;
  revoked(id: string): void;
  /** Wake-ups may have been missed. */
  poll(): void;
  /** Writes may have been lost: every lease must be asserted again. */
  reassert(): void;
}

/** One process's use of a store. Each operation is a single attempt; the caller retries. */
export interface StoreSession {
  readonly lacks: readonly Feature[];
  /** Rejects only for a fault in the configuration. */
  open(): Promise<void>;
  close(): void;
  /** Why locks cannot be granted now, if they cannot. */
  problem(): Error | undefined;
  /** Without `queue`, a claim that cannot be granted also gives up any place that it had. */
  acquire(claim: Claim, queue: boolean, reply: Reply<Admission>): void;
  renew(grant: Grant, ttl: number, reply: Reply<Standing>): void;
  /** Ends a claim, whether it holds or waits. */
  release(claim: Claim, reply: Reply<Standing>): void;
  /** Ends a fixed lease by its public id, or revokes a renewing one. */
  evict(key: string, id: string, reply: Reply<Answer<boolean>>): void;
  /** Revokes every present holder. Not idempotent: a second call may meet the next holder. */
  force(key: string, reply: Reply<Answer<boolean>>): void;
  inspect(key: string, reply: Reply<Answer<LockState>>): void;
  /** Keys that may be locked, each once. */
  keys(prefix: string): AsyncIterable<string> | Iterable<string>;
  rate(request: RateRequest, reply: Reply<Answer<RateLimitResult>>): void;
  turn(request: TurnRequest, reply: Reply<Answer<boolean>>): void;
}

/** Where locks are kept. `MemoryLockStore` is the one that applications construct. */
export interface LockStore {
  connect(host: StoreHost): StoreSession;
}

export function failure(cause: Error, sent: boolean, retryIn = 25): Failure {
  return { status: 'unavailable', cause, sent, retryIn };
}

export function publicId(claimId: string): string {
  const slash = claimId.indexOf('/');
  return slash < 0 ? claimId : claimId.slice(0, slash);
}

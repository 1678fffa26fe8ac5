// The contract between the core and the places where locks are kept.
import type { Log } from '../log.js';
import type { LockMeta, Note } from '../note.js';
import type { Scheduler } from '../time/scheduler.js';
import { RETRY_SOON } from '../time/time-limits.js';

/** A request for one place on one key. Every operation on it is idempotent by `id`. */
export interface Claim {
  readonly key: string;
  /** The lock's public id, with `/…` after it where one lock makes several claims on a key. */
  readonly id: string;
  /** The most holders that it tolerates, itself included: 1 for a writer, `Infinity` for a reader. */
  readonly limit: number;
  readonly ttl: number;
  /** It is not renewed, and another process may end or adopt it. */
  readonly fixed: boolean;
  readonly note?: Note;
  /** Once false, an acquire or renewal that has not been sent must not be. */
  readonly active: boolean;
  /** It takes over a fixed lease, which is fixed again if the claim is withdrawn. */
  readonly adopts?: boolean;
  /** A hint: it never met another claim on its key. */
  readonly unopposed?: boolean;
  /** Keys were deleted from the store while it was held, so a server that is silent must not be assumed to have it. */
  readonly metDeletion?: boolean;
}

/** A claim that holds its lock. */
export interface Grant extends Claim {
  readonly token: number;
  /** Milliseconds left of its lease. */
  timeLeft(): number;
}

export interface Failure {
  readonly status: 'unavailable';
  readonly cause: Error;
  /** Whether the store may have applied the operation all the same. */
  readonly sent: boolean;
  /** When to try again. */
  readonly retryIn: number;
  /** Set during a quiet period: how long that may last. */
  readonly retryAfter?: number;
  /** Set if Redis answers, and the store is only getting ready for its first lock: how long that may take. */
  readonly startingUp?: number;
}

/** `id` and `limit` are given where they differ from the claim's. */
export interface Granted {
  readonly status: 'granted';
  readonly token: number;
  readonly id?: string;
  readonly limit?: number;
}

/** `retryIn` is when to ask again, such as when a holder's lease may end. */
export type Waiting =
  /** `justJoined`: it took the last place just now. */
  | { readonly status: 'queued'; readonly justJoined: boolean; readonly retryIn: number }
  /** Not in the queue: it was the last try, or there is no queue to join. */
  | { readonly status: 'busy'; readonly retryAfter: number; readonly retryIn: number };

export type Admission = Granted | Waiting | { readonly status: 'forced' };

/** Whether the store had the claim. */
export interface ClaimStatus {
  readonly status: 'ok' | 'gone' | 'forced';
  /** On a release: others have asked for this key. */
  readonly contended?: boolean;
}

export interface Answer<T> {
  readonly status: 'ok';
  readonly value: T;
}

/** The answer to a write that was asked to release its lock as well. */
export interface LastWrite<T> extends Answer<T> {
  readonly released?: boolean;
}

/** It takes as long as Redis does, and rejects only for a `CallDeadline`. */
export type Reply<T> = Promise<T | Failure>;

/** The end of a caller's patience. What is made through it rejects then, at the latest. */
export interface CallDeadline {
  promise<T>(start: (resolve: (value: T) => void) => void): Promise<T>;
  /** For a promise that never rejects. */
  race<T>(promise: Promise<T>): Promise<T>;
}

/** One call that waits for a lock. */
export interface LockWaiter {
  id: string;
  /** `host:pid` */
  owner: string;
  /** `Class.method` for a decorator, else the call's `label`. Empty if the claim has none. */
  label: string;
  /** What the module's `meta` gave, and the trace id. */
  meta: LockMeta;
}

/** One holder of a lock. */
export interface LockHolder extends LockWaiter {
  token: number;
  /** When it was granted, in milliseconds since 1970 by Redis's clock. */
  since: number;
  /** Milliseconds left of its lease. */
  expiresIn: number;
  /** It has been released by force, and keeps the lock until its work stops or its lease ends. */
  forced: boolean;
}

export const WAITERS_SHOWN = 10;

/** Who holds a lock, and how many wait for it. */
export interface LockState {
  holders: LockHolder[];
  waiting: number;
  /** The first ten, in order. */
  waiters: LockWaiter[];
}

/**
 * One instance's use of a store. Each operation is a single attempt, and the caller retries.
 * One that has an `expiresAt` is not sent after that local time, and Redis refuses it if it arrives much later.
 */
export interface Store {
  /** Rejects only for a fault in the configuration. */
  open(): Promise<void>;
  close(): Promise<void>;
  /** Why locks cannot be granted, if that has lasted long enough for callers to notice. */
  outage(): Error | undefined;
  /** Without `queue`, a claim that cannot be granted also gives up any place that it had. */
  acquire(claim: Claim, queue: boolean, expiresAt: number, deadline?: CallDeadline): Reply<Admission>;
  /** Gives the claim the place and token of the fixed lease that has its public id. */
  adopt(claim: Claim, expiresAt: number): Reply<Granted | { readonly status: 'gone' }>;
  /** Makes the lease last `span` from now. One that would last longer is cut short only if `exact`. */
  renew(grant: Grant, span: number, exact: boolean): Reply<ClaimStatus>;
  /** Ends a claim, whether it holds or waits. */
  release(claim: Claim | Grant, deadline?: CallDeadline): Reply<ClaimStatus>;
  /** Whether one server has every key, so that a single request can use this lock together with other keys. */
  onOneServer?(key: string): boolean;
  /** The claim may never be released, so a store whose keys do not expire must clear it away later. */
  leaveBehind?(claim: Claim): void;
  /** Ends a fixed lease by its public id, or revokes a renewing one. */
  evict(key: string, id: string): Reply<Answer<boolean>>;
  /** Revokes every present holder. Not idempotent: a second call may meet the next holder. */
  force(key: string): Reply<Answer<boolean>>;
  inspect(key: string): Reply<Answer<LockState>>;
  /** Keys that may be locked, each once. */
  keys(prefix: string): AsyncIterable<string> | Iterable<string>;
}

/**
 * - `'in time'`: after a restart or failover, and nothing has been granted since.
 * - `'late'`: likewise, but the quiet period is over.
 * - `'deletion'`: by a flush, or key by key while locks went on being granted.
 */
export type DataLoss = 'in time' | 'late' | 'deletion';

/** The instance, as its store sees it. */
export interface Instance {
  readonly id: string;
  /** `host:pid` */
  readonly owner: string;
  readonly log: Log;
  readonly scheduler: Scheduler;
  /** How long a holder here could go on, at most, without a word from the store. */
  longestLease(): number;
  leases(): Iterable<Grant>;
  /**
   * `after` is a local time that preceded the grant. Without it, this is only a hint to ask,
   * or a question about a holder. A claim that the instance does not know is withdrawn.
   */
  granted(key: string, id: string, token: number, after: number | undefined): void;
  revoked(id: string, why?: string): void;
  /** Wake-ups may have been missed. */
  recheck(): void;
  /** Writes may have been lost. */
  dataLost(loss: DataLoss): void;
  /** The quiet period that followed is over. */
  recovered(): void;
  /** Takes out of the store a claim that has ended here. */
  withdraw(claim: Claim): void;
}

export function failure(cause: Error, sent: boolean, retryIn = RETRY_SOON): Failure {
  return { status: 'unavailable', cause, sent, retryIn };
}

export function answer<T>(value: T): Answer<T> {
  return { status: 'ok', value };
}

export function publicId(claimId: string): string {
  const slash = claimId.indexOf('/');
  return slash < 0 ? claimId : claimId.slice(0, slash);
}

import type { Cancellation } from '../time/cancellation.js';
import type { Settings } from '../options.js';
import type { Piggyback } from './piggyback.js';

/** What one call asks for. */
export interface LockRequest {
  readonly keys: readonly string[];
  readonly settings: Settings;
  readonly label: string;
  readonly cancellation?: Cancellation;
  /** The public id of a fixed lease to take over, in place of queuing. */
  readonly adopts?: string;
  /** The caller releases the lock itself, or hands it on. */
  readonly manual?: boolean;
  /** The lock is meant to be held for long, as a leader's is, so a long hold is not logged. */
  readonly standing?: boolean;
  /** From `tryAcquire`. Finding the caller's own lock in the way is then not logged as a deadlock. */
  readonly tentative?: boolean;
  /** A stream that the work returns frees the lock as soon as it is unsubscribed. */
  readonly freesOnUnsubscribe?: boolean;
  /** The work may write to a database, so `settings.untilCommit` applies. */
  readonly writes?: boolean;
  /** The decorator that makes the call. */
  readonly policy?: object;
  /** For a call with one key. */
  readonly piggyback?: Piggyback<unknown>;
}

import type { Cancellation } from '../../core/cancellation.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { Fingerprint } from './fingerprint.js';
import type { Flight } from './flight.js';
import type { KeptResult } from './kept-result.js';
import type { IdempotentTerms } from './terms.js';

/** The part of a fingerprint that is known only once the work has read it. */
export interface StreamedInput {
  /** Of what has been read, if anything. */
  summary(): string | undefined;
  /** Uses the input up. */
  repeats(summary: string): Promise<boolean>;
}

/** On a route, the response is remembered in place of the value, and the lock is held until it is known. */
export interface Route<T> {
  /**
   * Gives the function that waits for the response, or nothing if none will come of this value.
   * `succeeded` says whether the code around the method did.
   */
  responseOf(
    value: T,
    lock: HeldLock,
    flight: Flight,
  ): ((succeeded: boolean) => Promise<KeptResult>) | undefined;
  /** Likewise for what the exception filters make of an error. */
  responseOfError(flight: Flight): Promise<KeptResult | undefined> | undefined;
  /** The error that the handler has passed to Express's `next`, if any. */
  passedError(): unknown;
}

export interface IdempotentCall<T> {
  readonly terms: IdempotentTerms;
  readonly key: string;
  readonly fingerprint: Fingerprint;
  readonly streamed?: StreamedInput;
  readonly cancellation?: Cancellation;
  /** The decorator that makes the call. */
  readonly policy?: object;
  work(lock: HeldLock): Promise<T>;
  /** After the work has thrown `LockLostError`: what the method itself gave, if it returned. */
  returned?(): { value: unknown } | undefined;
  readonly route?: Route<T>;
}

export type Replay = Exclude<KeptResult, { unkept: string } | { error: unknown }>;

/** What the work gave, or the remembered result. */
export type Answer<T> = { first: T } | { replay: Replay };

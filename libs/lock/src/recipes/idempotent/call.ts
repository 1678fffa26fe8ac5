import type { Cancellation } from '../../core/cancellation.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { KeptResult } from './kept-result.js';
import type { IdempotentTerms } from './terms.js';

/** The part of a fingerprint that is known only once the work has read it. */
export interface StreamedInput {
  /** Of what has been read, if anything. */
  summary(): string | undefined;
  /** Uses the input up. */
  repeats(summary: string): Promise<boolean>;
}

/** Gives the response once it has been sent. `succeeded` says whether the code around the method did. */
export type AwaitResponse = (succeeded: boolean) => Promise<KeptResult>;

export interface IdempotentCall<T> {
  readonly terms: IdempotentTerms;
  readonly key: string;
  readonly fingerprint: string;
  readonly streamed?: StreamedInput;
  readonly cancellation?: Cancellation;
  /** The decorator that makes the call. */
  readonly policy?: object;
  work(lock: HeldLock): Promise<T>;
  /** After the work has thrown `LockLostError`: what the method itself gave, if it returned. */
  returned?(): { value: unknown } | undefined;
  /**
   * On a route, the response is remembered in place of the value, and the lock is held until it is known.
   * Gives nothing if no response will come of this value. `abandoned`: the outer code no longer waits for it.
   * `whenStored` waits until the result is safe, and the lock released.
   */
  response?(
    value: T,
    lock: HeldLock,
    abandoned: boolean,
    whenStored: () => Promise<void>,
  ): AwaitResponse | undefined;
}

export type Replay = Exclude<KeptResult, { unkept: string }>;

/** What the work gave, or the remembered result. */
export type Answer<T> = { first: T } | { replay: Replay };

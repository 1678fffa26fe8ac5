import type { Cancellation } from '../../core/time/cancellation.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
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
  /** The work starts. `insideWork` says whether the code that calls it is part of the work. */
  record(insideWork: () => boolean): void;
  /**
   * Gives the function that waits for the response, or nothing if none will come of this value.
   * `succeeded` says whether the code around the method did.
   */
  responseOf(
    value: T,
    lock: HeldLock,
    flight: Flight,
  ): ((succeeded: boolean) => Promise<KeptResult>) | undefined;
  /** What to remember of a value of which no response has come. */
  withoutResponse(value: T): KeptResult;
  /** As `responseOf`, for what the exception filters make of an error. */
  responseOfError(flight: Flight): Promise<KeptResult | undefined> | undefined;
  /** The error that the handler has passed to Express's `next`, if any. */
  readonly passedError: unknown;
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
  /** Whether the method itself has started, where the work begins with other decorators. */
  started?(): boolean;
  /** After the work has thrown `LockLostError`: what the method itself gave, if it returned. */
  returned?(): { value: unknown } | undefined;
  readonly route?: Route<T>;
}

export type Replay = Exclude<KeptResult, { unkept: string } | { error: unknown }>;

/** What the work gave, or the remembered result. */
export type Answer<T> = { first: T } | { replay: Replay };

/** A response has no value any more. Its body is the nearest thing, and is what interceptors see of a replay. */
export function valueOf(outcome: Answer<unknown>): unknown {
  if ('first' in outcome) return outcome.first;
  if ('value' in outcome.replay) return outcome.replay.value;
  const { status, headers, body } = outcome.replay.response;
  // As @Redirect() expects it.
  if (status >= 300 && status < 400 && headers.location) return { url: headers.location, statusCode: status };
  if (body.length === 0) return undefined;
  try {
    return /json/.test(headers['content-type'] ?? '') ? JSON.parse(body.toString()) : body.toString();
  } catch {
    return undefined;
  }
}

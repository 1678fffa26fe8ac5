import { HttpException } from '@nestjs/common';

/** Tells the errors apart on any transport. */
export type LockErrorCode =
  | 'LOCK_BUSY'
  | 'LOCK_UNAVAILABLE'
  | 'RATE_LIMITED'
  | 'LOCK_LOST'
  | 'LOCK_DEADLOCK'
  | 'IDEMPOTENCY_MISMATCH'
  | 'RESULT_NOT_KEPT';

const KIND = Symbol.for('nestjs-locked.error');

/** The base of every lock error. Its message reaches clients, so `key` and `cause` are kept out of it. */
export class LockError extends HttpException {
  /** For logs. */
  declare readonly key: string;

  constructor(
    readonly code: LockErrorCode,
    status: number,
    message: string,
    key: string,
    cause?: unknown,
  ) {
    super({ statusCode: status, message, code }, status);
    conceal(this, 'key', key);
    conceal(this, 'cause', cause);
  }

  /** An application can load both builds of this package, and then has two of each class. */
  static override [Symbol.hasInstance](value: unknown): boolean {
    if (Function.prototype[Symbol.hasInstance].call(this, value)) return true;
    if (!Object.hasOwn(this.prototype, KIND) || typeof value !== 'object' || value === null) return false;
    return KIND in value && (this === LockError || value[KIND] === Reflect.get(this.prototype, KIND));
  }
}

/** The wait ended while others held the lock. HTTP 409. */
export class LockBusyError extends LockError {
  constructor(
    key: string,
    /** Milliseconds left of the present holder's lease. */
    readonly retryAfter: number,
    cause?: unknown,
  ) {
    super('LOCK_BUSY', 409, 'Failed to acquire lock', key, cause);
  }
}

/** Redis gave no safe answer, and the work did not run. HTTP 503. */
export class LockUnavailableError extends LockError {
  constructor(
    key: string,
    cause?: unknown,
    /** Milliseconds after which a retry makes sense. */
    readonly retryAfter: number = 1000,
  ) {
    super('LOCK_UNAVAILABLE', 503, 'Lock service unavailable', key, cause);
  }
}

/** The call is over its rate limit. HTTP 429. */
export class RateLimitError extends LockError {
  constructor(
    key: string,
    /** Milliseconds until a call would be allowed. */
    readonly retryAfter: number,
  ) {
    super('RATE_LIMITED', 429, 'Too many requests', key);
  }
}

/** The work ran, but its lock was lost, forced or past `maxHold` first. Also `signal.reason`. HTTP 500. */
export class LockLostError extends LockError {
  /** What the work returned. */
  declare readonly result: unknown;

  constructor(key: string, cause?: unknown, result?: unknown) {
    super('LOCK_LOST', 500, 'The lock was lost before the work ended', key, cause);
    conceal(this, 'result', result);
  }
}

/** The wait ended, and the holder is the caller's own call chain. HTTP 500. */
export class LockDeadlockError extends LockError {
  constructor(key: string) {
    const message =
      'This call waited for a lock that its own call chain holds. ' +
      'Pass `reentrant: true` to join it; a reader cannot become a writer';
    super('LOCK_DEADLOCK', 500, message, key);
  }
}

/** An idempotency key came again with a different fingerprint. The work did not run. HTTP 422. */
export class IdempotencyMismatchError extends LockError {
  constructor(key: string) {
    super('IDEMPOTENCY_MISMATCH', 422, 'The idempotency key was already used for a different request', key);
  }
}

/** The work has run, but its result could not be remembered. `cause` says why. HTTP 410. */
export class ResultNotKeptError extends LockError {
  constructor(key: string, cause?: unknown) {
    super('RESULT_NOT_KEPT', 410, 'This has already run, but its result cannot be given again', key, cause);
  }
}

/** Whether it turns a call away for now, so that the same call may succeed after `retryAfter`. */
export function isRefusal(error: unknown): error is LockBusyError | LockUnavailableError | RateLimitError {
  return (
    error instanceof LockBusyError || error instanceof LockUnavailableError || error instanceof RateLimitError
  );
}

const kinds = {
  LockError,
  LockBusyError,
  LockUnavailableError,
  RateLimitError,
  LockLostError,
  LockDeadlockError,
  IdempotencyMismatchError,
  ResultNotKeptError,
};
for (const [kind, { prototype }] of Object.entries(kinds))
  Object.defineProperty(prototype, KIND, { value: kind });

/** Not enumerable, so that a filter which serializes the whole error sends none of these. */
function conceal(error: Error, name: string, value: unknown): void {
  Object.defineProperty(error, name, { value, enumerable: false, writable: true, configurable: true });
}

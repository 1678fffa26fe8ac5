import type { ResultStore } from '../contract/result-store.js';
import type { Cancellation } from './cancellation.js';
import { now } from './clock.js';
import { LockUnavailableError } from '../errors.js';
import type { Scheduler, Task } from './scheduler.js';
import type { CallDeadline, Failure } from '../contract/store.js';
import { BLOCKED_AFTER, CATCH_UP, GRACE, OUT_OF_TOUCH, QUIET_MIN } from './time-limits.js';

const NO_ANSWER = new Error('Redis did not answer in time');

/** When one call stops waiting: at the end of its `wait` plus a grace for Redis to answer, or when cancelled. */
export class Deadline implements Task, CallDeadline {
  readonly start = now();
  readonly waitEnd: number;
  /** When the grace ends. */
  due = Infinity;
  slot = -1;
  /** Tells when the key's bytes last moved. While they do, the grace is counted from then, for up to 30 s more. */
  transfers: Pick<ResultStore, 'progressAt'> | undefined = undefined;
  private readonly unwatch: (() => void) | undefined;
  /** Reject the promises that are waiting under this deadline. A call for several keys has several. */
  private rejecters: ((reason: unknown) => void)[] = [];
  private racing = 0;
  private outcome: { reason: unknown } | undefined = undefined;
  private failure: Failure | undefined = undefined;
  private caughtUp = false;
  private paused = false;

  constructor(
    readonly scheduler: Scheduler,
    /** The key that the call is busy with, for its error. */
    public key: string,
    wait: number,
    cancellation?: Cancellation,
  ) {
    this.waitEnd = this.start + wait;
    scheduler.schedule(this, this.waitEnd + GRACE);
    this.unwatch = cancellation?.watch((reason) => this.cancel(reason));
  }

  promise<T>(start: (resolve: (value: T) => void) => void): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.outcome) reject(this.outcome.reason);
      if (this.racing++ === 0) this.rejecters = [reject];
      else this.rejecters.push(reject);
      start((value) => {
        this.racing--;
        resolve(value);
      });
    });
  }

  race<T>(promise: Promise<T>): Promise<T> {
    return this.promise((resolve) => void promise.then(resolve));
  }

  cancel(reason: unknown): void {
    this.outcome ??= { reason };
    for (const reject of this.rejecters) reject(reason);
  }

  /** Remembers why the last try failed, if it did. */
  heard(answer: { readonly status: string }): void {
    this.failure = answer.status === 'unavailable' ? (answer as Failure) : undefined;
    // A script's first call on a new Redis would otherwise always fail, unless it had a long `wait`.
    if (this.failure?.startingUp) this.allowForPause(this.failure.startingUp);
  }

  /** Makes room, once, for a pause of that length. */
  allowForPause(span = QUIET_MIN): void {
    if (this.paused) return;
    this.paused = true;
    this.scheduler.schedule(this, Math.max(this.due, now() + span + GRACE / 2));
  }

  unavailable(): LockUnavailableError {
    const { cause = NO_ANSWER, retryAfter = 0 } = this.failure ?? {};
    return new LockUnavailableError(this.key, cause, Math.max(retryAfter, 1000));
  }

  ring(): void {
    const progressAt = this.transfers?.progressAt?.(this.key) ?? -Infinity;
    const extended = Math.min(progressAt + GRACE, this.waitEnd + OUT_OF_TOUCH);
    if (now() < extended) return this.scheduler.schedule(this, extended);
    // A process that was blocked gets a moment, once, to read the answers that are already in its sockets.
    if (this.caughtUp || now() - this.due <= BLOCKED_AFTER) return this.cancel(this.unavailable());
    this.caughtUp = true;
    this.scheduler.schedule(this, now() + CATCH_UP);
  }

  dispose(): void {
    this.scheduler.cancel(this);
    this.unwatch?.();
  }
}

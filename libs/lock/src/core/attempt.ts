import type { Cancellation } from './cancellation.js';
import { type Desk, GRACE, NO_ANSWER, type Waiter } from './desk.js';
import { LockBusyError, LockUnavailableError } from './errors.js';
import { Lease } from './lease.js';
import { Line } from './line.js';
import type { Settings } from './options.js';
import { type Admission, type Failure, HANDOVER_MAX } from './store.js';
import { now, Timed } from './timed.js';

/** Asking again renews a grant, so a claim that can never use one would keep everyone else out. */
const LATE_GRANTS_MAX = 3;

/** What the claims of one call share. */
export interface Call {
  readonly settings: Settings;
  readonly cancellation: Cancellation | undefined;
  readonly waitEnd: number;
  /** Called whenever a claim finds that it has to wait. */
  queued(): void;
}

/** One claim, from its first request until it is granted or gives up. */
export class Attempt extends Timed implements Waiter {
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  active = true;
  place = -1;
  private line: Line | undefined = undefined;
  private asking = false;
  private askAgain = false;
  /** The store may hold a place or a grant for it. */
  private known = false;
  private failure: Failure | undefined = undefined;
  private lateGrants = 0;
  private giveUpAt: number;
  private readonly unwatch: (() => void) | undefined;

  constructor(
    private readonly desk: Desk,
    private readonly call: Call,
    readonly key: string,
    readonly id: string,
    private readonly waitEnd: number,
    private readonly resolve: (lease: Lease) => void,
    private readonly reject: (error: unknown) => void,
  ) {
    super();
    this.limit = call.settings.limit;
    this.ttl = call.settings.ttl;
    this.fixed = !call.settings.renew;
    this.giveUpAt = call.waitEnd + GRACE;
    this.unwatch = call.cancellation?.watch((reason) => this.fail(reason));
    desk.waiters.add(this);
    const time = now();
    this.wakeAt(waitEnd > time ? waitEnd : this.giveUpAt);
    this.ask(time);
  }

  get unopposed(): boolean {
    return this.limit === 1 && !this.line;
  }

  ask(sentAt = now()): void {
    if (!this.active) return;
    this.askAgain = this.asking;
    if (this.asking) return;
    this.asking = true;
    // The last try also leaves the queue, so its answer is final either way.
    const last = sentAt >= this.waitEnd;
    this.desk.store.acquire(this, !last, (answer) => {
      this.asking = false;
      if (this.active) this.hear(answer, sentAt, last);
    });
  }

  wake(): void {
    const time = now();
    if (time < this.giveUpAt) {
      this.wakeAt(this.giveUpAt);
      this.ask();
    } else if (time > this.giveUpAt + 100) {
      // This process stalled, not Redis: its answer may be waiting in the socket.
      this.giveUpAt = time + 250;
      this.wakeAt(this.giveUpAt);
      this.ask();
    } else this.refuse(this.failure?.cause ?? NO_ANSWER);
  }

  handedOver(token: number, after: number | undefined): void {
    const span = Math.min(this.ttl, HANDOVER_MAX);
    // A fixed lease is promised whole, and asking again starts it anew.
    if (after === undefined || this.fixed || !fresh(after, span)) this.ask();
    else this.enter(this.id, token, after, span, false);
  }

  refuse(cause: Error): void {
    this.fail(new LockUnavailableError(this.key, cause, Math.max(this.failure?.retryIn ?? 0, 1000)));
  }

  private hear(answer: Admission | Failure, sentAt: number, last: boolean): void {
    this.known = answer.status === 'unavailable' ? this.known || answer.sent : answer.status !== 'busy';
    this.failure = answer.status === 'unavailable' ? answer : undefined;
    if (answer.status === 'granted') {
      if (fresh(sentAt, this.ttl)) this.enter(answer.id ?? this.id, answer.token, sentAt, this.ttl, true);
      else if (++this.lateGrants < LATE_GRANTS_MAX) this.ask();
      else this.refuse(new Error('Redis keeps taking over half of `ttl` to answer; set a longer `ttl`'));
    } else if (answer.status === 'forced') {
      this.refuse(new Error('the lock was released by force before the work began'));
    } else if (answer.status === 'busy' && last) {
      this.fail(new LockBusyError(this.key, answer.retryAfter));
    } else if (answer.status === 'unavailable' && last) {
      if (now() + answer.retryIn >= this.giveUpAt) this.refuse(answer.cause);
      else this.wakeAt(now() + answer.retryIn);
    } else {
      (this.line ??= Line.of(this.desk, this.key)).stay(this, answer);
      // After joining the line, since a subscriber may cancel the call.
      if (answer.status !== 'unavailable') this.call.queued();
      if (this.askAgain) this.ask();
    }
  }

  private enter(id: string, token: number, from: number, span: number, unannounced: boolean): void {
    this.finish(unannounced);
    this.resolve(new Lease(this.desk, this, id, token, from, span));
  }

  private fail(error: unknown): void {
    if (!this.active) return;
    this.finish(false);
    if (this.known || this.asking) this.desk.release(this);
    this.reject(error);
  }

  private finish(unannounced: boolean): void {
    this.active = false;
    this.sleep();
    this.unwatch?.();
    this.desk.waiters.delete(this);
    this.line?.leave(this, unannounced);
  }
}

/** A grant that arrives late may be about to pass to someone else, or have done so. */
function fresh(from: number, span: number): boolean {
  return now() - from < span / 2;
}

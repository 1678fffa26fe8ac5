import { Attempt, type Call } from './attempt.js';
import { type Cancellation, either, fromSignal } from './cancellation.js';
import { type Frame, innermost } from './chain.js';
import type { Desk } from './desk.js';
import { LockBusyError, LockDeadlockError, LockUnavailableError } from './errors.js';
import { channels } from './events.js';
import { Hold } from './hold.js';
import type { Lease } from './lease.js';
import type { Settings } from './options.js';
import { leaveAll, Seat } from './seat.js';
import { Alarm, now } from './timed.js';

/** Past this many waiting claims in a process, new calls are refused rather than left to fill the heap. */
export const PENDING_MAX = 250_000;

export interface LockRequest {
  readonly keys: readonly string[];
  readonly settings: Settings;
  readonly label: string;
  readonly cancellation?: Cancellation;
  /** `'handle'`: the caller releases it. `'standing'`: it is meant to be held for long. */
  readonly use?: 'handle' | 'standing';
}

/** One call's way to all of its keys, or none. */
export class Acquisition implements Call {
  readonly settings: Settings;
  readonly cancellation: Cancellation | undefined;
  readonly waitEnd: number;
  private readonly start = now();
  private readonly chain: Frame | undefined = innermost();
  private readonly id: string;
  private seats: Seat[] = [];
  private claims = 0;
  private waited = false;
  private warning: Alarm | undefined = undefined;

  constructor(
    private readonly desk: Desk,
    private readonly request: LockRequest,
  ) {
    const settings = (this.settings = request.settings);
    this.cancellation = either(request.cancellation, settings.signal && fromSignal(settings.signal));
    this.waitEnd = this.start + settings.wait;
    this.id = desk.newId();
  }

  /** Calls back in the caller's context. No other code runs between the last check of the leases and `granted`. */
  run(granted: (hold: Hold) => void, refused: (error: unknown) => void): void {
    const { keys } = this.request;
    const giveUp = (error: unknown): void => {
      this.warning?.sleep();
      const shown = this.explain(error);
      leaveAll(this.seats, () => refused(shown));
      // An unreachable store would only hold up the refusal.
      if (error instanceof LockUnavailableError) refused(shown);
    };
    const enter = (taken: Seat | void): void => {
      let hold: Hold;
      try {
        if (taken) this.seats = [taken];
        hold = this.enter();
      } catch (error) {
        return giveUp(error);
      }
      granted(hold);
    };
    (keys.length > 1 ? this.takeAll() : this.take(keys[0])).then(enter, giveUp);
  }

  queued(): void {
    if (this.waited) return;
    this.waited = true;
    const { keys, label } = this.request;
    if (channels.waiting.hasSubscribers) channels.waiting.publish({ key: keys[0], keys, label });
    const own = this.waitEnd === Infinity && keys.find((key) => this.blocksItself(key));
    if (!own) return;
    this.warning = new Alarm(() => {
      if (this.blocksItself(own)) this.logDeadlock(own);
    }).in(this.settings.ttl);
  }

  private enter(): Hold {
    const { seats } = this;
    this.warning?.sleep();
    this.cancellation?.throwIfCancelled();
    const time = now();
    for (const { lease } of seats)
      if (!lease.holds(time)) throw new LockUnavailableError(lease.key, lease.loss);
    const { keys, label, use } = this.request;
    for (const { lease, outer } of seats) {
      if (outer) continue;
      lease.drains = !(lease.fixed && use === 'handle');
      lease.begin(time, this.settings.maxHold, use !== 'standing' && !lease.fixed);
    }
    const hold = new Hold(this.desk, keys, seats, label, time);
    hold.parent = this.chain;
    if (channels.granted.hasSubscribers) channels.granted.publish(hold.event({ waited: time - this.start }));
    return hold;
  }

  /**
   * Waits for keys in sorted order only, so calls cannot deadlock. Free keys are tried many at a time,
   * and those beyond the first busy one are given back before waiting for it.
   */
  private async takeAll(): Promise<void> {
    const { seats } = this;
    const sorted = this.request.keys.toSorted();
    const joins = sorted.some((key) => this.joinable(key));
    for (let width = 1; seats.length < sorted.length;) {
      const keys = sorted.slice(seats.length, seats.length + width);
      const tries = await Promise.allSettled(
        width > 1 ? keys.map((key) => this.claim(key, 0)) : [this.take(keys[0])],
      );
      let refusal: PromiseRejectedResult | undefined;
      for (const tried of tries) {
        if (tried.status === 'rejected') refusal ??= tried;
        else if (refusal) tried.value.lease.release();
        else seats.push(tried.value);
      }
      if (refusal && (width === 1 || !(refusal.reason instanceof LockBusyError))) throw refusal.reason;
      width = refusal || joins ? 1 : width * 8;
    }
    if (!this.settings.renew) await Promise.all(seats.map((seat) => seat.outer ?? this.restart(seat.lease)));
    const places = new Map(this.request.keys.map((key, place) => [key, place]));
    seats.sort((one, other) => places.get(one.lease.key)! - places.get(other.lease.key)!);
  }

  /** Fixed leases that were granted at different times all start now. */
  private async restart(lease: Lease): Promise<void> {
    const trouble = await lease.extend(lease.ttl).catch(() => lease.loss);
    if (trouble) throw new LockUnavailableError(lease.key, trouble);
  }

  private take(key: string): Promise<Seat> {
    this.cancellation?.throwIfCancelled();
    return this.joinable(key)?.join(this) ?? this.claim(key, this.waitEnd);
  }

  private claim(key: string, waitEnd: number): Promise<Seat> {
    const { desk } = this;
    return new Promise((resolve, reject) => {
      if (desk.refusing) throw new LockUnavailableError(key, new Error('the application has shut down'));
      if (desk.waiters.size >= PENDING_MAX) {
        throw new LockUnavailableError(
          key,
          new Error(`${PENDING_MAX} claims are already waiting in this process`),
        );
      }
      desk.noteLease(this.settings.ttl);
      const id = this.claims++ === 0 ? this.id : `${this.id}/${this.claims}`;
      new Attempt(desk, this, key, id, waitEnd, (lease) => resolve(new Seat(lease)), reject);
    });
  }

  /** The innermost seat that this call chain has on `key`. */
  private own(key: string): Seat | undefined {
    for (let frame = this.chain; frame; frame = frame.parent) {
      if (!(frame instanceof Hold) || frame.desk !== this.desk) continue;
      const seat = frame.seats[frame.keys.indexOf(key)];
      if (seat?.taken) return seat;
    }
    return undefined;
  }

  /** A call joins only a lock at least as strict as the one it asks for, so a reader never becomes a writer. */
  private joinable(key: string): Seat | undefined {
    const seat = this.settings.reentrant ? this.own(key) : undefined;
    return seat && seat.lease.limit <= this.settings.limit ? seat : undefined;
  }

  private blocksItself(key: string): boolean {
    const lease = this.own(key)?.lease;
    if (!lease?.active || this.joinable(key)) return false;
    // Among permits, a place comes free without the caller's own ending.
    const limit = Math.min(lease.limit, this.settings.limit);
    return limit === 1 || limit === Infinity;
  }

  private logDeadlock(key: string): void {
    const message = `${this.request.label} waited for "${key}", which its own call chain holds. See \`reentrant\``;
    this.desk.log.write('error', 'deadlock', message);
  }

  private explain(error: unknown): unknown {
    const busy = error instanceof LockBusyError;
    if (!busy && !(error instanceof LockUnavailableError)) return error;
    const { keys, label } = this.request;
    const shown = busy && this.blocksItself(error.key) ? new LockDeadlockError(error.key) : error;
    // Nest logs no HttpException, and this one is a bug in the caller, unless that only asked.
    if (shown !== error && label !== 'tryAcquire') this.logDeadlock(error.key);
    const event = { key: keys[0], keys, label, waited: now() - this.start, error: shown };
    channels[busy ? 'busy' : 'unavailable'].publish(event);
    return shown;
  }
}

import type { Indexed } from './claim-index.js';
import { Alarm, now } from '../time/clock.js';
import type { Deadline } from '../time/deadline.js';
import type { Note } from '../note.js';
import type { Settings } from '../options.js';
import type { Task } from '../time/scheduler.js';
import type { Claim, Failure, Granted, Waiting } from '../contract/store.js';
import { keepAliveInterval, recheckInterval } from '../time/time-limits.js';

/** A grant that came as a wake-up, and a local time that preceded it. */
export interface Handover extends Granted {
  readonly after: number;
}

/** A claim, from its first request until it is granted or gives up. */
export class Waiter implements Claim, Indexed, Task {
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  active = true;
  place = -1;
  due = Infinity;
  slot = -1;
  unopposed: boolean;
  adopts = false;
  handover: Handover | undefined = undefined;
  /** A wake-up has come since the waiter last asked the store, so it must not go to sleep. */
  hasNews = false;
  private resume: (() => void) | undefined = undefined;

  constructor(
    readonly key: string,
    readonly id: string,
    readonly note: Note,
    settings: Settings,
    readonly deadline: Deadline,
    /** Its caller holds another lock, and shutdown lets that work finish. */
    readonly nested: boolean,
    /** It may wait for days, as a leader's rival does, so a moment's delay matters less than idle requests. */
    readonly patient = false,
  ) {
    this.limit = settings.limit;
    this.ttl = settings.ttl;
    this.fixed = !settings.renew;
    this.unopposed = this.limit === 1;
  }

  /** Until that time, or until it is woken. Throws if its call ends first. */
  sleepUntil(time: number): Promise<void> {
    this.deadline.scheduler.schedule(this, time);
    return this.deadline.promise((resolve) => (this.resume = resolve));
  }

  /** Called before the waiter asks the store, whose answer will be newer than any wake-up so far. */
  forgetNews(): void {
    this.hasNews = false;
    this.handover = undefined;
  }

  wake(): void {
    this.hasNews = true;
    this.deadline.scheduler.cancel(this);
    this.resume?.();
    this.resume = undefined;
  }

  ring(): void {
    this.wake();
  }
}

/**
 * This instance's waiters on one key, in the store's order. Only the first of them repeats its claim:
 * that keeps them all alive in the store, and finds a grant whose wake-up was missed.
 */
export class WaitQueue {
  private readonly waiters = new Set<Waiter>();
  private readonly alarm = new Alarm(() => this.wakeFirst());
  /** The waiter that is repeating its claim on behalf of the others. */
  private asking: Waiter | undefined;
  /** Some waiters may have no place in the store's queue. */
  private unplaced = false;
  private interval = Infinity;

  /** `queues` are all of this instance's, by key. */
  constructor(
    private readonly key: string,
    private readonly queues: Map<string, WaitQueue>,
  ) {
    queues.set(key, this);
  }

  /** Takes in an answer that left `waiter` waiting. */
  keep(waiter: Waiter, answer: Waiting | Failure): void {
    const justJoined = answer.status === 'queued' && answer.justJoined;
    if (justJoined) this.waiters.delete(waiter);
    this.waiters.add(waiter);
    const recheck = waiter.patient ? Infinity : recheckInterval(this.queues.size);
    this.interval = Math.min(this.interval, keepAliveInterval(waiter.ttl), recheck);
    this.alarm.by(now() + Math.min(this.interval, answer.retryIn));

    const askedForAll = this.asking === waiter;
    if (askedForAll) this.asking = undefined;
    if (answer.status !== 'queued') this.unplaced = true;
    else if (askedForAll && (justJoined || this.unplaced)) {
      // The first waiter had lost its place in the store's queue, so the others must check theirs.
      this.unplaced = false;
      for (const other of this.waiters) if (other !== waiter) other.wake();
    }
  }

  /** `missedWakeUp`: it got the lock only by asking, so the next waiter may have a grant to find too. */
  remove(waiter: Waiter, missedWakeUp: boolean): void {
    if (!this.waiters.delete(waiter)) return;
    if (this.waiters.size === 0) {
      this.queues.delete(this.key);
      this.alarm.clear();
    } else if (missedWakeUp || this.asking === waiter) this.wakeFirst();
  }

  wakeFirst(): void {
    [this.asking] = this.waiters;
    this.alarm.in(this.interval);
    this.asking?.wake();
  }
}

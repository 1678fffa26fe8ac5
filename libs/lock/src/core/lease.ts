import { type Desk, GRACE, type Holder, NO_ANSWER } from './desk.js';
import { LockLostError } from './errors.js';
import type { Claim, Failure, Grant, Standing } from './store.js';
import { delay, detached, now, Timed, TIMER_MAX, until } from './timed.js';

const LONG_HOLD = 60_000;

export interface LeaseWatcher {
  lost(lease: Lease): void;
}

const NOBODY: readonly LeaseWatcher[] = [];

/** The part of a lease that is safe to use. The rest allows for a late timer and for clock drift. */
function usable(span: number): number {
  return span - Math.min(span / 10, 200) - span / 1000;
}

/** Keeps one granted claim alive, and declares it lost before the store could grant it to another. */
export class Lease extends Timed implements Grant, Holder {
  readonly key: string;
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  readonly unopposed: boolean | undefined;
  active = true;
  place = -1;
  drains = true;
  /** Why it was lost. */
  loss: Error | undefined = undefined;
  watchers: readonly LeaseWatcher[] = NOBODY;
  /** Even a fixed lease renews until its call has all its keys. */
  private renewing = true;
  /** The earliest local time at which the store's lease could end. */
  private end = 0;
  private deadline = 0;
  private renewAt = 0;
  private holdEnd = Infinity;
  private warnAt = Infinity;
  private sending = false;
  /** Counts the times that the store may have forgotten it; `asserted` is the count last answered. */
  private doubts = 0;
  private asserted = 0;
  private trouble: Error | undefined = undefined;

  constructor(
    private readonly desk: Desk,
    claim: Claim,
    readonly id: string,
    readonly token: number,
    from: number,
    span: number,
  ) {
    super();
    this.key = claim.key;
    this.limit = claim.limit;
    this.ttl = claim.ttl;
    this.fixed = claim.fixed;
    this.unopposed = claim.unopposed;
    desk.holders.add(this);
    // Its claim was noted too, but may have waited for longer than that note lasts.
    desk.noteLease(this.ttl);
    this.runFrom(from, span);
    this.plan();
  }

  /** The work starts. */
  begin(time: number, maxHold: number, watchLength: boolean): void {
    this.renewing = !this.fixed;
    this.holdEnd = time + maxHold;
    if (watchLength) this.warnAt = time + LONG_HOLD;
    if (this.fixed || maxHold < Infinity) this.plan();
  }

  /** Reads the clock, since timers are late in a process that was frozen or busy. */
  holds(time = now()): boolean {
    if (!this.active) return !this.loss;
    if (time >= this.holdEnd) this.revoke('it was held longer than `maxHold`');
    else if (time >= this.deadline) {
      this.revoke(this.renewing ? 'its lease could not be renewed in time' : 'its lease ended', this.trouble);
    }
    return !this.loss;
  }

  wake(): void {
    const time = now();
    if (!this.holds(time)) return;
    if (time >= this.warnAt) {
      this.warnAt = Infinity;
      this.desk.log.write('warn', 'long', `Lock "${this.key}" has been held for over a minute`);
    }
    if (!this.sending && time >= this.renewAt) {
      const left = Math.ceil(this.end - time);
      this.send(this.renewing ? Math.max(this.ttl, left) : left, this.renewing);
    }
    this.plan();
  }

  reassert(): void {
    this.doubts++;
    this.renewAt = now();
    this.plan();
  }

  revoke(why: string, cause?: Error): void {
    if (!this.active) return;
    this.loss = new Error(why, cause && { cause });
    this.forget();
    for (const watcher of this.watchers) watcher.lost(this);
  }

  /** The application has closed. The signal still fires when the lease ends, if anything keeps Node running. */
  abandon(): void {
    this.sleep();
    detached(() => setTimeout(() => this.holds(), Math.min(this.deadline - now() + 2, TIMER_MAX)).unref());
  }

  private forget(): void {
    this.active = false;
    this.sleep();
    this.desk.holders.delete(this);
  }

  /** `done` gets whether it was held to the end. */
  release(done?: (held: boolean) => void): void {
    const held = this.holds();
    this.forget();
    // The store's not knowing it proves nothing after a loss of data, or once the lease may have run out on the way.
    const provable = this.doubts === this.asserted;
    this.desk.release(this, (found) => done?.(held && (found || !provable || now() >= this.deadline)));
  }

  /** Sets the time left. Gives the cause if the store could not be reached, and throws if the lease is lost. */
  async extend(span: number): Promise<Error | undefined> {
    const giveUpAt = now() + GRACE;
    for (;;) {
      if (!this.holds() || !this.active)
        throw new LockLostError(this.key, this.loss ?? new Error('it was released'));
      if (now() >= giveUpAt) return this.trouble ?? NO_ANSWER;
      // One renewal at a time, so that the store and this process agree on which was last.
      if (this.sending) await until(() => !this.sending || !this.active, giveUpAt - now());
      else if (await new Promise((resolve) => this.send(span, true, resolve))) return undefined;
      else await delay(25);
    }
  }

  private send(span: number, moves: boolean, done?: (renewed: boolean) => void): void {
    const sentAt = now();
    const doubts = this.doubts;
    this.sending = true;
    this.desk.noteLease(span);
    // A shorter lease may take effect although its reply is lost.
    if (sentAt + span < this.end) this.runFrom(sentAt, span);
    this.plan();
    this.desk.store.renew(this, span, (answer) => {
      this.sending = false;
      const renewed = this.active && this.holds() && this.accepts(answer);
      if (renewed) {
        if (moves) this.runFrom(sentAt, span);
        this.asserted = doubts;
        if (doubts !== this.doubts) this.renewAt = sentAt;
      }
      this.plan();
      done?.(renewed);
    });
  }

  private accepts(answer: Standing | Failure): boolean {
    this.trouble = answer.status === 'unavailable' ? answer.cause : undefined;
    if (answer.status === 'unavailable') this.renewAt = now() + Math.min(answer.retryIn, 250);
    else if (answer.status === 'forced') this.revoke('it was released by force');
    else if (answer.status === 'gone') this.revoke('Redis no longer has it');
    return answer.status === 'ok';
  }

  private runFrom(from: number, span: number): void {
    this.end = from + span;
    this.deadline = from + usable(span);
    // On a grid, so that leases of about the same age renew in one batch.
    const base = Math.min(span, this.ttl);
    const due = this.end - (base * 2) / 3;
    this.renewAt = due - (due % (base / 100));
  }

  private plan(): void {
    if (!this.active || this.desk.closed) return;
    const renews = !this.sending && (this.renewing || this.doubts !== this.asserted);
    this.wakeAt(Math.min(this.deadline, this.holdEnd, renews ? this.renewAt : Infinity));
  }
}

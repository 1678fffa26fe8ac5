import type { Indexed } from '../claims/claim-index.js';
import { Alarm, now, orAfter, sleep } from '../time/clock.js';
import { Deadline } from '../time/deadline.js';
import { LockLostError } from '../errors.js';
import type { Log } from '../log.js';
import type { Note } from '../note.js';
import type { Scheduler, Task } from '../time/scheduler.js';
import type { Answer, Claim, Failure, Grant, Granted, LastWrite, Reply, Store } from '../contract/store.js';
import { publicId } from '../contract/store.js';
import * as limits from '../time/time-limits.js';

/** A fixed lease that has been ended before its time. */
export interface EndedLease {
  readonly key: string;
  readonly id: string;
  /** `id` is the lock's public id, since another process took the lease and knows its claim's. */
  readonly byPublicId: boolean;
  /** When it would have ended by itself, or `Infinity` if that is not known. */
  readonly until: number;
}

/** What a lease needs of the instance that holds it. */
export interface LeaseTable {
  readonly store: Store;
  readonly log: Log;
  readonly scheduler: Scheduler;
  /** Releases that the store has not answered yet. */
  releasing: number;
  /** How often the store has lost data and waited for this instance before granting again. */
  readonly recoveries: number;
  expectLease(span: number): void;
  remember(lease: Lease): void;
  forget(lease: Lease): void;
  rememberEnd(lease: EndedLease): void;
  withdraw(claim: Claim): void;
}

export interface LossListener {
  lost(lease: Lease): void;
}

/** Keeps one granted claim alive, and declares it lost before the store could grant it to another. */
export class Lease implements Grant, Task, Indexed {
  readonly key: string;
  readonly id: string;
  readonly token: number;
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  readonly note: Note | undefined;
  readonly unopposed: boolean | undefined;
  active = true;
  /** It is meant for another process, so shutdown does not wait for it, and its loss is not logged. */
  handedOn = false;
  /** Work has started under it. */
  begun = false;
  /** Its work has ended, and only a transaction keeps it. */
  awaitsCommit = false;
  /** Keys were deleted from the store while it was held, so only the store's word shows that it was held to the end. */
  metDeletion = false;
  /** Why it was lost. */
  loss: Error | undefined = undefined;
  readonly listeners = new Set<LossListener>();
  place = -1;
  due = Infinity;
  slot = -1;
  /** It took over a fixed lease. */
  private readonly adopted: boolean;
  /** Even a fixed lease renews until its call has all its keys. */
  private renewing = true;
  /** When the request that the store last confirmed was sent, and the earliest that the store's lease could end. */
  private confirmedAt = 0;
  private end = 0;
  private recoveries = 0;
  private renewAt = 0;
  private renewal: Promise<boolean> | undefined = undefined;
  private unansweredSince = Infinity;
  /** It has had its one extra moment to read an answer, after this process was blocked. */
  private caughtUp = false;
  /** It was told to renew while a renewal was already on its way. */
  private renewAgain = false;
  /** Why the last renewal failed. */
  private trouble: Error | undefined = undefined;
  /** What became of a write that was to release it. Once one may have run, the store's "gone" is no loss. */
  private lastWrite: 'sent' | 'unanswered' | 'released' | undefined = undefined;
  private holdEnd = Infinity;
  private warnAt = Infinity;

  constructor(
    private readonly table: LeaseTable,
    claim: Claim,
    granted: Granted,
    askedAt: number,
    span: number,
  ) {
    this.key = claim.key;
    this.id = granted.id ?? claim.id;
    this.token = granted.token;
    this.limit = granted.limit ?? claim.limit;
    this.ttl = claim.ttl;
    this.fixed = claim.fixed;
    this.note = claim.note;
    this.unopposed = claim.unopposed;
    this.adopted = claim.adopts === true;
    this.confirm(askedAt, askedAt + span, table.recoveries);
    table.remember(this);
    this.plan();
  }

  /** A loss or a renewal is due. The renewal is not awaited, so a silent Redis cannot delay a loss. */
  ring(): void {
    const time = now();
    if (time >= this.touchedUntil() && !this.caughtUp && time - this.due > limits.BLOCKED_AFTER) {
      // This process was blocked, and the answer may be waiting in its socket. A timer could ring before Node reads it.
      this.caughtUp = true;
      return void setImmediate(() => this.active && this.ring());
    }
    if (time >= this.touchedUntil()) this.revoke('Redis has been out of reach for 30 s', this.trouble);
    if (!this.checkNotLost(time)) return;
    if (time >= this.warnAt) {
      this.warnAt = Infinity;
      const why = this.awaitsCommit ? '. Its work has ended, and it waits for a transaction to commit' : '';
      this.table.log.write('warn', 'long', `Lock "${this.key}" has been held for over a minute${why}`);
    }
    if (!this.renewal && time >= this.renewAt) {
      this.renewal = this.renew(Math.max(this.renewing ? this.ttl : 0, this.timeLeft()), false);
    }
    this.plan();
  }

  /** The work starts. */
  begin(time: number, maxHold: number, warnIfLong: boolean): void {
    this.begun = true;
    this.renewing = !this.fixed;
    this.holdEnd = time + maxHold;
    if (warnIfLong) this.warnAt = time + limits.LONG_HOLD;
    if (this.fixed) this.confirm(this.confirmedAt, this.end, this.recoveries);
    if (this.fixed || maxHold < Infinity) this.plan();
  }

  /** Declares it lost if its time is up. Reads the clock, since timers are late in a process that was blocked. */
  checkNotLost(time = now()): boolean {
    if (!this.active) return !this.loss;
    if (time >= this.holdEnd) this.revoke('it was held longer than `maxHold`');
    else if (time >= this.safeUntil()) {
      this.revoke(this.renewing ? 'its lease could not be renewed in time' : 'its lease ended', this.trouble);
    }
    return !this.loss;
  }

  timeLeft(): number {
    return Math.max(Math.ceil(this.end - now()), 1);
  }

  /** Finds out at once whether the store still has it. */
  renewNow(): void {
    this.renewAt = now();
    this.renewAgain = this.renewal !== undefined;
    this.plan();
  }

  /** Sets the time left. Gives the cause if the store could not be reached, and throws if the lease is lost. */
  async extend(span: number): Promise<Error | undefined> {
    const giveUpAt = now() + limits.DEFAULT_WAIT;
    while (this.checkNotLost() && this.active) {
      if (now() >= giveUpAt) return this.trouble ?? new Error('Redis did not answer in time');
      const patience = Math.min(giveUpAt, this.safeUntil()) - now();
      // One renewal at a time, so that the store and this process agree on which was last.
      if (this.renewal) await orAfter(this.renewal, patience, false);
      else if (await orAfter((this.renewal = this.renew(span, true)), patience, false)) return undefined;
      else await sleep(limits.RETRY_SOON);
    }
    throw new LockLostError(this.key, this.loss ?? new Error('it was released'));
  }

  /** It is being released with a write, so no other call may join it. */
  get leaving(): boolean {
    return this.lastWrite === 'sent' || this.lastWrite === 'released';
  }

  /** Has `write` release it, where the store can. It is renewed as before until the store says that it has. */
  async releaseWith<T>(write: (releases?: Claim) => Reply<LastWrite<T>>): Reply<Answer<T>> {
    if (!this.unopposed || this.fixed || !this.table.store.onOneServer?.(this.key)) return write();
    const before = this.lastWrite;
    this.lastWrite = 'sent';
    const reply = await write(this);
    if (reply.status === 'ok' && reply.released) {
      this.lastWrite = 'released';
      this.stop();
    } else this.lastWrite = reply.status === 'unavailable' && reply.sent ? 'unanswered' : before;
    return reply;
  }

  /** Gives whether it was held to the end. Waits for the store only briefly, and leaves the rest to the table. */
  async release(): Promise<boolean> {
    if (this.lastWrite === 'released') return !this.loss;
    const { table } = this;
    const deadline = new Deadline(table.scheduler, this.key, 0);
    const held = this.checkNotLost(deadline.start);
    // The lease stays in the table until the release is answered. Otherwise a late wake-up would have it withdrawn
    // as unknown, and the release would then report it lost.
    const listed = this.active;
    this.active = false;
    table.scheduler.cancel(this);
    if (this.fixed || this.adopted) this.rememberEnd();
    table.releasing++;
    let answered = true;
    try {
      for (let mayHaveRun = this.lastWrite !== undefined; ; await deadline.race(sleep(limits.RETRY_SOON))) {
        const answer = await table.store.release(this, deadline);
        if (answer.status === 'ok') return held;
        if (answer.status === 'forced') return this.lose('it was released by force');
        // "Gone" proves nothing after an earlier try or a restart, or if the lease ran out while the release travelled.
        if (answer.status === 'gone') {
          const excused = mayHaveRun || this.recoveries !== table.recoveries || now() >= this.safeUntil();
          return excused && !this.metDeletion ? held : this.lose('Redis no longer had it');
        }
        mayHaveRun ||= (answer as Failure).sent;
      }
    } catch {
      answered = false;
      return this.metDeletion
        ? this.lose('keys were deleted from Redis, which did not answer its release')
        : held;
    } finally {
      if (listed) table.forget(this);
      if (!answered) table.withdraw(this);
      table.releasing--;
      deadline.dispose();
    }
  }

  revoke(why: string, cause?: Error): void {
    if (!this.active) return;
    this.stop();
    this.table.store.leaveBehind?.(this);
    this.lose(why, cause);
  }

  /** The application has closed. The signal still fires in time, if anything else keeps Node running. */
  abandon(): void {
    if (!this.active) return;
    const end = Math.min(this.safeUntil(), this.confirmedAt + limits.usable(limits.OUT_OF_TOUCH));
    this.stop();
    new Alarm(() => this.lose('its application has closed'), false).at(end);
  }

  private async renew(span: number, exact: boolean): Promise<boolean> {
    const sentAt = now();
    const { recoveries } = this.table;
    const end = exact || this.renewing ? sentAt + span : this.end;
    setImmediate(() => this.countUnanswered(sentAt));
    // A shorter lease may take effect although its reply is lost.
    this.end = Math.min(this.end, end);
    this.plan();
    this.table.expectLease(span);

    const answer = await this.table.store.renew(this, span, exact);
    this.renewal = undefined;
    this.trouble = answer.status === 'unavailable' ? answer.cause : undefined;
    if (answer.status === 'unavailable') this.renewAt = now() + Math.min(answer.retryIn, limits.RETRY_LATER);
    else if (answer.status === 'forced') this.revoke('it was released by force');
    else if (answer.status === 'gone' && this.lastWrite) this.renewAt = now() + limits.RETRY_LATER;
    else if (answer.status === 'gone') this.revoke('Redis no longer has it');
    const renewed = answer.status === 'ok' && this.checkNotLost() && this.active;
    if (renewed) this.confirm(sentAt, end, recoveries);
    if (renewed && this.renewAgain) this.renewNow();
    this.plan();
    return renewed;
  }

  /**
   * A renewal's time runs from when Node has next read its sockets. The request may be waiting for an answer that is in
   * one, and Node can run one blocking timer after another without reading.
   */
  private countUnanswered(sentAt: number): void {
    if (this.confirmedAt >= sentAt) return;
    this.unansweredSince = Math.min(this.unansweredSince, now());
    this.plan();
  }

  private rememberEnd(): void {
    const { table, key, id, end } = this;
    if (this.adopted) table.rememberEnd({ key, id: publicId(id), byPublicId: true, until: Infinity });
    else table.rememberEnd({ key, id, byPublicId: false, until: end });
  }

  private confirm(sentAt: number, end: number, recoveries: number): void {
    this.confirmedAt = sentAt;
    this.end = end;
    this.recoveries = recoveries;
    this.unansweredSince = Infinity;
    this.caughtUp = false;
    // A fixed lease is only confirmed now and then, to stay in touch.
    this.renewAt = this.renewing
      ? limits.renewalTime(sentAt, end, this.ttl)
      : sentAt + limits.OUT_OF_TOUCH / 3;
  }

  private lose(why: string, cause?: Error): false {
    this.loss ??= new Error(why, cause && { cause });
    for (const listener of this.listeners) listener.lost(this);
    return false;
  }

  private plan(): void {
    const renewAt = this.renewal ? Infinity : this.renewAt;
    const due = Math.min(renewAt, this.safeUntil(), this.touchedUntil(), this.holdEnd);
    if (this.active) this.table.scheduler.schedule(this, due);
  }

  private safeUntil(): number {
    return this.confirmedAt + limits.usable(this.end - this.confirmedAt);
  }

  /**
   * When the holder must be told that it is out of touch. A process that was blocked for most of that time has not
   * tried to renew yet, and gets the time for one try.
   */
  private touchedUntil(): number {
    const limit = this.confirmedAt + limits.usable(limits.OUT_OF_TOUCH);
    return Math.max(limit, this.unansweredSince + limits.DEFAULT_WAIT);
  }

  private stop(): void {
    this.active = false;
    this.table.scheduler.cancel(this);
    this.table.forget(this);
  }
}

import { type Cancellation, either, fromSignal } from '../time/cancellation.js';
import { adoptKey, claimKey } from './claim-key.js';
import type { ClaimTable } from './claim-table.js';
import { Alarm, now } from '../time/clock.js';
import { Deadline } from '../time/deadline.js';
import { LockBusyError, LockDeadlockError, LockUnavailableError } from '../errors.js';
import { channels } from '../events.js';
import { HeldLock } from '../holding/held-lock.js';
import type { LockRequest } from './lock-request.js';
import type { Note } from '../note.js';
import { OwnLocks } from '../transactions/own-locks.js';
import { type Entry, type Joiner, leaveAll } from '../holding/reentry.js';
import { LONG_HOLD } from '../time/time-limits.js';
import { ROLLED_BACK, watchRollback } from '../transactions/rollback.js';
import { stillOpen, visible } from '../transactions/transaction.js';
import { Waiter } from './wait-queue.js';

/** How many keys a call tries together at first. One script call takes that many. */
const FIRST_TRY_MAX = 64;

/** Takes all of one call's keys, or none: `takeKeys` and then `enter`, and `giveUp` if either throws. */
export class LockCall {
  readonly deadline: Deadline;
  private readonly id: string;
  private readonly note: Note;
  private readonly own: OwnLocks;
  private readonly cancellation: Cancellation | undefined;
  private entries: readonly Entry[] = [];
  private claims = 0;
  private queued = false;
  private deadlockWarning: Alarm | undefined = undefined;

  constructor(
    private readonly table: ClaimTable,
    readonly request: LockRequest,
  ) {
    const { keys, settings, cancellation } = request;
    this.id = table.newId();
    this.note = table.noteFor(request.label);
    this.own = new OwnLocks(table, request);
    this.cancellation = either(cancellation, settings.signal && fromSignal(settings.signal));
    this.deadline = new Deadline(table.scheduler, keys[0], settings.wait, this.cancellation);
  }

  takeKeys(): Promise<Entry | Entry[]> {
    const { keys } = this.request;
    if (!this.own.mayJoinEmitter(keys)) return this.takeNow();
    return this.own.waitForEmitter(keys, this.deadline).then(() => this.takeNow());
  }

  /** Checks the leases a last time. The work must start before any other code runs. */
  enter(taken: Entry | Entry[]): HeldLock {
    const { keys, label, settings, manual = false, standing } = this.request;
    const entries = (this.entries = Array.isArray(taken) ? taken : [taken]);
    this.cancellation?.throwIfCancelled();
    const time = now();
    for (const { lease } of entries) {
      if (!lease.checkNotLost(time)) throw new LockUnavailableError(lease.key, lease.loss);
    }
    for (const entry of entries) {
      const { lease } = entry;
      if (lease.begun) continue;
      entry.first = true;
      lease.handedOn = lease.fixed && manual;
      lease.begin(time, settings.maxHold, !standing && !lease.fixed);
    }
    this.stopWaiting();
    const lock = new HeldLock(this.table, keys, entries, label, time, stillOpen(this.own.keptBy));
    lock.publish('granted', { waited: time - this.deadline.start });
    return lock;
  }

  /** Gives back what was taken, and gives the error for the caller. */
  async giveUp(error: unknown): Promise<unknown> {
    const refusal = this.explain(error);
    const left = leaveAll(this.entries);
    // An unreachable store would only hold up the refusal.
    if (!(error instanceof LockUnavailableError)) await left;
    this.stopWaiting();
    return refusal;
  }

  /** The same request, to be made anew. */
  again(cancellation: Cancellation | undefined): LockCall {
    return new LockCall(this.table, { ...this.request, cancellation, piggyback: undefined });
  }

  private stopWaiting(): void {
    this.deadline.dispose();
    this.deadlockWarning?.clear();
  }

  private takeNow(): Promise<Entry | Entry[]> {
    const { keys } = this.request;
    return keys.length > 1 ? this.takeAll() : this.take(keys[0]);
  }

  /** `once` and `onDelayed` are for one of several keys. */
  private take(key: string, once = false, onDelayed?: () => void): Promise<Entry> {
    const { table, deadline, request, own } = this;
    const joiner: Joiner = {
      deadline,
      once,
      waitEnd: once ? 0 : own.waitEndFor(key, deadline),
      patience: own.patience,
      transactions: visible(own.transactions),
      onDelayed: (queued) => {
        onDelayed?.();
        if (queued) this.onQueued();
      },
    };
    this.cancellation?.throwIfCancelled();
    if (request.adopts) return adoptKey(table, this.waiter(key, `${request.adopts}/${this.id}`));
    return own.joinOr(() => this.claim(key, joiner), key, joiner);
  }

  private claim(key: string, joiner: Joiner): Promise<Entry> {
    const id = this.claims++ === 0 ? this.id : `${this.id}/${this.claims}`;
    return claimKey(this.table, this.waiter(key, id), joiner, this.request.piggyback);
  }

  private waiter(key: string, id: string): Waiter {
    const { settings, standing } = this.request;
    const patient = standing && settings.wait === Infinity;
    return new Waiter(key, id, this.note, settings, this.deadline, this.own.any, patient);
  }

  /** Waits for keys in sorted order only, so calls cannot deadlock. Free keys are taken many at a time. */
  private async takeAll(): Promise<Entry[]> {
    const { request } = this;
    const entries: Entry[] = (this.entries = []);
    const sorted = request.keys.toSorted();
    const joins = sorted.some((key) => this.own.joins(key));
    // Two calls that ask for all their keys at once can each get some, and would both be refused if they cannot wait.
    let width = request.settings.wait === 0 ? 1 : FIRST_TRY_MAX;
    while (entries.length < sorted.length) {
      if (joins || this.table.queues.has(sorted[entries.length])) width = 1;
      const end = entries.length + width;
      const next = sorted.slice(entries.length, end);
      // A transaction may have taken one of them during the wait for an earlier key.
      if (entries.length > 0 && this.own.mayJoinEmitter(next))
        await this.own.waitForEmitter(next, this.deadline);
      await this.takeNext(next, entries);
      width = entries.length < end ? 1 : width * 8;
    }
    if (!request.settings.renew) await this.restartLeases();
    const places = new Map(request.keys.map((key, place) => [key, place]));
    return entries.sort((one, other) => places.get(one.lease.key)! - places.get(other.lease.key)!);
  }

  /**
   * Queues for the first key, so that no later call passes this one, and tries the others beside it.
   * Those beyond a key that is not granted at once are given back, since that one has to be waited for.
   */
  private async takeNext([first, ...others]: string[], entries: Entry[]): Promise<void> {
    let decide!: (granted: boolean) => void;
    const atOnce = new Promise<boolean>((resolve) => (decide = resolve));
    const taking = this.take(first, false, () => decide(false));
    taking.then(
      () => decide(true),
      () => decide(false),
    );
    // A call that cannot wait repeats a claim whose reply was lost, since a new one could find it in the way.
    const once = this.request.settings.wait > 0;
    const tries = await Promise.allSettled(others.map(async (key) => this.take(key, once)));
    this.deadline.key = first;
    const granted = await atOnce;
    const kept: Entry[] = [];
    for (const [index, tried] of tries.entries()) {
      if (tried.status === 'rejected') continue;
      if (granted && kept.length === index) kept.push(tried.value);
      else void tried.value.leave();
    }
    entries.push(await taking, ...kept);
    const refusal = tries.find((tried) => tried.status === 'rejected');
    if (granted && refusal && !(refusal.reason instanceof LockBusyError)) throw refusal.reason;
  }

  /** Fixed leases that were granted at different times all start now. */
  private async restartLeases(): Promise<void> {
    const leases = this.entries.map(({ lease }) => lease).filter(({ begun }) => !begun);
    const restarted = leases.map((lease) => lease.extend(lease.ttl).catch(() => lease.loss));
    const trouble = (await this.deadline.race(Promise.all(restarted))).find(Boolean);
    if (trouble) throw new LockUnavailableError(this.deadline.key, trouble);
  }

  private onQueued(): void {
    if (this.queued) return;
    this.queued = true;
    const { keys, label, settings, standing } = this.request;
    if (this.own.transactions.length > 0 && settings.untilCommit && !standing) this.refuseAtRollback();
    if (channels.waiting.hasSubscribers) channels.waiting.publish({ key: keys[0], keys, label });
    // With a long `wait`, as a listener has, `LockDeadlockError` comes too late to explain a call's wait for itself.
    const own = settings.wait > LONG_HOLD && keys.find((key) => this.own.blocks(key));
    if (!own) return;
    this.deadlockWarning = new Alarm(() => this.own.blocks(own) && this.logDeadlock(own)).in(settings.ttl);
  }

  private refuseAtRollback(): void {
    const { deadline, request, own } = this;
    watchRollback(own.transactions, () =>
      deadline.cancel(new LockBusyError(deadline.key, request.settings.ttl, ROLLED_BACK)),
    );
  }

  private logDeadlock(key: string): void {
    const message = `${this.request.label} waited for "${key}", which its own call chain holds. See \`reentrant\``;
    this.table.log.write('error', 'deadlock', message);
  }

  private explain(error: unknown): unknown {
    const busy = error instanceof LockBusyError;
    if (!busy && !(error instanceof LockUnavailableError)) return error;
    const { keys, label, tentative } = this.request;
    const shown =
      busy && !error.cause && this.own.blocks(error.key) ? new LockDeadlockError(error.key) : error;
    // A deadlock is a bug in the caller, and Nest would not log it, since it is an HttpException.
    if (shown !== error && !tentative) this.logDeadlock(error.key);
    const event = { key: keys[0], keys, label, waited: now() - this.deadline.start, error: shown };
    channels[busy ? 'busy' : 'unavailable'].publish(event);
    return shown;
  }
}

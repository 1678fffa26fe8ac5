import type { Frame } from './chain.js';
import type { Desk } from './desk.js';
import { LockLostError, LockUnavailableError } from './errors.js';
import { channels, type LockEvent } from './events.js';
import type { Lease, LeaseWatcher } from './lease.js';
import type { Lock } from './lock.js';
import { describe } from './log.js';
import { leaveAll, type Seat } from './seat.js';
import { publicId } from './store.js';
import { detached, now } from './timed.js';
import { type Duration, leaseLength } from './values.js';

/** The `Lock` that one call holds, over one lease for each key. */
export class Hold implements Lock, Frame, LeaseWatcher {
  parent: Frame | undefined = undefined;
  ended = false;
  loss: LockLostError | undefined = undefined;
  private controller: AbortController | undefined = undefined;

  /** `seats` follow the order of `keys`. */
  constructor(
    readonly desk: Desk,
    readonly keys: readonly string[],
    readonly seats: readonly Seat[],
    private readonly label: string,
    private readonly since: number,
  ) {
    for (const { lease } of seats)
      lease.watchers = lease.watchers.length ? [...lease.watchers, this] : [this];
  }

  get key(): string {
    return this.keys[0];
  }

  get id(): string {
    return publicId((this.seats.find((seat) => !seat.outer) ?? this.seats[0]).lease.id);
  }

  get token(): number {
    return this.seats[0].lease.token;
  }

  get tokens(): Record<string, number> {
    return Object.fromEntries(this.seats.map(({ lease }) => [lease.key, lease.token]));
  }

  get live(): boolean {
    return !this.ended || this.seats.some((seat) => seat.taken);
  }

  /** Made on demand: most work never looks at it. */
  get signal(): AbortSignal {
    this.check();
    this.controller ??= new AbortController();
    if (this.loss) this.controller.abort(this.loss);
    return this.controller.signal;
  }

  async extend(ttl?: Duration): Promise<void> {
    const span = ttl === undefined ? undefined : leaseLength(ttl);
    if (this.ended) throw new LockLostError(this.key, new Error('it was released'));
    const troubles = await Promise.all(this.seats.map(({ lease }) => lease.extend(span ?? lease.ttl)));
    const trouble = troubles.find(Boolean);
    if (trouble) throw new LockUnavailableError(this.key, trouble);
  }

  release(): Promise<boolean> {
    return new Promise((resolve) => this.end(resolve));
  }

  /** Callbacks, here and below, because every promise costs a run of the async hooks. */
  end(done: (held: boolean) => void): void {
    if (this.ended) return done(false);
    this.check();
    this.ended = true;
    if (channels.released.hasSubscribers) {
      channels.released.publish(this.event({ held: now() - this.since, error: this.loss }));
    }
    for (const { lease } of this.seats) {
      if (lease.watchers.length > 1) lease.watchers = lease.watchers.filter((each) => each !== this);
    }
    leaveAll(this.seats, (held) => {
      if (!held && !this.loss) this.report(this.seats[0].lease, new Error('Redis no longer had it'));
      done(held);
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.release();
  }

  /** Asks the work to stop while the lock is still held. */
  interrupt(reason: Error): void {
    const controller = (this.controller ??= new AbortController());
    detached(() => controller.abort(reason));
  }

  lost(lease: Lease): void {
    if (this.loss) return;
    this.report(lease, lease.loss!);
    // The work has been told, and its other keys must not be renewed for ever.
    for (const seat of this.seats) if (!seat.outer) seat.lease.revoke('another key of its call was lost');
  }

  event(more: Partial<LockEvent>): LockEvent {
    return { key: this.key, keys: this.keys, label: this.label, id: this.id, token: this.token, ...more };
  }

  /** What `JSON.stringify` gives: enough for another process to release a fixed lease. */
  toJSON(): Pick<Lock, 'key' | 'keys' | 'id' | 'token' | 'tokens'> {
    return { key: this.key, keys: this.keys, id: this.id, token: this.token, tokens: this.tokens };
  }

  private report({ key, drains }: Lease, cause: Error): void {
    const error = (this.loss = new LockLostError(key, cause));
    if (this.controller) this.interrupt(error);
    // A lease that was handed to another process is meant to be ended there, or to run out.
    if (!drains) return;
    this.desk.log.write('warn', 'lost', `Lock "${key}" was lost: ${describe(cause)}`);
    channels.lost.publish(this.event({ held: now() - this.since, error }));
  }

  private check(): void {
    if (!this.ended) for (const { lease } of this.seats) lease.holds();
  }
}

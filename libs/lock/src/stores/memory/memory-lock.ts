import {
  type Admission,
  type Claim,
  type Granted,
  type Instance,
  type LockState,
  publicId,
  type ClaimStatus,
  type LockWaiter,
  WAITERS_SHOWN,
} from '../../core/contract/store.js';
import { now } from '../../core/time/clock.js';
import type { Note } from '../../core/note.js';
import { HANDOVER_MAX, OUT_OF_TOUCH } from '../../core/time/time-limits.js';

interface Entry {
  readonly id: string;
  readonly limit: number;
  readonly ttl: number;
  /** A waiter becomes fixed only when it takes its grant. */
  fixed: boolean;
  readonly note: Note | undefined;
  readonly instance: Instance;
}

interface Held extends Entry {
  readonly token: number;
  deadline: number;
  forced: boolean;
}

/** One key's holders and queue in memory, under the same rules as the Redis script. */
export class MemoryLock {
  private readonly holders = new Map<string, Held>();
  private readonly queue = new Map<string, Entry>();
  /** How many holders have each limit. */
  private readonly limits = new Map<number, number>();
  /** No lease ends before this. */
  due = Infinity;

  constructor(
    private readonly key: string,
    private readonly nextToken: () => number,
  ) {}

  get idle(): boolean {
    return this.holders.size === 0 && this.queue.size === 0;
  }

  acquire({ id, limit, ttl, fixed, note }: Claim, queue: boolean, instance: Instance): Admission {
    let held = this.holders.get(id);
    if (held?.forced) return { status: 'forced' };
    const entry = { id, limit, ttl, fixed, note, instance };
    if (!held && this.queue.size === 0 && this.admits(limit)) held = this.grant(entry, ttl);
    if (held) {
      held.fixed ||= fixed;
      held.deadline = Math.max(held.deadline, now() + ttl);
      return { status: 'granted', token: held.token };
    }
    const retryIn = Math.max(Math.ceil(this.due - now()), 1);
    if (!queue) {
      this.queue.delete(id);
      return { status: 'busy', retryAfter: retryIn, retryIn };
    }
    const justJoined = !this.queue.has(id);
    if (justJoined) this.queue.set(id, { ...entry, fixed: false });
    return { status: 'queued', justJoined, retryIn };
  }

  adopt({ id, ttl, note }: Claim, instance: Instance): Granted | { status: 'gone' } {
    let held = this.holders.get(id);
    const fixed = this.byPublicId(publicId(id));
    if (!held && fixed?.fixed && !fixed.forced) {
      this.revoke(fixed);
      this.drop(fixed);
      held = this.grant({ id, limit: fixed.limit, ttl, fixed: false, note, instance }, ttl, fixed.token);
    }
    if (!held || held.forced) return { status: 'gone' };
    held.deadline = Math.max(held.deadline, now() + ttl);
    return { status: 'granted', token: held.token, limit: held.limit };
  }

  renew(id: string, span: number, exact: boolean): ClaimStatus {
    const held = this.holders.get(id);
    if (!held || held.forced) return { status: held ? 'forced' : 'gone' };
    held.deadline = Math.max(exact ? 0 : held.deadline, now() + span);
    this.due = Math.min(this.due, held.deadline);
    return { status: 'ok' };
  }

  release(id: string): ClaimStatus {
    const held = this.holders.get(id);
    if (held) this.drop(held);
    if (held?.forced) return { status: 'forced' };
    return { status: held || this.queue.delete(id) ? 'ok' : 'gone' };
  }

  evict(id: string): boolean {
    const held = this.byPublicId(id);
    if (!held) return false;
    this.revoke(held);
    if (held.fixed) this.drop(held);
    return true;
  }

  force(): boolean {
    for (const held of this.holders.values()) this.revoke(held);
    return this.holders.size > 0;
  }

  /** A process that has gone waits no longer. */
  abandon(instance: Instance): void {
    for (const entry of this.queue.values()) if (entry.instance === instance) this.queue.delete(entry.id);
  }

  inspect(): LockState {
    const holders = [...this.holders.values()].map((held) => ({
      ...shown(held),
      token: held.token,
      since: Math.floor(held.token / 1000),
      expiresIn: Math.ceil(held.deadline - now()),
      forced: held.forced,
    }));
    const first = [...this.queue.values()].slice(0, WAITERS_SHOWN);
    return { holders, waiting: this.queue.size, waiters: first.map(shown) };
  }

  /** Drops the leases that have ended, and hands over to those next in the queue. */
  advance(): void {
    const time = now();
    if (time >= this.due) {
      this.due = Infinity;
      for (const held of this.holders.values()) {
        if (held.deadline <= time) this.drop(held);
        else this.due = Math.min(this.due, held.deadline);
      }
    }
    for (const entry of this.queue.values()) {
      if (!this.admits(entry.limit)) break;
      this.queue.delete(entry.id);
      const { token } = this.grant(entry, Math.min(entry.ttl, HANDOVER_MAX));
      // A promise rather than `queueMicrotask`, which fake timers would hold back.
      void Promise.resolve().then(() => entry.instance.granted(this.key, entry.id, token, time));
    }
  }

  private byPublicId(id: string): Held | undefined {
    return this.holders.get(id) ?? [...this.holders.values()].find((each) => publicId(each.id) === id);
  }

  private admits(limit: number): boolean {
    return this.holders.size < Math.min(limit, ...this.limits.keys());
  }

  private grant(entry: Entry, span: number, token = this.nextToken()): Held {
    const held = { ...entry, token, deadline: now() + span, forced: false };
    this.holders.set(held.id, held);
    this.limits.set(held.limit, (this.limits.get(held.limit) ?? 0) + 1);
    this.due = Math.min(this.due, held.deadline);
    return held;
  }

  private drop({ id, limit }: Held): void {
    this.holders.delete(id);
    const left = this.limits.get(limit)! - 1;
    if (left > 0) this.limits.set(limit, left);
    else this.limits.delete(limit);
    if (this.holders.size === 0) this.due = Infinity;
  }

  private revoke(held: Held): void {
    held.forced = true;
    if (!held.fixed) held.deadline = Math.min(held.deadline, now() + OUT_OF_TOUCH);
    this.due = Math.min(this.due, held.deadline);
    void Promise.resolve().then(() => held.instance.revoked(held.id));
  }
}

function shown({ id, instance, note }: Entry): LockWaiter {
  return { id: publicId(id), owner: instance.owner, label: note?.label ?? '', meta: { ...note?.meta } };
}

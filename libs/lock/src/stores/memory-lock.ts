import {
  type Admission,
  type Claim,
  HANDOVER_MAX,
  type LockState,
  publicId,
  type Standing,
  type StoreHost,
} from '../core/store.js';
import { now } from '../core/timed.js';

interface Entry {
  readonly id: string;
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  readonly host: StoreHost;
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

  acquire({ id, limit, ttl, fixed }: Claim, queue: boolean, host: StoreHost): Admission {
    let held = this.holders.get(id);
    if (held?.forced) return { status: 'forced' };
    const entry = { id, limit, ttl, fixed, host };
    if (!held && this.queue.size === 0 && this.admits(limit)) held = this.grant(entry, ttl);
    if (held) {
      held.deadline = Math.max(held.deadline, now() + ttl);
      return { status: 'granted', token: held.token };
    }
    const retryIn = Math.max(Math.ceil(this.due - now()), 1);
    if (!queue) {
      this.queue.delete(id);
      return { status: 'busy', retryAfter: retryIn, retryIn };
    }
    const fresh = !this.queue.has(id);
    if (fresh) this.queue.set(id, entry);
    return { status: 'queued', fresh, retryIn };
  }

  renew(id: string, ttl: number): Standing {
    const held = this.holders.get(id);
    if (!held || held.forced) return { status: held ? 'forced' : 'gone' };
    held.deadline = now() + ttl;
    this.due = Math.min(this.due, held.deadline);
    return { status: 'ok' };
  }

  release(id: string): Standing {
    const held = this.holders.get(id);
    if (held) this.drop(held);
    return { status: held || this.queue.delete(id) ? 'ok' : 'gone' };
  }

  evict(id: string): boolean {
    const held = this.holders.get(id) ?? [...this.holders.values()].find((each) => publicId(each.id) === id);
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
  abandon(host: StoreHost): void {
    for (const entry of this.queue.values()) if (entry.host === host) this.queue.delete(entry.id);
  }

  inspect(): LockState {
    const holders = [...this.holders.values()].map(({ id, host, token, deadline }) => ({
      id: publicId(id),
      owner: host.owner,
      token,
      since: Math.floor(token / 1000),
      expiresIn: Math.ceil(deadline - now()),
    }));
    return { holders, waiting: this.queue.size };
  }

  /** Drops the leases that have ended, and hands over to those next in the queue. */
  settle(): void {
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
      void Promise.resolve().then(() => entry.host.granted(this.key, entry.id, token, time));
    }
  }

  private admits(limit: number): boolean {
    return this.holders.size < Math.min(limit, ...this.limits.keys());
  }

  private grant(entry: Entry, span: number): Held {
    const held = { ...entry, token: this.nextToken(), deadline: now() + span, forced: false };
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
    void Promise.resolve().then(() => held.host.revoked(held.id));
  }
}

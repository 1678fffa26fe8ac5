import { now } from '../../core/clock.js';
import {
  RATE_WINDOW,
  type RateLimitResult,
  type RateRequest,
  type RateStore,
} from '../../core/recipe-store.js';
import { type Answer, answer } from '../../core/store.js';
import { ExpiringMap } from './expiring-map.js';

const { entriesMax, entriesPerCall, slots } = RATE_WINDOW;

interface Amount {
  time: number;
  amount: number;
}

/** The calls on one key, kept as the script for Redis keeps them. */
class Window {
  end = 0;
  /** By the call's id, oldest first. A call's amount is the number of entries that it would have in Redis. */
  private readonly calls = new Map<string, Amount>();
  private entries = 0;
  /** The cost that has no entries, added up by slot of the window. */
  private readonly ledger = new Map<number, Amount>();

  constructor(private readonly per: number) {}

  count({ id, limit, cost }: RateRequest, time: number): RateLimitResult {
    this.forget(time);
    let retryAfter = 0;
    if (cost > 0 && !this.calls.has(id)) {
      const surplus = this.used() + cost - limit;
      if (surplus > 0) retryAfter = this.timeUntilFreed(surplus, time);
      else this.add(id, cost, time);
    }
    const used = this.used();
    const resetAfter = used > 0 ? this.timeUntilFreed(1, time) : 0;
    return { allowed: retryAfter === 0, remaining: Math.max(limit - used, 0), retryAfter, resetAfter };
  }

  uncount({ id, cost }: RateRequest, time: number): void {
    this.forget(time);
    const call = this.remove(id);
    if (call && cost > call.amount) this.enter(call.time, call.amount - cost);
  }

  fold(id: string, time: number): void {
    this.forget(time);
    const call = this.entries > entriesMax && this.remove(id);
    if (call) this.enter(call.time, call.amount);
  }

  private add(id: string, cost: number, time: number): void {
    const amount = Math.min(cost, entriesPerCall);
    this.end = time + this.per;
    this.calls.set(id, { time, amount });
    this.entries += amount;
    if (cost > amount) this.enter(time, cost - amount);
  }

  private remove(id: string): Amount | undefined {
    const call = this.calls.get(id);
    this.calls.delete(id);
    this.entries -= call?.amount ?? 0;
    return call;
  }

  private enter(time: number, change: number): void {
    const slot = Math.floor((time * slots) / this.per);
    const old = this.ledger.get(slot) ?? { time, amount: 0 };
    const amount = old.amount + change;
    if (amount > 0) this.ledger.set(slot, { time: Math.max(old.time, time), amount });
    else this.ledger.delete(slot);
  }

  private forget(time: number): void {
    for (const [slot, each] of this.ledger) if (each.time + this.per <= time) this.ledger.delete(slot);
    for (const [id, each] of this.calls) {
      if (each.time + this.per > time) break;
      this.remove(id);
    }
  }

  private used(): number {
    return [...this.ledger.values()].reduce((total, { amount }) => total + amount, this.entries);
  }

  /** Milliseconds until this amount has left the window, or the whole window if it has less. */
  private timeUntilFreed(amount: number, time: number): number {
    const oldest = [...this.ledger.values()];
    let wanted = amount;
    for (const call of this.calls.values()) {
      oldest.push(call);
      wanted -= call.amount;
      if (wanted <= 0) break;
    }
    let freed = 0;
    for (const each of oldest.sort((one, other) => one.time - other.time)) {
      freed += each.amount;
      // The age is worked out first, since `each.time + per - time` can round to more than the window.
      if (freed >= amount) return Math.max(Math.ceil(this.per - (time - each.time)), 1);
    }
    return this.per;
  }
}

/** Rate limits in this process's memory. */
export class MemoryRates implements RateStore {
  private readonly windows = new ExpiringMap<Window>();

  async count(request: RateRequest): Promise<Answer<RateLimitResult>> {
    const name = `${request.per}:${request.key}`;
    const window = this.windows.get(name) ?? new Window(request.per);
    const result = window.count(request, now());
    this.windows.set(name, window);
    return answer(result);
  }

  async uncount(request: RateRequest): Promise<Answer<void>> {
    return answer(this.windows.get(`${request.per}:${request.key}`)?.uncount(request, now()));
  }

  fold({ key, id, per }: RateRequest): void {
    this.windows.get(`${per}:${key}`)?.fold(id, now());
  }

  async reset(key: string, per: number): Promise<Answer<void>> {
    return answer(this.windows.delete(`${per}:${key}`));
  }
}

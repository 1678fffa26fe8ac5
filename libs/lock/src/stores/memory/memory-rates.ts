import { now } from '../../core/time/clock.js';
import {
  ATTEMPT_RETRY,
  RATE_WINDOW,
  type RateRequest,
  type RateState,
  type RateStore,
  type RateVerdict,
  SETTLED,
  type Settlement,
} from '../../core/contract/recipe-store.js';
import { type Answer, answer } from '../../core/contract/store.js';
import { ExpiringMap } from './expiring-map.js';

const { entriesMax, entriesPerCall, slots } = RATE_WINDOW;

interface Amount {
  time: number;
  amount: number;
  settled?: boolean;
}

/** The calls on one key, kept as the script for Redis keeps them. */
class Window {
  end = 0;
  private blockEnd = 0;
  /** By the call's id, oldest first. A call's amount is the number of entries that it would have in Redis. */
  private readonly calls = new Map<string, Amount>();
  private entries = 0;
  /** The cost that has no entries, added up by slot of the window. */
  private readonly ledger = new Map<number, Amount>();

  constructor(
    readonly key: string,
    readonly per: number,
  ) {}

  /** Without `adds`, another limit has refused the call, and this one only gives its verdict. */
  count({ id, limit, cost, blockFor, attemptSpan }: RateRequest, time: number, adds: boolean): RateVerdict {
    this.forget(time);
    const [blocked, known] = [this.blockEnd > time, cost > 0 && this.calls.has(id)];
    const surplus = this.used() + (known ? 0 : Math.max(cost, 1)) - limit;
    const allowed = known ? surplus <= 0 : !blocked && (cost === 0 || surplus <= 0);
    if (allowed && adds && !known && cost > 0) this.add(id, cost, time);
    const blocks = !allowed && !blocked && blockFor;
    if (blocks) this.block(blockFor, time);
    const { used, resetAfter, blockedFor } = this.inspect(time);
    let untilRoom = surplus > 0 && (!allowed || cost === 0) ? this.timeUntilFreed(surplus, time) : 0;
    if (!allowed && attemptSpan && this.inProgressSince(time - attemptSpan) >= surplus)
      untilRoom = Math.min(untilRoom, ATTEMPT_RETRY);
    return {
      allowed,
      remaining: blockedFor > 0 ? 0 : Math.max(limit - used, 0),
      retryAfter: Math.max(untilRoom, allowed ? 0 : blockedFor),
      resetAfter,
      ...(blocks && { blocks: true }),
    };
  }

  uncount({ id, cost }: RateRequest, time: number): void {
    this.forget(time);
    const call = this.remove(firstId(id));
    if (call && cost > call.amount) this.enter(call.time, call.amount - cost);
  }

  fold(id: string, time: number): void {
    this.forget(time);
    const call = this.entries > entriesMax && this.remove(firstId(id));
    if (call) this.enter(call.time, call.amount);
  }

  fail({ id, limit, blockFor = 0 }: RateRequest, time: number): boolean {
    this.forget(time);
    const call = this.remove(id);
    if (call) this.enter(call.time, call.amount);
    if (!call || this.used() - this.entries < limit || this.blockEnd > time) return false;
    this.block(blockFor, time);
    return true;
  }

  settle(request: RateRequest, cost: number, time: number): Settlement {
    this.forget(time);
    const id = firstId(request.id);
    const call = this.calls.get(id);
    const owed = (call && request.debt) ?? 0;
    if (call && owed > 0) this.enter(call.time + this.per, -owed);
    const from = request.cost - owed;
    const extra = cost - from;
    // Where the estimate has left the window, only what it fell short by is still to be counted.
    const [at, due] = call ? [call.time, cost] : [time, extra];
    if (due <= 0) {
      this.uncount({ ...request, cost: from }, time);
      return { cost: 0, debt: 0 };
    }
    if (call && from > call.amount) this.enter(at, call.amount - from);
    this.entries -= call?.amount ?? 0;
    const debt = Math.max(Math.min(this.used() + due - request.limit, extra, due - 1), 0);
    // It replaces the call where that stands in the order.
    this.add(id, due - debt, at, true);
    if (debt > 0) this.enter(at + this.per, debt);
    return { cost: due, debt };
  }

  block(span: number, time: number): void {
    this.blockEnd = Math.max(this.blockEnd, time + span);
    this.end = Math.max(this.end, this.blockEnd);
  }

  inspect(time: number): RateState {
    this.forget(time);
    const { key, per } = this;
    const used = this.used();
    const resetAfter = used > 0 ? this.timeUntilFreed(1, time) : 0;
    // Rounded first, since `time + span - time` can come to a trifle more than the span.
    const blockedFor = this.blockEnd > time ? Math.max(Math.round(this.blockEnd - time), 1) : 0;
    return { key, per, used, resetAfter, blockedFor };
  }

  private add(id: string, cost: number, time: number, settled = false): void {
    const amount = Math.min(cost, entriesPerCall);
    this.end = Math.max(this.end, time + this.per);
    this.calls.set(id, { time, amount, settled });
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
    this.end = Math.max(this.end, time + this.per);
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

  private inProgressSince(start: number): number {
    return [...this.calls.values()].filter(({ time, settled }) => time >= start && !settled).length;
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

/** Nothing is sent twice here, so a settled call is kept under the id that it began with. */
function firstId(id: string): string {
  return id.split(SETTLED)[0];
}

/** Rate limits in this process's memory. */
export class MemoryRates implements RateStore {
  private readonly all = new ExpiringMap<Window>();
  /** The call whose limits are being counted, and those of them that have allowed it. */
  private caller = { id: '', refused: false, counted: [] as RateRequest[] };

  async count(request: RateRequest): Promise<Answer<RateVerdict>> {
    if (request.id !== this.caller.id) this.caller = { id: request.id, refused: false, counted: [] };
    const { caller } = this;
    const verdict = this.on(request, (window, time) => window.count(request, time, !caller.refused));
    if (verdict.value.allowed) caller.counted.push(request);
    else for (const each of caller.counted.splice(0)) void this.uncount(each);
    caller.refused ||= !verdict.value.allowed;
    return verdict;
  }

  async uncount(request: RateRequest): Promise<Answer<void>> {
    return this.on(request, (window, time) => window.uncount(request, time));
  }

  fold(request: RateRequest): void {
    this.on(request, (window, time) => window.fold(request.id, time));
  }

  async fail(request: RateRequest): Promise<Answer<boolean>> {
    return this.on(request, (window, time) => window.fail(request, time));
  }

  async settle(request: RateRequest, cost: number): Promise<Answer<Settlement>> {
    return this.on(request, (window, time) => window.settle(request, cost, time));
  }

  async block(key: string, per: number, span: number): Promise<Answer<void>> {
    return this.on({ key, per }, (window, time) => window.block(span, time));
  }

  async reset(key: string, per: number): Promise<Answer<void>> {
    return answer(this.all.delete(`${per}:${key}`));
  }

  async inspect(key: string, per: number): Promise<Answer<RateState>> {
    return this.on({ key, per }, (window, time) => window.inspect(time));
  }

  windows(): Window[] {
    return this.all.keys().flatMap((name) => this.all.get(name) ?? []);
  }

  private on<T>(
    { key, per }: Pick<Window, 'key' | 'per'>,
    act: (window: Window, time: number) => T,
  ): Answer<T> {
    const window = this.all.get(`${per}:${key}`) ?? new Window(key, per);
    const result = act(window, now());
    this.all.set(`${per}:${key}`, window);
    return answer(result);
  }
}

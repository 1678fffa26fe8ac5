import type { Desk, Waiter } from './desk.js';
import { type Admission, type Failure, HANDOVER_MAX } from './store.js';
import { now, Timed } from './timed.js';

/**
 * This process's waiters on one key, in the store's order. Only the first of them repeats its claim:
 * that keeps them all alive in the store, and finds a grant whose wake-up was missed.
 */
export class Line extends Timed {
  private readonly members = new Set<Waiter>();
  /** Some members may have no place in the store's queue. */
  private loose = false;
  private probe: Waiter | undefined;
  private beat = HANDOVER_MAX;

  private constructor(
    private readonly desk: Desk,
    private readonly key: string,
  ) {
    super();
    desk.lines.set(key, this);
  }

  static of(desk: Desk, key: string): Line {
    return (desk.lines.get(key) as Line | undefined) ?? new Line(desk, key);
  }

  wake(): void {
    [this.probe] = this.members;
    this.wakeAt(now() + this.beat);
    this.probe?.ask();
  }

  /** Takes in an answer that left `waiter` waiting. */
  stay(waiter: Waiter, answer: Failure | Extract<Admission, { retryIn: number }>): void {
    const probed = this.probe === waiter;
    const fresh = answer.status === 'queued' && answer.fresh;
    if (probed) this.probe = undefined;
    if (fresh) this.members.delete(waiter);
    this.members.add(waiter);
    this.beat = Math.min(this.beat, waiter.ttl / 3, HANDOVER_MAX / 3);
    this.wakeBy(now() + Math.min(this.beat, answer.retryIn));

    if (answer.status !== 'queued') this.loose = true;
    else if (probed && (fresh || this.loose)) {
      // If the first had lost its place, so may the rest.
      this.loose = false;
      for (const member of this.members) if (member !== waiter) member.ask();
    }
  }

  /** `unannounced`: it got the lock by asking, so the next member may have been passed over too. */
  leave(waiter: Waiter, unannounced: boolean): void {
    this.members.delete(waiter);
    if (this.members.size === 0) {
      this.desk.lines.delete(this.key);
      this.sleep();
    } else if (unannounced || this.probe === waiter) this.wake();
  }
}

import type { Call } from './attempt.js';
import { LockBusyError } from './errors.js';
import type { Lease } from './lease.js';
import { Alarm } from './timed.js';

/**
 * One call's use of a lease. Calls that re-enter sit inside their caller's seat, one at a time,
 * and a seat is given up only when everything inside it has ended.
 */
export class Seat {
  /** The call itself, and those inside it or waiting to be. */
  private users = 1;
  /** Set while a re-entrant call has its turn; holds those that wait for theirs. */
  private turns: Set<() => void> | undefined = undefined;

  constructor(
    readonly lease: Lease,
    readonly outer?: Seat,
  ) {}

  get taken(): boolean {
    return this.users > 0;
  }

  join(call: Call): Promise<Seat> {
    this.users++;
    const turns = this.turns;
    if (!turns) {
      this.turns = new Set();
      return Promise.resolve(new Seat(this.lease, this));
    }
    return new Promise((resolve, reject) => {
      const stop = (): void => {
        turns.delete(enter);
        alarm.sleep();
        unwatch?.();
      };
      const enter = (): void => {
        stop();
        resolve(new Seat(this.lease, this));
      };
      const fail = (error: unknown): void => {
        stop();
        this.users--;
        reject(error);
      };
      const alarm = new Alarm(() => fail(new LockBusyError(this.lease.key, this.lease.ttl)));
      const unwatch = call.cancellation?.watch(fail);
      alarm.wakeAt(call.waitEnd);
      turns.add(enter);
      call.queued();
    });
  }

  /** Gives whether the lease was held until now. */
  leave(): Promise<boolean> {
    if (--this.users > 0) return Promise.resolve(this.lease.holds());
    if (!this.outer) return this.lease.release();
    const [next] = this.outer.turns!;
    if (next) next();
    else this.outer.turns = undefined;
    return this.outer.leave();
  }
}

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

  /** `done` gets whether the lease was held until now. */
  leave(done: (held: boolean) => void): void {
    if (--this.users > 0) return done(this.lease.holds());
    if (!this.outer) return this.lease.release(done);
    const [next] = this.outer.turns!;
    if (next) next();
    else this.outer.turns = undefined;
    this.outer.leave(done);
  }
}

/** Leaves them all at once; `done` gets whether every lease was held until now. */
export function leaveAll(seats: readonly Seat[], done: (held: boolean) => void): void {
  if (seats.length === 1) return seats[0].leave(done);
  const left = seats.map((seat) => new Promise<boolean>((resolve) => seat.leave(resolve)));
  void Promise.all(left).then((held) => done(held.every(Boolean)));
}

import { now, Sleeper } from '../time/clock.js';
import type { Deadline } from '../time/deadline.js';
import { LockBusyError } from '../errors.js';
import type { Lease } from './lease.js';
import { allEnded, stillOpen, type Transaction, visible } from '../transactions/transaction.js';

/** A call that waits for its turn under a lease that this instance has, or is about to have. */
export interface Joiner {
  readonly deadline: Deadline;
  readonly waitEnd: number;
  /** How long it may wait for a commit, within `waitEnd`. */
  readonly patience: number;
  /** The transactions whose writes it can read. */
  readonly transactions: readonly Transaction[];
  /** It is only tried beside other keys, and counts as busy unless it is granted at once. */
  readonly once: boolean;
  /** It was not granted at once. It has `queued` unless the store could not be reached. */
  onDelayed(queued: boolean): void;
}

/**
 * One call's use of a lease. A call that re-enters gets an entry inside its caller's, one such call at a time,
 * and the lease is released only when the outermost entry and everything inside it have ended.
 */
export class Entry {
  /** Its call was the first to work under the lease. */
  first = false;
  /** The call itself, and those inside it or waiting to be. */
  private users = 1;
  /** How many of the users only wait for a commit. */
  private keepers = 0;
  /** The call that is inside, and after it those that wait for their turn. */
  private turns: Set<Sleeper> | undefined = undefined;
  /** The transactions in which earlier turns have written. */
  private uncommitted: readonly Transaction[] | undefined = undefined;

  constructor(
    readonly lease: Lease,
    readonly outer?: Entry,
  ) {}

  get inUse(): boolean {
    return this.users > 0;
  }

  /** The lease is released as soon as this entry leaves. */
  get alone(): boolean {
    return this.users === 1 && (this.outer?.alone ?? true);
  }

  /** Makes this a transaction's entry. Its call goes on in the entry that this gives, inside it. */
  share(): Entry {
    this.turns = new Set([new Sleeper()]);
    return new Entry(this.lease, this);
  }

  async reenter(joiner: Joiner): Promise<Entry> {
    this.count(1);
    try {
      for (;;) {
        const entry = await this.takeTurn(joiner);
        // The joiner cannot read what another transaction has written until that has committed.
        const others = stillOpen(this.uncommitted ?? []).filter(
          (each) => !joiner.transactions.includes(each),
        );
        if (others.length === 0) return entry;
        // That transaction may need another turn before it can commit.
        void entry.leave();
        const waitEnd = Math.min(joiner.waitEnd, now() + joiner.patience);
        if (!(await inTime(allEnded(others), { ...joiner, waitEnd }))) throw this.busy();
      }
    } finally {
      void this.leave();
    }
  }

  /** Keeps the lease after this entry has left, whose work wrote in `transactions`. Gives the function that lets it go. */
  keepFor(transactions: readonly Transaction[]): () => Promise<boolean> {
    const { outer = this } = this;
    outer.uncommitted = [...new Set([...stillOpen(outer.uncommitted ?? []), ...visible(transactions)])];
    let root = outer;
    while (root.outer) root = root.outer;
    root.keepers++;
    root.count(1);
    return () => {
      root.keepers--;
      return root.leave();
    };
  }

  /** Gives whether the lease was held until now. An inner entry's last user ends its turn in the outer one. */
  leave(): Promise<boolean> {
    this.count(-1);
    if (this.users > 0) return Promise.resolve(this.lease.checkNotLost());
    return this.outer ? this.outer.endTurn(first(this.outer.turns!)!) : this.lease.release();
  }

  private async takeTurn({ deadline, waitEnd, onDelayed }: Joiner): Promise<Entry> {
    const turns = (this.turns ??= new Set());
    const turn = new Sleeper();
    this.count(1);
    turns.add(turn);
    try {
      if (turns.size > 1) {
        const called = turn.until(waitEnd);
        onDelayed(true);
        await deadline.race(called);
      }
      if (first(turns) !== turn) throw this.busy();
      return new Entry(this.lease, this);
    } catch (error) {
      void this.endTurn(turn);
      throw error;
    }
  }

  private count(change: number): void {
    this.users += change;
    if (!this.outer) this.lease.awaitsCommit = this.users === this.keepers;
  }

  private busy(): LockBusyError {
    return new LockBusyError(this.lease.key, this.lease.ttl);
  }

  private endTurn(turn: Sleeper): Promise<boolean> {
    const turns = this.turns!;
    const wasInside = first(turns) === turn;
    turns.delete(turn);
    turn.wake();
    if (wasInside) first(turns)?.wake();
    return this.leave();
  }
}

/** Gives whether `promise`, which never rejects, settled before the joiner's wait ended. Throws if it is cancelled. */
export async function inTime(
  promise: Promise<unknown>,
  { deadline, waitEnd }: Pick<Joiner, 'deadline' | 'waitEnd'>,
): Promise<boolean> {
  const timer = new Sleeper();
  const timeUp = timer.until(waitEnd).then(() => false);
  try {
    return await deadline.race(Promise.race([promise.then(() => true), timeUp]));
  } finally {
    timer.wake();
  }
}

/** Leaves them all at once, and gives whether every lease was held until now. */
export function leaveAll(entries: readonly Entry[]): Promise<boolean> {
  // The usual case, which is worth its own line for the promises that it saves.
  if (entries.length === 1) return entries[0].leave();
  return Promise.all(entries.map((entry) => entry.leave())).then((held) => held.every(Boolean));
}

function first<T>(all: Set<T>): T | undefined {
  return all.values().next().value;
}

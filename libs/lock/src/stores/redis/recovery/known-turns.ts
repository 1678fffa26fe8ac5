import { now } from '../../../core/time/clock.js';

/** The most turns of each kind that are remembered, since calls with a `per` may have a key for each user. */
const KNOWN_MAX = 10_000;

/** The last turn of a job that this instance took, or was told of. */
export interface KnownTurn {
  readonly key: string;
  readonly id: string;
  /** The numbers of its mark, as the script gave them. */
  readonly mark: string;
  /** The local time until which it counts. */
  readonly end: number;
  confirmed: boolean;
}

/** What an instance can tell a Redis that has forgotten which turns were taken. */
export class KnownTurns {
  /** A scheduler's turns are kept apart, so that a flood of other keys cannot push them out. */
  private readonly scheduled = new Map<string, KnownTurn>();
  private readonly others = new Map<string, KnownTurn>();

  get(key: string): KnownTurn | undefined {
    return this.scheduled.get(key) ?? this.others.get(key);
  }

  add(turn: KnownTurn, scheduled: boolean): void {
    const turns = scheduled || this.scheduled.has(turn.key) ? this.scheduled : this.others;
    this.delete(turn.key);
    turns.set(turn.key, turn);
    for (const { key, end } of turns.values()) {
      if (turns.size <= KNOWN_MAX && end > now()) break;
      turns.delete(key);
    }
  }

  delete(key: string): void {
    this.scheduled.delete(key);
    this.others.delete(key);
  }

  all(onlyScheduled: boolean): KnownTurn[] {
    return [...this.scheduled.values(), ...(onlyScheduled ? [] : this.others.values())];
  }
}

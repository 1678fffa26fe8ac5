import { now, orAfter } from '../../../core/time/clock.js';
import { DEFAULT_WAIT, SILENCE, TRUST } from '../../../core/time/time-limits.js';

/**
 * How long witnesses vouch that a server is the primary. A reply is judged by when it was asked for,
 * so it does not matter how late this process reads either answer.
 */
export class Trust {
  /** Replies to requests that were sent before this local time may be believed. */
  until: number;
  private heardAt = -Infinity;
  private next: { promise: Promise<void>; resolve(): void } | undefined;

  /**
   * A server with no witnesses is believed until `require` says otherwise. Its own heartbeats then vouch for it,
   * and those are as slow as it is, so `confirm` waits longer for them.
   */
  constructor(
    private readonly hasWitnesses: boolean,
    /** Asks for a new word, without waiting for the routine one. */
    readonly refresh: () => void,
  ) {
    this.until = hasWitnesses ? -Infinity : Infinity;
  }

  covers(time: number): boolean {
    return time < this.until;
  }

  get everGiven(): boolean {
    return this.until > -Infinity;
  }

  /** Whether the witnesses have been silent for so long that it counts as an outage. */
  get lapsed(): boolean {
    return !this.covers(now()) && now() - this.heardAt > DEFAULT_WAIT;
  }

  /** Enough witnesses, asked at that time or later, have named it. Gives whether that is news. */
  vouch(askedAt: number): boolean {
    if (askedAt + TRUST <= this.until) return false;
    this.until = askedAt + TRUST;
    this.heardAt = now();
    this.next?.resolve();
    this.next = undefined;
    return true;
  }

  /** Sets whether a server that has no witnesses needs `vouch` all the same. See `AddressCheck`. */
  require(needed: boolean): void {
    if (!needed) this.until = Infinity;
    else if (this.until === Infinity) this.until = this.heardAt = now();
  }

  /** Waits for the witnesses to vouch for that time, as long as they keep answering. */
  async confirm(time: number): Promise<boolean> {
    while (!this.covers(time)) {
      this.refresh();
      const before = this.until;
      await orAfter(this.nextWord(), this.hasWitnesses ? SILENCE : DEFAULT_WAIT, undefined);
      // Their answers may be waiting in the sockets.
      if (this.until === before) await new Promise(setImmediate);
      if (this.until === before) return false;
    }
    return true;
  }

  close(): void {
    this.next?.resolve();
  }

  private nextWord(): Promise<void> {
    let resolve!: () => void;
    this.next ??= { promise: new Promise((given) => (resolve = given)), resolve };
    return this.next.promise;
  }
}

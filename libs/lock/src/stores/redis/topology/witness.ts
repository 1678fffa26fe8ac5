import { alarmAfterReading, now } from '../../../core/time/clock.js';
import { TRUST, WITNESS_EVERY } from '../../../core/time/time-limits.js';
import { Connection, type Endpoint } from '../connection/connection.js';

const UNANSWERED_MAX = 4;

/** A server that is asked, twice a second, how it sees the others. Nobody waits for a slow one. */
export class Witness<View> {
  view: View | undefined;
  /** When the question that gave `view` was sent. */
  askedAt = -Infinity;
  private heardAt = -Infinity;
  private lastAsked = -Infinity;
  private unanswered = 0;
  private readonly connection: Connection;
  private readonly alarm = alarmAfterReading(() => this.poll());

  constructor(
    endpoint: Endpoint,
    private readonly ask: (connection: Connection) => Promise<View>,
    private readonly heard: () => void,
  ) {
    this.connection = new Connection(endpoint, { up: () => void this.question() });
  }

  get recent(): boolean {
    return now() - this.heardAt < TRUST;
  }

  get cause(): Error {
    return this.connection.cause;
  }

  /**
   * Asks now, unless it has just done so. It does not wait for an answer that is still out, since that counts only
   * from when it was asked for, which may be too long ago for the request that needs it.
   */
  poll(): void {
    if (!this.connection.client) return;
    if (now() - this.lastAsked < WITNESS_EVERY / 10 || this.unanswered >= UNANSWERED_MAX) {
      this.alarm.by(now() + WITNESS_EVERY / 10);
    } else void this.question();
  }

  close(): void {
    this.alarm.clear();
    this.connection.close();
  }

  private async question(): Promise<void> {
    const { client } = this.connection;
    const askedAt = (this.lastAsked = now());
    this.alarm.in(WITNESS_EVERY);
    this.unanswered++;
    try {
      const view = await this.ask(this.connection);
      if (client !== this.connection.client || askedAt < this.askedAt) return;
      this.view = view;
      this.askedAt = askedAt;
      this.heardAt = now();
    } catch (error) {
      if (client === this.connection.client) this.connection.drop(error as Error);
      return;
    } finally {
      this.unanswered--;
    }
    this.connection.proved();
    this.heard();
  }
}

/** The latest time since which `needed` of these witnesses have been asked, and have answered. */
export function confirmedAt(witnesses: Witness<unknown>[], needed: number): number {
  return witnesses.map(({ askedAt }) => askedAt).sort((one, other) => other - one)[needed - 1] ?? -Infinity;
}

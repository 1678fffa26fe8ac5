import { Canceller } from '../core/time/cancellation.js';
import { Alarm } from '../core/time/clock.js';

const FOUND = new Error('the wait is no longer needed');

/** While a call waits for a lock, polls for something that makes the wait needless, such as a stored result. */
export class Poller<T> {
  found: T | undefined;
  /** Ends the wait when something has been found. */
  readonly cancellation = new Canceller();
  private readonly alarm = new Alarm(() => void this.lookOnce());
  private stopped = false;

  /** A `look` that gives `undefined`, or fails, has found nothing. */
  constructor(
    private readonly every: number,
    private readonly look: () => Promise<T | undefined>,
  ) {
    this.alarm.in(every);
  }

  /** The answer to a poll that is still under way is ignored too. */
  stop(): void {
    this.stopped = true;
    this.alarm.clear();
  }

  private async lookOnce(): Promise<void> {
    const found = await this.look().catch(() => undefined);
    if (this.stopped) return;
    this.found = found;
    if (found === undefined) this.alarm.in(this.every);
    else this.cancellation.cancel(FOUND);
  }
}

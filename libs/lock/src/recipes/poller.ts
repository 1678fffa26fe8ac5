import { Canceller } from '../core/time/cancellation.js';
import { now } from '../core/time/clock.js';
import type { Scheduler, Task } from '../core/time/scheduler.js';

const FOUND = new Error('the wait is no longer needed');

/** While a call waits for a lock, polls for something that makes the wait needless, such as a stored result. */
export class Poller<T> implements Task {
  found: T | undefined;
  /** Ends the wait when something has been found. */
  readonly cancellation = new Canceller();
  due = Infinity;
  slot = -1;
  private stopped = false;

  /** A `look` that gives `undefined`, or fails, has found nothing. */
  constructor(
    private readonly scheduler: Scheduler,
    private readonly every: number,
    private readonly look: () => Promise<T | undefined>,
  ) {
    scheduler.schedule(this, now() + every);
  }

  /** The answer to a poll that is still under way is ignored too. */
  stop(): void {
    this.stopped = true;
    this.scheduler.cancel(this);
  }

  ring(): void {
    void this.lookOnce();
  }

  private async lookOnce(): Promise<void> {
    const found = await this.look().catch(() => undefined);
    if (this.stopped) return;
    this.found = found;
    if (found === undefined) this.scheduler.schedule(this, now() + this.every);
    else this.cancellation.cancel(FOUND);
  }
}

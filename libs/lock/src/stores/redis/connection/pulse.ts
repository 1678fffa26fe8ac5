import { alarmAfterReading, now, Sleeper } from '../../../core/time/clock.js';

/** Runs a step again and again, one at a time: after `interval()` milliseconds, or at once when asked to. */
export class Pulse {
  /** The step that is running, or the last one. */
  underWay: Promise<void> = Promise.resolve();
  stopped = false;
  private readonly pause = new Sleeper(alarmAfterReading);
  private again = false;

  constructor(
    private readonly step: () => Promise<void>,
    private readonly interval: () => number,
  ) {}

  async run(): Promise<void> {
    while (!this.stopped) {
      const start = now();
      this.again = false;
      await (this.underWay = this.step());
      if (!this.stopped && !this.again) await this.pause.until(start + this.interval());
    }
  }

  /** A step that is under way began too early to count, so another follows it. */
  hurry(): void {
    this.again = true;
    this.pause.wake();
  }

  stop(): void {
    this.stopped = true;
    this.pause.wake();
  }
}

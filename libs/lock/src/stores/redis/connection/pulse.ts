import { alarmAfterReading, now } from '../../../core/time/clock.js';

/** Runs a step again and again, one at a time: after `interval()` milliseconds, or at once when asked to. */
export class Pulse {
  /** The step that is running, or the last one. */
  underWay: Promise<void> = Promise.resolve();
  stopped = false;
  private readonly alarm = alarmAfterReading(() => this.resume?.());
  private resume: (() => void) | undefined;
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
      if (this.stopped || this.again) continue;
      this.alarm.at(start + this.interval());
      await new Promise<void>((resolve) => (this.resume = resolve));
      this.alarm.clear();
    }
  }

  /** A step that is under way began too early to count, so another follows it. */
  hurry(): void {
    this.again = true;
    this.resume?.();
  }

  stop(): void {
    this.stopped = true;
    this.resume?.();
  }
}

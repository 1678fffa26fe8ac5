import { now } from '../../core/time/clock.js';
import { describe } from '../../core/log.js';
import type { Task } from '../../core/time/scheduler.js';
import type { Instance } from '../../core/contract/store.js';
import { DEFAULT_WAIT } from '../../core/time/time-limits.js';
import { QUIET } from './server.js';
import { SetupError } from './setup-error.js';

const LOOK_EVERY = 500;

/** An outage in words that anyone may see. Its error can name an address or a user, and goes to the log. */
export function reasonFor(outage: unknown): string {
  if (outage instanceof SetupError) return 'Redis is not set up for locks; the log says why';
  if (outage === QUIET) return 'Redis started, failed over or lost data, and is in its quiet period';
  return outage instanceof Error && outage.cause
    ? reasonFor(outage.cause)
    : 'No Redis primary can be reached';
}

/** Watches whether a store can grant locks, and logs when that changes. Trouble that is over by the next look is not logged. */
export class Monitor implements Task {
  due = Infinity;
  slot = -1;
  /** A server counts as down until its first successful reply. */
  private troubledSince: number | undefined = -Infinity;
  private reported: Error | undefined;

  constructor(
    private readonly name: string,
    private readonly instance: Instance,
    private readonly problem: () => Error | undefined,
  ) {}

  /** Trouble that a call with the default `wait` would not ride out. */
  outage(): Error | undefined {
    const problem = this.problem();
    const lasting = this.troubledSince !== undefined && now() - this.troubledSince >= DEFAULT_WAIT;
    return lasting || problem instanceof SetupError ? problem : undefined;
  }

  /** Uses the instance's scheduler. That then always has a timer running, which saves setting one for each call. */
  lookSoon(): void {
    this.instance.scheduler.schedule(this, now() + LOOK_EVERY);
  }

  /** Looks now, and again soon. */
  ring(): void {
    const { name } = this;
    const { log } = this.instance;
    const problem = this.problem();
    const fault = problem instanceof SetupError;
    const isNews = !this.reported || (fault && !(this.reported instanceof SetupError));
    if (problem && this.troubledSince !== undefined && isNews) {
      this.reported = problem;
      log.always('error', `${name} is unavailable for locks: ${describe(problem)}`);
    } else if (!problem && this.reported) {
      this.reported = undefined;
      log.always('log', `${name} is back, and grants locks again`);
    }
    this.troubledSince = problem && (this.troubledSince ?? now());
    this.lookSoon();
  }

  stop(): void {
    this.instance.scheduler.cancel(this);
  }
}

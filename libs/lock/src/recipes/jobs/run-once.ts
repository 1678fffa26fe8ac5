import { now, sleep } from '../../core/time/clock.js';
import { LockBusyError, LockDeadlockError, LockUnavailableError } from '../../core/errors.js';
import { channels, type SkipReason } from '../../core/events.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockedWork } from '../../core/lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import type { Turn } from '../../core/contract/recipe-store.js';
import { GRACE, OVERRUN_MAX, RETRY_LATER, RUN_KEPT, TURN_CHECK } from '../../core/time/time-limits.js';
import { type Duration, finiteDuration } from '../../core/values.js';
import { recorded, runLock } from './job-runs.js';
import { Poller } from '../poller.js';
import { type Gone, TurnBid } from './turn-bid.js';

/** How often a job may run. */
export interface RunOnceOptions {
  per: Duration;
}

/** Whether this call was the one to run the job. */
export type RunOnceResult<T> = { ran: true; value: T } | { ran: false };

export interface Job<T> {
  readonly key: string;
  readonly label: string;
  readonly work: LockedWork<T>;
}

const SLACK_MAX = 5000;

const SKIPS = {
  overrun: 'the one before it is still going',
  passed: "a later tick has already run, so this instance was held up or some instance's clock is wrong",
  shutdown: 'the application is shutting down, and leaves it to any other instance',
};

/** A caller that comes every `per` is sometimes a little early; `jitter` is how much, as a share of `per`. */
export function periodicTurn(period: unknown, jitter = 0.1): Turn {
  const per = finiteDuration('per', period, 1);
  return { per, slack: Math.round(Math.min(per * jitter, SLACK_MAX)), tick: 0 };
}

/**
 * Runs the job if the turn is still due. A scheduler's call gives the local time of its next tick: it waits out an
 * outage until then, and never throws for one, since nobody would try again.
 */
export function runOnce<T>(
  manager: LockManager,
  job: Job<T>,
  turn: Turn,
  nextTickAt?: number,
): Promise<RunOnceResult<T>> {
  return new Contender(manager, job, turn, nextTickAt).run();
}

/** Runs the job without a turn, but never beside another run. */
export function runNow<T>(manager: LockManager, { key, label, work }: Job<T>): Promise<T> {
  const settings = { ...manager.defaults, reentrant: false };
  return manager.run({ keys: [runLock(key)], settings, label, standing: true }, (lock) =>
    recorded(manager, { key, nextIn: 0, keepFor: RUN_KEPT }, lock, work),
  );
}

/** One call of a job. It takes the lock first and the turn last, so that only work that starts spends a turn. */
class Contender<T> {
  private readonly bid: TurnBid;
  /** How long it waits for the lock, and for each answer about the turn. */
  private readonly wait: number;
  private readonly scheduled: boolean;
  /** The work has started, so an error is the work's own, and is passed on as it is. */
  private started = false;

  constructor(
    private readonly manager: LockManager,
    private readonly job: Job<T>,
    private readonly turn: Turn,
    private readonly nextTickAt: number | undefined,
  ) {
    this.scheduled = nextTickAt !== undefined;
    this.bid = new TurnBid(manager, { ...turn, key: job.key, scheduled: this.scheduled });
    this.wait = Math.min(turn.per, OVERRUN_MAX);
  }

  async run(): Promise<RunOnceResult<T>> {
    const { scheduled, manager } = this;
    for (;;) {
      try {
        return await this.attempt();
      } catch (error) {
        if (this.started || !(error instanceof LockUnavailableError)) throw error;
        if (scheduled && this.timeLeft() > RETRY_LATER && !manager.stopping) {
          await sleep(RETRY_LATER);
          continue;
        }
        this.skip(manager.stopping ? 'shutdown' : 'unavailable', error);
        if (scheduled) return { ran: false };
        throw error;
      }
    }
  }

  private async attempt(): Promise<RunOnceResult<T>> {
    const gone = await this.bid.look(Math.min(this.wait, this.timeLeft()));
    if (gone) return this.giveUp(gone);
    if (now() >= (this.nextTickAt ?? Infinity))
      throw new LockUnavailableError(this.job.key, new Error('the next tick came first'));
    try {
      return await this.runUnderLock();
    } catch (error) {
      const locked = error instanceof LockBusyError || error instanceof LockDeadlockError;
      if (this.started || !locked) throw error;
      // It is no overrun if the holder is running this very turn.
      const goneMeanwhile = await this.bid.look(this.wait);
      return goneMeanwhile ? this.giveUp(goneMeanwhile) : this.skip('overrun');
    }
  }

  private async runUnderLock(): Promise<RunOnceResult<T>> {
    const { manager, job, bid, wait } = this;
    // Once another call has taken the turn, waiting for its run is no use.
    const poller = new Poller(manager.scheduler(), TURN_CHECK, () => bid.look(wait));
    const settings = { ...manager.defaults, wait, reentrant: false };
    const { cancellation } = poller;
    const request = {
      keys: [runLock(job.key)],
      settings,
      label: job.label,
      standing: true,
      cancellation,
      piggyback: bid.piggyback,
    };
    let gone: Gone | undefined;
    try {
      const value = await manager.run(request, async (lock) => {
        poller.stop();
        gone = await bid.take(wait);
        return gone ? undefined : this.start(lock);
      });
      return gone ? this.giveUp(gone) : { ran: true, value: value as T };
    } catch (error) {
      // What became of the lock does not matter to a call that has nothing to run.
      gone = poller.found ?? gone;
      if (this.started || !gone) throw error;
      return this.giveUp(gone);
    } finally {
      poller.stop();
    }
  }

  private async start(lock: HeldLock): Promise<T> {
    const { manager, bid, nextTickAt, turn } = this;
    const { key, work } = this.job;
    if (!lock.signal.aborted) await bid.confirm();
    if (lock.signal.aborted) throw new LockUnavailableError(key, lock.loss);
    this.started = true;
    const nextIn = Math.max(Math.round((nextTickAt ?? bid.cameAt + turn.per) - now()), 1);
    // Calls with a `per` may have a key for each user, so their records go sooner.
    const keepFor = turn.per + (this.scheduled ? RUN_KEPT : turn.per);
    return recorded(manager, { key, nextIn, keepFor }, lock, work);
  }

  /** The longest wait that ends before the next tick, which a scheduler may drop while this call goes on. */
  private timeLeft(): number {
    return Math.max((this.nextTickAt ?? Infinity) - now() - GRACE - RETRY_LATER, 0);
  }

  /** A turn that another call has taken is the usual case, and is not reported as a skip. */
  private giveUp(gone: Gone): { ran: false } {
    return gone === 'passed' ? this.skip('passed') : { ran: false };
  }

  private skip(reason: SkipReason, error?: Error): { ran: false } {
    const { key, label } = this.job;
    const why = reason === 'unavailable' ? describe(error) : SKIPS[reason];
    const level = reason === 'unavailable' ? 'error' : 'warn';
    this.manager.log.write(level, `${reason} ${label}`, `Job "${key}" (${label}) skipped a run: ${why}`);
    channels.skipped.publish({ key, keys: [key], label, reason, error });
    this.bid.giveBack();
    return { ran: false };
  }
}

import { channels } from '../../core/events.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import { type Duration, finiteDuration, refuse } from '../../core/values.js';
import type { Count } from './count.js';
import { type Costs, paceNames, type PaceTerms, resolveCosts } from './pace-terms.js';

/** A paced call's right to run. The call waits for what `settle` and `pause` have begun, so the work need not. */
export interface Turn {
  /** Fires, with a `LockLostError`, if the call's places are lost. */
  readonly signal: AbortSignal;
  /** Replaces the estimate with the true cost. It gives back the rest, or goes into debt. */
  settle(costs: Costs): Promise<void>;
  /** Nobody starts under this key for that long, as after the provider's 429. */
  pause(duration: Duration): Promise<void>;
}

/** Code that runs in its turn. */
export type PacedWork<T> = (turn: Turn) => T | PromiseLike<T>;

/** The two builds of this package may share a manager. */
const TURN = Symbol.for('nestjs-locked.turn');

/** The turn whose places `lock` is, if any. */
export function turnOf(lock: HeldLock): Turn | undefined {
  return (lock as { [TURN]?: Turn })[TURN];
}

/** Whether it is lost, unless it only shows that a paced call without `concurrency` is running. */
export function isHarmfullyLost(lock: HeldLock): boolean {
  return lock.loss !== undefined && (turnOf(lock) ?? lock).signal.aborted;
}

export class HeldTurn {
  /** What the work gets. Its functions are bound, so that it can be taken apart. */
  readonly given: Turn;
  /** Settlements, one after the other, and pauses. It never rejects. */
  private reports: Promise<unknown> = Promise.resolve();
  /** The turns in which the work's stream runs, by their places, and the latest of them. */
  private readonly subscriptions = new WeakMap<HeldLock, HeldTurn>();
  private latest: HeldTurn | undefined;
  private idleSignal: AbortSignal | undefined;

  constructor(
    private readonly manager: LockManager,
    private readonly key: string,
    private readonly terms: PaceTerms,
    readonly places: HeldLock,
    private readonly counts: readonly Count[],
  ) {
    const current = (): HeldTurn => this.current();
    this.given = {
      get signal() {
        return current().signal;
      },
      settle: (costs) => current().settle(costs),
      pause: (duration) => current().pause(duration),
    };
    Object.defineProperty(places, TURN, { value: this.given });
  }

  /** Without `concurrency`, the lock only shows that the call is running, and losing it does no harm. */
  get guardsPlaces(): boolean {
    return this.terms.settings.limit < Infinity;
  }

  /** The next call must find what this one has reported, so the places come free last. */
  async end(): Promise<void> {
    await this.reports;
    await this.places.release();
    // A refusal from a decorator below is undone only once the call has thrown.
    const awaiting = this.counts.filter(({ awaitsKeeping }) => awaitsKeeping);
    if (awaiting.length > 0) setImmediate(() => awaiting.forEach((count) => count.keep()));
  }

  /** For a call whose work does not start after all. */
  takeBack(): void {
    for (const count of this.counts) count.takeBack();
  }

  /** The work's stream knows only `given`, which must therefore stand for the turn of each subscription. */
  continueIn(turn: HeldTurn): void {
    this.subscriptions.set(turn.places, turn);
    this.latest = turn;
  }

  private current(): HeldTurn {
    if (!this.latest) return this;
    const inChain = this.manager.heldLocks().map((lock) => this.subscriptions.get(lock));
    return inChain.find(Boolean) ?? this.latest;
  }

  private get signal(): AbortSignal {
    return this.guardsPlaces ? this.places.signal : (this.idleSignal ??= new AbortController().signal);
  }

  private settle(costs: Costs): Promise<void> {
    const amounts = resolveCosts('settle', costs, this.terms.rates);
    const named = this.counts.filter(({ rate }) => amounts.has(rate) && rate.limit < Infinity);
    const send = (): Promise<unknown> =>
      Promise.all(named.map((each) => each.settle(amounts.get(each.rate)!)));
    return this.report('settle its cost', this.reports.then(send));
  }

  private pause(duration: Duration): Promise<void> {
    // A `Retry-After` header is such text, and means seconds.
    if (typeof duration === 'string' && /^\s*[\d.]+\s*$/.test(duration))
      refuse(
        'pause',
        duration,
        `text with a unit, such as '${duration.trim()}s', or a number of milliseconds`,
      );
    const span = finiteDuration('pause', duration, 0);
    const { key, per } = paceNames.pause(this.key);
    const { rates } = this.manager.recipes('pace');
    channels.blocked.publish({ key: this.key, keys: [this.key], label: this.terms.label, span });
    return this.report(
      'pause',
      this.manager.ask(key, () => rates.block(key, per, span)),
    );
  }

  /** The provider has done the work, so a report that cannot reach Redis is logged, and does not fail the call. */
  private report(what: string, sent: Promise<unknown>): Promise<void> {
    const done = sent.then(
      () => undefined,
      (error: unknown) =>
        this.manager.log.write(
          'warn',
          'pace',
          `A call on "${this.key}" could not ${what}: ${describe(error)}`,
        ),
    );
    this.reports = Promise.all([this.reports, done]);
    return done;
  }
}

import { once } from 'node:events';
import { detached, now, Sleeper } from '../core/time/clock.js';
import { LockLostError, LockUnavailableError } from '../core/errors.js';
import type { HeldLock } from '../core/holding/held-lock.js';
import type { LockedWork } from '../core/lock.js';
import type { LockManager } from '../core/lock-manager.js';
import { describe } from '../core/log.js';
import type { Settings } from '../core/options.js';
import { exhaust, isStream } from '../core/holding/streams.js';

/** A campaign to lead. */
export interface Leadership {
  /** Whether this instance leads right now. */
  readonly isLeader: boolean;
  /** Fires the work's signal, waits for the work to end, and hands over. */
  stop(): Promise<void>;
}

const PAUSE = 1000;

export class Campaign implements Leadership {
  readonly done: Promise<void>;
  private readonly stopping = new AbortController();
  private readonly pause = new Sleeper();
  private term: HeldLock | undefined;

  constructor(
    private readonly manager: LockManager,
    private readonly key: string,
    private readonly work: LockedWork<unknown>,
    private readonly settings: Settings,
    private readonly label: string,
  ) {
    this.done = detached(() => this.campaign());
  }

  get isLeader(): boolean {
    return this.term !== undefined && !this.term.released && !this.term.signal.aborted;
  }

  // eslint-disable-next-line no-restricted-syntax -- callers may pass it on without its object
  readonly stop = (): Promise<void> => {
    // Work that stops its own campaign cannot wait for itself to end.
    const fromWork = this.manager.heldLocks().some((lock) => lock === this.term);
    this.stopping.abort();
    this.pause.wake();
    this.stepDown();
    return fromWork ? Promise.resolve() : this.done;
  };

  private async campaign(): Promise<void> {
    const { signal } = this.stopping;
    const settings = { ...this.settings, wait: Infinity, reentrant: false, signal };
    const request = { keys: [this.key], settings, label: this.label, standing: true };
    while (!signal.aborted && !this.manager.stopping) {
      try {
        await this.manager.run(request, (term) => this.serve(term));
      } catch (error) {
        if (signal.aborted) return;
        // Outages and lost locks are logged where they happen.
        if (!(error instanceof LockLostError || error instanceof LockUnavailableError)) this.complain(error);
        await this.pause.until(now() + PAUSE);
      }
    }
  }

  /** A term outlasts work that returns after setting something up, such as a consumer. */
  private async serve(term: HeldLock): Promise<void> {
    this.term = term;
    try {
      const result = await this.work(term);
      if (isStream(result)) await exhaust(result, term, this.settings.ttl);
      if (this.isLeader) await once(term.signal, 'abort');
    } catch (error) {
      // Work that is told to stop often throws for that reason.
      if (!term.signal.aborted) this.complain(error);
      throw new LockLostError(this.key, error);
    } finally {
      this.stepDown();
      this.term = undefined;
    }
  }

  private stepDown(): void {
    this.term?.interrupt(new LockLostError(this.key, new Error('the leader is stepping down')));
  }

  private complain(error: unknown): void {
    this.manager.log.write('error', 'leader', `The leader of "${this.key}" steps down: ${describe(error)}`);
  }
}

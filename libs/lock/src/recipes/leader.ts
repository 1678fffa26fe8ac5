import { once } from 'node:events';
import { innermost } from '../core/chain.js';
import { LockLostError, LockUnavailableError } from '../core/errors.js';
import type { Hold } from '../core/hold.js';
import type { LockedWork } from '../core/lock.js';
import type { Locker } from '../core/locker.js';
import { describe } from '../core/log.js';
import type { Settings } from '../core/options.js';
import { Alarm, detached } from '../core/timed.js';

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
  private term: Hold | undefined;

  constructor(
    private readonly locker: Locker,
    private readonly key: string,
    private readonly work: LockedWork<unknown>,
    private readonly settings: Settings,
  ) {
    this.done = detached(() => this.campaign());
  }

  get isLeader(): boolean {
    return this.term !== undefined && !this.term.ended && !this.term.signal.aborted;
  }

  readonly stop = (): Promise<void> => {
    // Work that stops its own campaign cannot wait for itself to end.
    let frame = innermost();
    while (frame && frame !== this.term) frame = frame.parent;
    const fromWork = frame !== undefined;
    this.stopping.abort();
    this.stepDown();
    return fromWork ? Promise.resolve() : this.done;
  };

  private async campaign(): Promise<void> {
    const { signal } = this.stopping;
    const settings = { ...this.settings, wait: Infinity, reentrant: false, signal };
    while (!signal.aborted && !this.locker.desk.refusing) {
      try {
        const term = await this.locker.acquire({
          keys: [this.key],
          settings,
          label: 'lead',
          use: 'standing',
        });
        await this.locker.run(term, () => this.serve(term));
      } catch (error) {
        if (signal.aborted) return;
        // Outages and lost locks are logged where they happen.
        if (!(error instanceof LockLostError || error instanceof LockUnavailableError)) this.complain(error);
        await this.pause();
      }
    }
  }

  /** A term outlasts work that returns after setting something up, such as a consumer. */
  private async serve(term: Hold): Promise<void> {
    if (this.stopping.signal.aborted) return;
    this.term = term;
    try {
      await this.work(term);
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
    this.locker.log.write('error', 'leader', `The leader of "${this.key}" steps down: ${describe(error)}`);
  }

  private pause(): Promise<void> {
    const { signal } = this.stopping;
    return new Promise((resolve) => {
      const end = (): void => {
        alarm.sleep();
        signal.removeEventListener('abort', end);
        resolve();
      };
      const alarm = new Alarm(end).in(PAUSE);
      signal.addEventListener('abort', end);
    });
  }
}

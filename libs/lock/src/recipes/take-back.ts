import { Alarm, now } from '../core/time/clock.js';
import type { LockManager } from '../core/lock-manager.js';
import type { Answer, Reply } from '../core/contract/store.js';
import { DEFAULT_WAIT, RETRY_LATER } from '../core/time/time-limits.js';

/** The attempts at one change to the store, which is undone if its call is refused in the end. */
export class Change {
  /** Attempts that the store has applied, or may have. */
  private applied = 0;
  /** Those of them that it has not answered, which may still be on their way. */
  private unanswered = 0;

  /** `span`: how long the change matters. */
  constructor(
    private readonly manager: LockManager,
    readonly undo: () => Reply<Answer<void>>,
    private readonly span: number,
  ) {}

  get inDoubt(): boolean {
    return this.applied > 0;
  }

  async attempt<T>(sent: Reply<Answer<T>>): Reply<Answer<T>> {
    this.applied++;
    this.unanswered++;
    const reply = await sent;
    if (reply.status === 'ok' || !reply.sent) this.unanswered--;
    if (reply.status !== 'ok' && !reply.sent) this.applied--;
    return reply;
  }

  /** The store's answer to the last attempt was that it changed nothing. */
  didNothing(): void {
    this.applied--;
  }

  /** Keeps trying through an outage. Never rejects, and does not keep Node alive. */
  async takeBack(): Promise<void> {
    const end = now() + this.span;
    // An attempt that is held up on its way can still arrive until then.
    const lastArrival = now() + (this.unanswered > 0 ? DEFAULT_WAIT + RETRY_LATER : 0);
    while (this.inDoubt) {
      const sentAt = now();
      const undone = (await this.undo()).status === 'ok';
      if ((undone && sentAt >= lastArrival) || now() > end || this.manager.closed) return;
      await new Promise<void>((resolve) =>
        new Alarm(resolve, false).at(undone ? lastArrival : now() + RETRY_LATER),
      );
    }
  }
}

import { now, orAfter } from '../../core/time/clock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { Piggyback } from '../../core/claims/piggyback.js';
import type { JobStore, TurnRequest, TurnState } from '../../core/contract/recipe-store.js';
import { type Answer, type Claim, failure, type Reply } from '../../core/contract/store.js';
import { RETRY_LATER, TURN_CHECK } from '../../core/time/time-limits.js';
import { Change } from '../take-back.js';

/** Why a turn is not there for this call to take. */
export type Gone = Exclude<TurnState, 'due'>;

const UNCONFIRMED = new Error(
  'another call took the turn, and was cut off before it could say whether its work began',
);

/** What one call says to the store about its turn. Each `wait` is how long to wait out an outage. */
export class TurnBid {
  readonly cameAt = now();
  /** For the request for the job's lock. `take` needs no round trip of its own if that lock was free. */
  readonly piggyback = new Piggyback((expiresAt, ifHeld) =>
    this.taking.attempt(this.send(true, expiresAt, ifHeld)),
  );
  private readonly jobs: JobStore;
  private readonly id: string;
  private readonly taking: Change;

  constructor(
    private readonly manager: LockManager,
    private readonly terms: Omit<TurnRequest, 'id' | 'age'>,
  ) {
    this.jobs = manager.recipes('runOnce').jobs;
    this.id = manager.newId();
    this.taking = new Change(manager, () => this.jobs.giveBack(terms.key, this.id), terms.per);
  }

  /** Gives `undefined` if the turn is still due. */
  look(wait: number): Promise<Gone | undefined> {
    return this.ask(wait, (expiresAt) => this.send(false, expiresAt));
  }

  /** Gives `undefined` if the turn is now this call's. */
  take(wait: number): Promise<Gone | undefined> {
    return this.ask(wait, (expiresAt) => this.piggyback.ask(expiresAt));
  }

  /** Says that the work starts. That must be sent before work that may block or end the process, but needs no answer. */
  async confirm(): Promise<void> {
    const { key, per } = this.terms;
    const confirmed = this.manager.ask(key, () => this.jobs.confirm(key, this.id), { wait: per });
    const settled = confirmed.catch(() => undefined);
    await orAfter(settled, TURN_CHECK, undefined);
  }

  /** Leaves the turn to others, if this call may have taken it. */
  giveBack(): void {
    void this.taking.takeBack();
  }

  private async ask(
    wait: number,
    question: (expiresAt: number) => Reply<Answer<TurnState>>,
  ): Promise<Gone | undefined> {
    const state = await this.manager.ask(this.terms.key, question, { wait });
    return state === 'due' ? undefined : state;
  }

  private async send(takes: boolean, expiresAt: number, ifHeld?: Claim): Reply<Answer<TurnState>> {
    const request = { ...this.terms, id: this.id, age: Math.floor(now() - this.cameAt) };
    const answer = await this.jobs.turn(request, takes, expiresAt, ifHeld);
    // Running could repeat the work, and `ran: false` could hide that nobody ran it. So wait to be told.
    const unconfirmed = answer.status === 'ok' && answer.value === 'unconfirmed';
    return unconfirmed ? failure(UNCONFIRMED, false, RETRY_LATER) : answer;
  }
}

import {
  type Admission,
  type Claim,
  type Failure,
  failure,
  type Reply,
  type StoreSession,
} from '../../core/store.js';
import { Alarm, now } from '../../core/timed.js';
import { having, majorityOf, noMajority, vote } from './vote.js';

/** The longest that a waiter lets pass between tries, on a fast network. */
export const POLL_MAX = 30;
/** Members whose clocks differ by more than this do not count together, since entry waits out the difference. */
const SKEW_MAX = 500;

const WITHDRAW_EVERY = 250;

const SKEWED = new Error(`the clocks of the servers differ by more than ${SKEW_MAX} ms`);

/** One try of a claim on every member. Its id is its own, so that the clean-up of one try cannot undo the next. */
export class Ballot implements Claim {
  readonly key: string;
  readonly limit: number;
  readonly ttl: number;
  readonly fixed: boolean;
  private withdrawn = false;
  private readonly start = now();
  /** `ahead` is the member's clock minus ours, at least. */
  private readonly grants: { token: number; ahead: number }[] = [];
  private enterAt = 0;
  /** Members that certainly did not grant it. */
  private readonly clean = new Set<StoreSession>();

  constructor(
    private readonly members: readonly StoreSession[],
    private readonly claim: Claim,
    readonly id: string,
    private readonly closed: () => boolean,
  ) {
    ({ key: this.key, limit: this.limit, ttl: this.ttl, fixed: this.fixed } = claim);
  }

  /** It ends with its claim: a release overtakes an acquire that is still unsent, which must then stay so. */
  get active(): boolean {
    return this.claim.active && !this.withdrawn;
  }

  cast(reply: Reply<Admission>): void {
    const ask = (member: StoreSession, hear: Reply<Admission>): void =>
      member.acquire(this, false, (answer) => {
        if (answer.status === 'granted')
          this.grants.push({ token: answer.token, ahead: answer.token / 1000 - now() });
        else if (answer.status !== 'unavailable' || !answer.sent) this.clean.add(member);
        hear(answer);
      });
    const conclude: Reply<Admission> = (verdict) => {
      const left = this.enterAt - now();
      if (left <= 0) reply(verdict);
      else if (left < 1) setImmediate(conclude, verdict);
      else new Alarm(() => reply(verdict)).in(left);
    };
    vote(this.members, ask, (heard, over) => this.win() ?? this.lose(heard, over), conclude);
  }

  withdraw(): void {
    if (this.withdrawn) return;
    this.withdrawn = true;
    for (const member of this.members) this.leave(member, now() + this.ttl);
  }

  /** A grant that stayed behind would count against the next try, and everyone else's, for a whole lease. */
  private leave(member: StoreSession, until: number): void {
    const needed = (): boolean => !this.clean.has(member) && !this.closed() && now() < until;
    if (!needed()) return;
    member.release(this, ({ status }) => {
      if (status === 'unavailable' && needed()) new Alarm(() => this.leave(member, until)).in(WITHDRAW_EVERY);
    });
  }

  /**
   * The token is the largest of a majority's. Entry waits until every clock of that majority has passed it,
   * so the next majority, which shares a member with this one, gives a larger token.
   */
  private win(): Admission | undefined {
    const needed = majorityOf(this.members);
    const grants = this.grants.sort((one, other) => one.ahead - other.ahead);
    const first = grants.findIndex(
      ({ ahead }, index) => grants[index + needed - 1]?.ahead - ahead <= SKEW_MAX,
    );
    if (first < 0) return undefined;
    const token = Math.max(...grants.slice(first, first + needed).map((grant) => grant.token));
    this.enterAt = token / 1000 - grants[first].ahead;
    return { status: 'granted', id: this.id, token };
  }

  private lose(heard: (Admission | Failure)[], over: boolean): Admission | Failure | undefined {
    const needed = majorityOf(this.members);
    const refusals = having(heard, 'busy');
    const outvoted = refusals.length > this.members.length - needed;
    if (!over && !outvoted) return undefined;
    this.withdraw();
    if (refusals.length === 0 && this.grants.length >= needed) return failure(SKEWED, true);
    if (!outvoted && this.grants.length + refusals.length < needed) return noMajority(heard);
    // At random, so that callers who split the vote do not do so again.
    const retryIn = Math.max(POLL_MAX, 2 * (now() - this.start)) * (0.2 + 0.8 * Math.random());
    return { status: 'busy', retryAfter: Math.min(...refusals.map(({ retryAfter }) => retryAfter)), retryIn };
  }
}

import { now, sleep } from '../../core/time/clock.js';
import {
  type Admission,
  type Claim,
  type Failure,
  failure,
  type Reply,
  type Store,
} from '../../core/contract/store.js';
import { RETRY_LATER } from '../../core/time/time-limits.js';
import { having, isVeto, majorityOf, noMajority, vote } from './vote.js';

/** The longest that a waiter lets pass between tries, on a fast network. */
export const POLL_MAX = 30;
/** Members whose clocks differ by more than this do not count together, since entry waits out the difference. */
const SKEW_MAX = 500;

const SKEWED = new Error(`the clocks of the servers differ by more than ${SKEW_MAX} ms`);

/** One try of a claim on every member. Its id is its own, so that the clean-up of one try cannot undo the next. */
export class Ballot implements Claim {
  readonly key: string;
  readonly limit: number;
  readonly ttl: number;
  readonly note: Claim['note'];
  /** Even a fixed claim is voted on as a renewing one. The members make it fixed once they are given its token. */
  readonly fixed = false;
  private withdrawn = false;
  private readonly start = now();
  /** `ahead` is the member's clock minus ours, at least. */
  private readonly grants: { token: number; ahead: number }[] = [];
  /** The local time at which the clocks of the winning majority have passed the token. */
  private enterAt = 0;
  /** Members that certainly did not grant it. */
  private readonly clean = new Set<Store>();

  constructor(
    private readonly members: readonly Store[],
    private readonly claim: Claim,
    readonly id: string,
    private readonly closed: () => boolean,
  ) {
    ({ key: this.key, limit: this.limit, ttl: this.ttl, note: this.note } = claim);
  }

  /** It ends with its claim. A release is sent ahead of a waiting acquire, which must then not be sent at all. */
  get active(): boolean {
    return this.claim.active && !this.withdrawn;
  }

  async cast(expiresAt: number): Reply<Admission> {
    const ask = async (member: Store): Reply<Admission> => {
      const answer = await member.acquire(this, false, expiresAt);
      if (answer.status === 'granted')
        this.grants.push({ token: answer.token, ahead: answer.token / 1000 - now() });
      else if (answer.status !== 'unavailable' || !answer.sent) this.clean.add(member);
      return answer;
    };
    const verdict = await vote(
      this.members,
      ask,
      (heard, over) => this.win() ?? this.lose(heard, over),
      expiresAt,
    );
    while (now() < this.enterAt) {
      await (this.enterAt - now() < 1 ? new Promise(setImmediate) : sleep(this.enterAt - now()));
    }
    return verdict;
  }

  withdraw(): void {
    if (this.withdrawn) return;
    this.withdrawn = true;
    for (const member of this.members) void this.leave(member);
  }

  /** A grant that stayed behind would count against the next try, and everyone else's, for a whole lease. */
  private async leave(member: Store): Promise<void> {
    const end = now() + this.ttl;
    while (!this.clean.has(member) && !this.closed() && now() < end) {
      if ((await member.release(this)).status !== 'unavailable') return;
      await sleep(RETRY_LATER);
    }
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
    const outvoted = isVeto(this.members, refusals);
    // Members that are only slow may still make a majority. With nobody in the way, there is no hurry.
    if (!over && !outvoted && !isVeto(this.members, having(heard, 'unavailable'))) return undefined;
    this.withdraw();
    if (refusals.length === 0 && this.grants.length >= needed) return failure(SKEWED, true);
    if (!outvoted && this.grants.length + refusals.length < needed) return noMajority(heard);
    // At random, so that callers who split the vote do not do so again.
    const retryIn = Math.max(POLL_MAX, 2 * (now() - this.start)) * (0.2 + 0.8 * Math.random());
    return { status: 'busy', retryAfter: Math.min(...refusals.map(({ retryAfter }) => retryAfter)), retryIn };
  }
}

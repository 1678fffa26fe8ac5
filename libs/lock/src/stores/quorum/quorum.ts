import { Alarm, now, pollUntil, sleep } from '../../core/time/clock.js';
import type {
  Admission,
  Answer,
  CallDeadline,
  Claim,
  Failure,
  Grant,
  Granted,
  LockHolder,
  LockState,
} from '../../core/contract/store.js';
import { answer, type Reply, type ClaimStatus, type Store } from '../../core/contract/store.js';
import { DEFAULT_WAIT, GRACE, RETRY_LATER } from '../../core/time/time-limits.js';
import { Ballot, POLL_MAX } from './ballot.js';
import { foundByMajority, having, isVeto, majorityOf, STRAGGLER_WAIT, vote } from './vote.js';

type Adoption = Granted | { status: 'gone' };

export interface Member extends Store {
  /** While this is set, a call waits out the server's quiet period on top of its own `wait`. */
  starting: boolean;
  /** Why it cannot grant at this moment. */
  problem(): Error | undefined;
  /** The running server's identity, once known. */
  identity(): string | undefined;
}

/**
 * Redlock: a lock is held by whoever holds it on a majority of independent servers. The caller's lease
 * allows for elapsed time and drift, and each member's quiet period for a restart that lost its data.
 */
export class Quorum implements Store {
  private readonly majority: number;
  private readonly ballots = new WeakMap<Claim, Ballot>();
  /** Keys that others asked for while we held them. With no queue, we stand back so that they get a turn. */
  private readonly yielding = new Map<string, Promise<void>>();
  private serial = 0;
  private closed = false;

  constructor(private readonly members: readonly Member[]) {
    this.majority = majorityOf(members);
  }

  async open(): Promise<void> {
    await new Promise<void>((resolve, reject) => {
      let left = this.members.length;
      const opened = (): void => {
        if (--left === 0) resolve();
        else if (!this.lacksMajority((member) => member.problem())) new Alarm(resolve).in(STRAGGLER_WAIT);
      };
      for (const member of this.members) member.open().then(opened, reject);
    });
    // Start-up is over also for a member that is still down. Otherwise calls would wait out its first quiet period.
    for (const member of this.members) member.starting = false;
    const known = this.members.map((member) => member.identity()).filter(Boolean);
    if (new Set(known).size === known.length) return;
    throw new TypeError(
      'nestjs-locked: `quorum` names the same server twice; its members must be independent',
    );
  }

  async close(): Promise<void> {
    this.closed = true;
    await Promise.all(this.members.map((member) => member.close()));
  }

  outage(): Error | undefined {
    return this.lacksMajority((member) => member.outage());
  }

  acquire(claim: Claim, queue: boolean, expiresAt: number, deadline?: CallDeadline): Reply<Admission> {
    const verdict = this.elect(claim, queue, expiresAt);
    return deadline?.race(verdict) ?? verdict;
  }

  private async elect(claim: Claim, queue: boolean, expiresAt: number): Reply<Admission> {
    if (queue && this.yielding.has(claim.key)) await this.yielding.get(claim.key);
    this.ballots.get(claim)?.withdraw();
    const ballot = new Ballot(this.members, claim, `${claim.id}/q${++this.serial}`, () => this.closed);
    this.ballots.set(claim, ballot);
    const verdict = await ballot.cast(expiresAt);
    if (verdict.status !== 'granted' || !claim.fixed) return verdict;
    // Each member has a token of its own, and whoever adopts this lease must find the one that counts.
    const { key, id, limit, ttl, note } = ballot;
    const { token } = verdict;
    const grant = { key, id, limit, ttl, note, token, fixed: true, active: true, timeLeft: () => ttl };
    const fixed = await vote(
      this.members,
      (member) => member.renew(grant, 1, false),
      (heard) => (having(heard, 'ok').length >= this.majority ? verdict : undefined),
      expiresAt,
    );
    if (fixed !== verdict) ballot.withdraw();
    return fixed;
  }

  adopt(claim: Claim, expiresAt: number): Reply<Adoption> {
    const decide = (heard: (Adoption | Failure)[]): Adoption | undefined => {
      // A member that missed the majority's token, and every member in format 1, has a token of its own.
      // The least of them is no later than the one that counted.
      const grants = having(heard, 'granted').sort((one, other) => one.token - other.token);
      return grants.length >= this.majority ? grants[0] : this.gone(heard);
    };
    return vote(this.members, (member) => member.adopt(claim, expiresAt), decide, expiresAt);
  }

  async renew(grant: Grant, span: number, exact: boolean): Reply<ClaimStatus> {
    const claim = Object.create(grant, { ttl: { value: span }, fixed: { value: false } }) as Claim;
    const end = now() + DEFAULT_WAIT;
    let decided = false;
    /** What the members said of the lease, before it was taken anew on any. */
    const found: ClaimStatus[] = [];
    const known = (): boolean => !!this.gone(found) || having(found, 'ok').length >= this.majority;

    const renewOn = async (member: Store): Reply<ClaimStatus> => {
      let reply = await member.renew(grant, span, exact);
      // The vote may stay open for long because of a silent member, so a member that has failed is asked again.
      while (reply.status === 'unavailable' && !decided && grant.active) {
        await sleep(Math.min(reply.retryIn, RETRY_LATER));
        if (!decided) reply = await member.renew(grant, span, exact);
      }
      if (reply.status !== 'unavailable') found.push(reply);
      if (reply.status !== 'gone') return reply;
      // A lease on a bare majority would not survive one failure, so it is also taken on a member where the key has
      // come free. That counts at once, since the lease has not ended. But where a majority lacks it, its key has been
      // deleted and another holder may have come and gone, so the others get a moment to answer first.
      await pollUntil(known, Math.min(RETRY_LATER, grant.timeLeft() / 2));
      const needed = grant.metDeletion ? this.majority : 1;
      if (this.gone(found) || having(found, 'ok').length < needed) return reply;
      const taken = await member.acquire(claim, false, end);
      return taken.status === 'granted' ? { status: 'ok' } : reply;
    };
    const decide = (heard: (ClaimStatus | Failure)[]): ClaimStatus | undefined => {
      if (having(heard, 'forced').length > 0) return { status: 'forced' };
      return having(heard, 'ok').length >= this.majority ? { status: 'ok' } : this.gone(heard);
    };
    return vote(this.members, renewOn, decide, end, Infinity).finally(() => (decided = true));
  }

  release(claim: Claim, deadline?: CallDeadline): Reply<ClaimStatus> {
    const ballot = this.ballots.get(claim) ?? claim;
    const heard: ClaimStatus[] = [];
    const releaseOn = async (member: Store): Reply<Answer<boolean>> => {
      const reply = await member.release(ballot);
      if (reply.status === 'unavailable') return reply;
      heard.push(reply);
      return answer(reply.status !== 'gone');
    };
    const verdict = foundByMajority(this.members, releaseOn).then((found): ClaimStatus | Failure => {
      if (found.status === 'unavailable') return found;
      if (heard.some(({ contended }) => contended)) this.standBack(claim.key);
      // After a deletion, a silent member may lack the lease too.
      const held = claim.metDeletion ? having(heard, 'ok').length >= this.majority : found.value;
      return having(heard, 'forced')[0] ?? { status: held ? 'ok' : 'gone' };
    });
    return deadline?.race(verdict) ?? verdict;
  }

  leaveBehind(claim: Claim): void {
    for (const member of this.members) member.leaveBehind?.(claim);
  }

  evict(key: string, id: string): Reply<Answer<boolean>> {
    return foundByMajority(this.members, (member) => member.evict(key, id));
  }

  force(key: string): Reply<Answer<boolean>> {
    return foundByMajority(this.members, (member) => member.force(key));
  }

  inspect(key: string): Reply<Answer<LockState>> {
    const decide = (heard: (Answer<LockState> | Failure)[], over: boolean): Answer<LockState> | undefined => {
      const states = having(heard, 'ok').map(({ value }) => value);
      return over && states.length >= this.majority ? answer(this.merged(states)) : undefined;
    };
    return vote(this.members, (member) => member.inspect(key), decide, now() + DEFAULT_WAIT);
  }

  private merged(states: LockState[]): LockState {
    const sightings = new Map<string, LockHolder[]>();
    for (const holder of states.flatMap((state) => state.holders)) {
      sightings.set(holder.id, [...(sightings.get(holder.id) ?? []), holder]);
    }
    const holders = [...sightings.values()]
      .filter((seen) => seen.length >= this.majority - (this.members.length - states.length))
      .map((seen) => ({
        ...this.lastOfMajority(seen, (one, other) => one.token - other.token),
        // A member that has missed an adoption still names the earlier holder.
        ...mostNamed(seen),
        // The lease lasts while a majority has it, whatever a member that is behind says.
        expiresIn: this.lastOfMajority(seen, (one, other) => other.expiresIn - one.expiresIn).expiresIn,
        forced: seen.some(({ forced }) => forced),
      }));
    return { holders, waiting: 0, waiters: [] };
  }

  async *keys(prefix: string): AsyncIterable<string> {
    const trouble = (): Error | undefined => this.lacksMajority((member) => member.problem());
    await pollUntil(() => !trouble(), GRACE);
    const problem = trouble();
    if (problem) throw problem;
    const seen = new Set<string>();
    const reachable = this.members.filter((member) => !member.problem());
    let spare = reachable.length - this.majority;
    for (const member of reachable) {
      try {
        for await (const key of member.keys(prefix)) {
          if (!seen.has(key)) yield key;
          seen.add(key);
        }
      } catch (error) {
        // Every lock is on some member of any majority.
        if (spare-- === 0) throw error;
      }
    }
  }

  /** The verdict if too few members can still have the lease. */
  private gone(heard: { status: string }[]): { status: 'gone' } | undefined {
    return isVeto(this.members, having(heard, 'gone')) ? { status: 'gone' } : undefined;
  }

  private lacksMajority(problemOf: (member: Member) => Error | undefined): Error | undefined {
    const problems = this.members.map(problemOf).filter(Boolean);
    if (!isVeto(this.members, problems)) return undefined;
    return new Error(`${problems.length} of ${this.members.length} servers cannot grant locks`, {
      cause: problems[0],
    });
  }

  private lastOfMajority<T>(all: T[], order: (one: T, other: T) => number): T {
    return all.toSorted(order).slice(0, this.majority).at(-1)!;
  }

  private standBack(key: string): void {
    if (this.yielding.has(key)) return;
    const pause = sleep(POLL_MAX).then(() => void this.yielding.delete(key));
    this.yielding.set(key, pause);
  }
}

function mostNamed(seen: LockHolder[]): Pick<LockHolder, 'owner' | 'label' | 'meta'> {
  const votes = ({ owner, label }: LockHolder): number =>
    seen.filter((other) => other.owner === owner && other.label === label).length;
  const [{ owner, label, meta }] = seen.toSorted((one, other) => votes(other) - votes(one));
  return { owner, label, meta };
}

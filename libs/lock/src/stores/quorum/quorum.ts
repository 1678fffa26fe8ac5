import type {
  Admission,
  Answer,
  Claim,
  Failure,
  Feature,
  Grant,
  LockHolder,
  LockState,
  Reply,
  Standing,
  StoreSession,
} from '../../core/store.js';
import { Alarm } from '../../core/timed.js';
import { Ballot, POLL_MAX } from './ballot.js';
import { fromMajority, having, majorityOf, noMajority, STRAGGLER_WAIT, vote } from './vote.js';

export interface Member extends StoreSession {
  /** The running server's identity, once known. */
  identity(): string | undefined;
}

/**
 * Redlock: a lock is held by whoever holds it on a majority of independent servers. The caller's lease
 * allows for elapsed time and drift, and each member's quiet period for a restart that lost its data.
 */
export class Quorum implements StoreSession {
  readonly lacks: readonly Feature[] = ['limit', 'rateLimit', 'runOnce'];
  private readonly majority: number;
  private readonly ballots = new WeakMap<Claim, Ballot>();
  /** Keys that others asked for while we held them. With no queue, we stand back so that they get a turn. */
  private readonly yielding = new Map<string, (() => void)[]>();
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
        else if (!this.problem()) new Alarm(resolve).in(STRAGGLER_WAIT);
      };
      for (const member of this.members) member.open().then(opened, reject);
    });
    const known = this.members.map((member) => member.identity()).filter(Boolean);
    if (new Set(known).size === known.length) return;
    throw new TypeError(
      'nestjs-locked: `quorum` names the same server twice; its members must be independent',
    );
  }

  close(): void {
    this.closed = true;
    for (const member of this.members) member.close();
  }

  problem(): Error | undefined {
    const problems = this.members.map((member) => member.problem()).filter(Boolean);
    if (this.members.length - problems.length >= this.majority) return undefined;
    return new Error(`${problems.length} of ${this.members.length} servers cannot grant locks`, {
      cause: problems[0],
    });
  }

  acquire(claim: Claim, queue: boolean, reply: Reply<Admission>): void {
    const held = queue && this.yielding.get(claim.key);
    if (held) return void held.push(() => this.acquire(claim, queue, reply));
    this.ballots.get(claim)?.withdraw();
    const ballot = new Ballot(this.members, claim, `${claim.id}/q${++this.serial}`, () => this.closed);
    this.ballots.set(claim, ballot);
    ballot.cast(reply);
  }

  renew(grant: Grant, ttl: number, reply: Reply<Standing>): void {
    const claim = Object.create(grant, { ttl: { value: ttl } }) as Claim;
    const missing: StoreSession[] = [];
    let places = 0;
    let verdict: Standing | Failure | undefined;
    const conclude: Reply<Standing> = (answer) => {
      if (!verdict) reply((verdict = answer));
    };
    const count = (): void => {
      if (++places >= this.majority) conclude({ status: 'ok' });
    };
    // A bare majority would not survive a failure, so take the places that have come free. They count at once,
    // since the lease has not ended yet. A lock that no member has any more is not made again.
    const widen = (): void => {
      if (places === 0 || verdict?.status === 'gone' || verdict?.status === 'forced') return;
      for (const member of missing.splice(0)) {
        member.acquire(claim, false, ({ status }) => status === 'granted' && count());
      }
    };
    vote<Standing>(
      this.members,
      (member, hear) =>
        member.renew(grant, ttl, (answer) => {
          if (answer.status === 'gone') missing.push(member);
          if (answer.status === 'ok') count();
          hear(answer);
          widen();
        }),
      (heard, over) => {
        if (having(heard, 'forced').length > 0) return { status: 'forced' };
        if (having(heard, 'gone').length > this.members.length - this.majority) return { status: 'gone' };
        return over ? noMajority(heard) : undefined;
      },
      conclude,
      Infinity,
    );
  }

  release(claim: Claim, reply: Reply<Standing>): void {
    const ballot = this.ballots.get(claim) ?? claim;
    fromMajority<Standing>(
      this.members,
      (member, hear) => member.release(ballot, hear),
      (answers) => {
        if (answers.some(({ contended }) => contended)) this.standBack(claim.key);
        return { status: answers.every(({ status }) => status === 'gone') ? 'gone' : 'ok' };
      },
      reply,
    );
  }

  evict(key: string, id: string, reply: Reply<Answer<boolean>>): void {
    fromMajority(this.members, (member, hear) => member.evict(key, id, hear), any, reply);
  }

  force(key: string, reply: Reply<Answer<boolean>>): void {
    fromMajority(this.members, (member, hear) => member.force(key, hear), any, reply);
  }

  inspect(key: string, reply: Reply<Answer<LockState>>): void {
    vote<Answer<LockState>>(
      this.members,
      (member, hear) => member.inspect(key, hear),
      (heard, over) => {
        if (!over) return undefined;
        const states = having(heard, 'ok');
        if (states.length < this.majority) return noMajority(heard);
        const votes = new Map<string, LockHolder[]>();
        for (const holder of states.flatMap(({ value }) => value.holders)) {
          votes.set(holder.id, [...(votes.get(holder.id) ?? []), holder]);
        }
        const holders = [...votes.values()]
          .filter((seen) => seen.length >= this.majority - (this.members.length - states.length))
          .map((seen) => ({
            ...this.lastOfMajority(seen, (one, other) => one.token - other.token),
            // The lease lasts while a majority has it, whatever a member that is behind says.
            expiresIn: this.lastOfMajority(seen, (one, other) => other.expiresIn - one.expiresIn).expiresIn,
          }));
        return { status: 'ok', value: { holders, waiting: 0 } };
      },
      reply,
    );
  }

  async *keys(prefix: string): AsyncIterable<string> {
    const problem = this.problem();
    if (problem) throw problem;
    const seen = new Set<string>();
    for (const member of this.members.filter((each) => !each.problem())) {
      for await (const key of member.keys(prefix)) if (seen.size < seen.add(key).size) yield key;
    }
  }

  rate(): never {
    throw new TypeError('A quorum keeps no rate limits');
  }

  turn(): never {
    throw new TypeError('A quorum keeps no run-once jobs');
  }

  private lastOfMajority<T>(all: T[], order: (one: T, other: T) => number): T {
    return all.toSorted(order).slice(0, this.majority).at(-1)!;
  }

  private standBack(key: string): void {
    if (this.yielding.has(key)) return;
    const held: (() => void)[] = [];
    this.yielding.set(key, held);
    new Alarm(() => {
      this.yielding.delete(key);
      for (const resume of held) resume();
    }).in(POLL_MAX);
  }
}

function any(answers: Answer<boolean>[]): Answer<boolean> {
  return { status: 'ok', value: answers.some(({ value }) => value) };
}

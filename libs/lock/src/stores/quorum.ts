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
} from '../core/store.js';
import { failure } from '../core/store.js';
import { Alarm, now } from '../core/timed.js';

export interface Member extends StoreSession {
  /** The running server's identity, once known. */
  identity(): string | undefined;
}

/** The longest that a waiter lets pass between tries. */
const POLL_MAX = 30;
/** How long stragglers get once a majority has answered without agreeing. */
const STRAGGLER_WAIT = 50;

type Heard<T> = (T | Failure)[];

function having<T extends { status: string }, S extends T['status']>(
  answers: T[],
  status: S,
): (T & { status: S })[] {
  return answers.filter((answer): answer is T & { status: S } => answer.status === status);
}

/**
 * Redlock: a lock is held by whoever holds it on a majority of independent servers. The caller's lease
 * allows for elapsed time and drift, and each member's quiet period for a restart that lost its data.
 */
export class Quorum implements StoreSession {
  readonly lacks: readonly Feature[] = ['limit', 'rateLimit', 'runOnce'];
  private readonly majority: number;
  /** Each try has an id of its own, so that the clean-up of one cannot undo the next. */
  private readonly ballots = new WeakMap<Claim, Claim>();
  /** Keys that others asked for while we held them. With no queue, we stand back so that they get a turn. */
  private readonly yielding = new Map<string, (() => void)[]>();
  private serial = 0;

  constructor(private readonly members: readonly Member[]) {
    this.majority = Math.floor(members.length / 2) + 1;
  }

  async open(): Promise<void> {
    try {
      await new Promise<void>((resolve, reject) => {
        let left = this.members.length;
        const opened = (): void => {
          if (--left === 0) resolve();
          else if (!this.problem()) new Alarm(resolve).in(STRAGGLER_WAIT);
        };
        for (const member of this.members) member.open().then(opened, reject);
      });
      const twice = this.duplicate();
      if (twice) throw twice;
    } catch (error) {
      this.close();
      throw error;
    }
  }

  close(): void {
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
    this.discard(claim);
    const { key, limit, ttl, fixed } = claim;
    const id = `${claim.id}/q${++this.serial}`;
    const ballot = { key, id, limit, ttl, fixed, active: claim.active };
    this.ballots.set(claim, ballot);
    const start = now();
    this.gather<Admission>(
      (member, hear) => member.acquire(ballot, false, hear),
      (heard, over) => {
        const grants = having(heard, 'granted');
        if (grants.length >= this.majority) {
          return { status: 'granted', id, token: Math.max(...grants.map(({ token }) => token)) };
        }
        const refusals = having(heard, 'busy');
        if (!over && refusals.length <= this.members.length - this.majority) return undefined;
        this.discard(claim);
        if (grants.length + refusals.length < this.majority) return this.failed(heard);
        // At random, so that callers who split the vote do not do so again.
        const retryIn = Math.max(POLL_MAX, 2 * (now() - start)) * (0.2 + 0.8 * Math.random());
        return {
          status: 'busy',
          retryAfter: Math.min(...refusals.map(({ retryAfter }) => retryAfter)),
          retryIn,
        };
      },
      reply,
    );
  }

  renew(grant: Grant, ttl: number, reply: Reply<Standing>): void {
    const claim = Object.create(grant, { ttl: { value: ttl } }) as Claim;
    const missing: Member[] = [];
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
    this.gather<Standing>(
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
        return over ? this.failed(heard) : undefined;
      },
      conclude,
      Infinity,
    );
  }

  release(claim: Claim, reply: Reply<Standing>): void {
    const ballot = this.ballots.get(claim) ?? claim;
    this.fromMajority<Standing>(
      (member, hear) => member.release(ballot, hear),
      (answers) => {
        if (answers.some(({ contended }) => contended)) this.standBack(claim.key);
        return { status: answers.every(({ status }) => status === 'gone') ? 'gone' : 'ok' };
      },
      reply,
    );
  }

  evict(key: string, id: string, reply: Reply<Answer<boolean>>): void {
    this.fromMajority((member, hear) => member.evict(key, id, hear), any, reply);
  }

  force(key: string, reply: Reply<Answer<boolean>>): void {
    this.fromMajority((member, hear) => member.force(key, hear), any, reply);
  }

  inspect(key: string, reply: Reply<Answer<LockState>>): void {
    this.gather<Answer<LockState>>(
      (member, hear) => member.inspect(key, hear),
      (heard, over) => {
        if (!over) return undefined;
        const states = having(heard, 'ok');
        if (states.length < this.majority) return this.failed(heard);
        const votes = new Map<string, LockHolder[]>();
        for (const holder of states.flatMap(({ value }) => value.holders)) {
          votes.set(holder.id, [...(votes.get(holder.id) ?? []), holder]);
        }
        const holders = [...votes.values()]
          .filter((seen) => seen.length >= this.majority - (this.members.length - states.length))
          .map((seen) =>
            seen
              .toSorted((one, other) => one.token - other.token)
              .slice(0, this.majority)
              .at(-1)!,
          );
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

  private duplicate(): Error | undefined {
    const known = this.members.map((member) => member.identity()).filter(Boolean);
    if (new Set(known).size === known.length) return undefined;
    return new TypeError(
      'nestjs-locked: `quorum` names the same server twice; its members must be independent',
    );
  }

  private discard(claim: Claim): void {
    const ballot = this.ballots.get(claim);
    if (!ballot) return;
    this.ballots.delete(claim);
    Object.assign(ballot, { active: false });
    for (const member of this.members) member.release(ballot, () => undefined);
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

  private failed(heard: { status: string }[]): Failure {
    const [first] = having(heard, 'unavailable') as Failure[];
    return failure(new Error('no majority of the servers agreed', { cause: first?.cause }), true);
  }

  private fromMajority<T extends { status: string }>(
    send: (member: Member, hear: Reply<T>) => void,
    combine: (answers: T[]) => T,
    reply: Reply<T>,
  ): void {
    const decide = (heard: Heard<T>, over: boolean): T | Failure | undefined => {
      const answers = heard.filter((answer): answer is T => answer.status !== 'unavailable');
      if (answers.length >= this.majority) return combine(answers);
      return over ? this.failed(heard) : undefined;
    };
    this.gather(send, decide, reply);
  }

  /** Asks every member, and replies as soon as `decide` can, which it must once the asking is `over`. */
  private gather<T extends { status: string }>(
    send: (member: Member, hear: Reply<T>) => void,
    decide: (heard: Heard<T>, over: boolean) => T | Failure | undefined,
    reply: Reply<T>,
    patience = STRAGGLER_WAIT,
  ): void {
    const heard: Heard<T> = [];
    let answers = 0;
    let decided = false;
    const attempt = (over: boolean): void => {
      const verdict = decide(heard, over);
      if (!verdict) return;
      decided = true;
      stragglers.sleep();
      reply(verdict);
    };
    const stragglers = new Alarm(() => attempt(true));
    const hear: Reply<T> = (answer) => {
      if (decided) return;
      heard.push(answer);
      if (answer.status !== 'unavailable') answers++;
      attempt(heard.length === this.members.length);
      if (!decided && answers >= this.majority) stragglers.wakeBy(now() + patience);
    };
    for (const member of this.members) send(member, hear);
  }
}

function any(answers: Answer<boolean>[]): Answer<boolean> {
  return { status: 'ok', value: answers.some(({ value }) => value) };
}

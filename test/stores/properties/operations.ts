import fc from 'fast-check';

export const CLIENTS = ['ann', 'bob', 'cyd'];
export const KEYS = ['one', 'two'];

const weighted = (...choices: [number, fc.Arbitrary<any>][]) =>
  fc.oneof(...choices.map(([weight, arbitrary]) => ({ weight, arbitrary })));
const of = (kind: string, more = {}) =>
  fc.record({ kind: fc.constant(kind), ...more }, { noNullPrototype: true });

const client = fc.nat(CLIENTS.length - 1);
const key = fc.constantFrom('one', 'one', 'one', 'two');
/** One is longer than a hand-over grants. */
const ttl = fc.constantFrom(1000, 1500, 3000, 12_000);
const limit = fc.constantFrom(1, 1, 2, 3, Infinity, Infinity);
/** Picks among what came before, counting back from the latest. */
const earlier = fc.nat(7);
const terms = {
  client,
  key,
  ttl,
  limit,
  fixed: fc.boolean(),
  queue: fc.constantFrom(true, true, true, false),
};

const lockOperation = weighted(
  [8, of('claim', { ...terms, oneOfSeveral: fc.boolean(), unopposed: fc.boolean() })],
  [3, of('resend', { earlier, queue: fc.boolean() })],
  [3, of('renew', { earlier, ttl })],
  [6, of('release', { earlier })],
  [1, of('evict', { client, earlier })],
  [1, of('force', { client, key })],
  [1, of('inspect', { client, key })],
);

const per = fc.constantFrom(100, 700);
const recipeOperation = weighted(
  [5, of('rate', { client, key, per, limit: fc.integer({ min: 1, max: 4 }) })],
  [
    3,
    of('turn', {
      client,
      key,
      per,
      age: fc.constantFrom(0, 0, 30),
      slack: fc.constantFrom(0, 10, 50),
      tick: fc.constantFrom(0, 0, 0, 1, 2, 3),
    }),
  ],
  [4, of('rate', { client, key, per, limit: fc.constant(100), cost: fc.constantFrom(0, 3, 16, 17, 40) })],
  [3, of('repeat', { earlier })],
  [2, of('confirm', { earlier })],
  [2, of('takeBack', { earlier })],
);

/** `edge` goes to the next moment at which something ends, or a millisecond to either side of it. */
const time = weighted(
  [1, of('pass', { span: fc.integer({ min: 1, max: 2000 }) })],
  [2, of('edge', { off: fc.constantFrom(0, -1, 1) })],
);
const batch = (operation) =>
  of('batch', { client, operations: fc.array(operation, { minLength: 2, maxLength: 6 }) });
const steps = (step, maxLength) => fc.array(step, { maxLength, size: 'max' });

export const lockSteps = steps(weighted([12, lockOperation], [4, batch(lockOperation)], [4, time]), 50);

export const recipeSteps = steps(
  weighted([12, recipeOperation], [2, batch(recipeOperation)], [5, time], [1, of('sweep')]),
  50,
);

/** A crowd is more than one script call may work through. */
export const roughSteps = steps(
  weighted(
    [10, lockOperation],
    [3, batch(lockOperation)],
    [6, time],
    [1, of('crowd', terms)],
    [1, of('sweep')],
  ),
  30,
);

// Sequences that chance seldom finds.
const job = { kind: 'turn', client: 0, key: 'one', per: 100, slack: 10, tick: 0 };
export const alwaysEarly = [job, { kind: 'pass', span: 90 }, job, { kind: 'pass', span: 90 }, job];

const readers = {
  kind: 'crowd',
  client: 0,
  key: 'one',
  ttl: 1000,
  limit: Infinity,
  fixed: false,
  queue: true,
};
/** Every reader's lease ends, and one is released at or near the place where the script's walk pauses. */
export const releasesInMidWalk = [32, 33, 34].map((earlier) => [
  readers,
  { kind: 'pass', span: 1500 },
  { kind: 'release', earlier },
]);

export interface Call {
  client: number;
  method: string;
  key: string;
  id?: string;
  args: any[];
}

/** Turns generated operations into calls on a session, and remembers what later ones refer to. */
export class Caller {
  readonly claims = new Map<string, any>();
  private readonly requests: Call[] = [];
  private edges: number[] = [];

  constructor(public time: number) {}

  /** The time to which a `pass` or an `edge` leads. */
  destination({ kind, span, off }: any): number {
    this.edges = this.edges.filter((edge) => edge > this.time + 1);
    // The next step comes a millisecond later.
    return kind === 'pass' ? this.time + span : Math.min(...this.edges, this.time + 5000) + off - 1;
  }

  expect(...edges: number[]) {
    this.edges.push(...edges);
  }

  /** The calls of one step, in the order in which a session sends them: what takes nothing goes first. */
  calls(step: any): Call[] {
    if (step.kind === 'crowd')
      return Array.from({ length: 130 }, () => this.call({ ...step, kind: 'claim' }));
    const operations =
      step.kind === 'batch' ? step.operations.map((each) => ({ ...each, client: step.client })) : [step];
    const calls: Call[] = operations.map((each) => this.call(each, step.kind === 'batch')).filter(Boolean);
    const takes = ({ method }: Call) => Number(['acquire', 'rate', 'turn'].includes(method));
    return calls.sort((one, other) => takes(one) - takes(other));
  }

  resend(id: string, queue: boolean): Call {
    const claim = this.claims.get(id);
    claim.mayHaveQueued ||= queue;
    return { client: claim.client, method: 'acquire', key: claim.key, id, args: [claim, queue] };
  }

  /** Within a batch, only the client's own claims and requests can be meant. */
  private call(operation: any, own = false): Call | undefined {
    const {
      kind,
      client,
      key,
      earlier,
      limit,
      ttl,
      fixed,
      unopposed,
      per,
      slack,
      tick,
      cost = 1,
      age = 0,
    } = operation;
    const pick = (all: any[]) => {
      // Finding one claim of several takes further requests, so that eviction has no fixed place in a batch.
      const fits = (each) => (kind === 'evict' ? !each.id.includes('/') : each.client === client);
      const eligible = all.filter((each) => !own || fits(each));
      return eligible.at(-1 - (earlier % eligible.length));
    };
    if (kind === 'claim') {
      const id = `${CLIENTS[client]}.${this.claims.size}${operation.oneOfSeveral ? '/2' : ''}`;
      this.claims.set(id, { client, key, id, limit, ttl, fixed, unopposed, active: true, token: 1 });
      return this.resend(id, operation.queue);
    }
    if (kind === 'force' || kind === 'inspect') return { client, method: kind, key, args: [key] };
    if (kind === 'rate' || kind === 'turn') {
      const id = `call.${this.requests.length}`;
      this.expect(this.time + per, this.time + per - (slack ?? 0), this.time + per + (slack ?? 0));
      this.requests.push({
        client,
        method: kind,
        key,
        id,
        args: [{ key, id, limit, per, slack, tick, cost, age }],
      });
      return this.requests.at(-1);
    }
    if (kind === 'repeat') return pick(this.requests);
    if (kind === 'confirm') {
      const call = pick(this.requests.filter(({ method }) => method === 'turn'));
      return call && { ...call, method: 'confirm', args: [call.key, call.id] };
    }
    if (kind === 'takeBack') {
      const call = pick(this.requests);
      if (call?.method === 'turn') return { ...call, method: 'giveBack', args: [call.key, call.id] };
      return call && { ...call, method: 'uncount' };
    }

    const claim = pick([...this.claims.values()]);
    if (!claim) return undefined;
    if (kind === 'resend') return this.resend(claim.id, operation.queue);
    const target = { key: claim.key, id: claim.id, method: kind };
    if (kind === 'evict') return { ...target, client, args: [claim.key, claim.id.split('/')[0]] };
    // Renewing fixes a lease that is not yet fixed with the sender's token, which these claims do not know.
    const renewed = claim.mayHaveQueued ? { ...claim, fixed: false } : claim;
    return { ...target, client: claim.client, args: kind === 'renew' ? [renewed, ttl] : [claim] };
  }
}

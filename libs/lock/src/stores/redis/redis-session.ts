import { describe } from '../../core/log.js';
import type {
  Admission,
  Answer,
  Claim,
  Feature,
  Grant,
  LockHolder,
  LockState,
  RateLimitResult,
  RateRequest,
  Reply,
  Standing,
  StoreHost,
  StoreSession,
  TurnRequest,
} from '../../core/store.js';
import { failure, publicId } from '../../core/store.js';
import { Alarm, detached, now, until } from '../../core/timed.js';
import { type Context, type Operation, SetupError } from './context.js';
import { Names } from './names.js';
import * as read from './operations.js';
import { Request } from './operations.js';
import { LOCKS } from './scripts/locks.js';
import { RECIPES } from './scripts/recipes.js';
import { scan } from './sweep.js';
import type { Target } from './target.js';
import type { Topology } from './topology.js';

const START_LIMIT = 5000;
const WATCH_EVERY = 500;

export interface RedisSettings {
  readonly prefix: string;
  readonly allowEviction: boolean;
  /** What the log calls it. */
  readonly name: string;
}

/** Locks on one Redis: a single server, a primary under Sentinel, or a Cluster. */
export class RedisSession implements StoreSession, Context {
  readonly lacks: readonly Feature[] = [];
  readonly names: Names;
  readonly allowEviction: boolean;
  private topology: Topology | undefined;
  private readonly watch = new Alarm(() => this.report());
  private troubled = false;
  private reported: Error | undefined;
  private closed = false;

  constructor(
    readonly host: StoreHost,
    private readonly target: Target,
    private readonly settings: RedisSettings,
  ) {
    this.names = new Names(target.keyPrefix + settings.prefix);
    this.allowEviction = settings.allowEviction;
  }

  async open(): Promise<void> {
    const topology = (this.topology = detached(() => this.target.connect(this)));
    const end = now() + START_LIMIT;
    const fault = (): Error | undefined => this.problems().find((problem) => problem instanceof SetupError);
    const settled = (): boolean =>
      !topology.gap() &&
      topology.servers().every((server) => server.ready || now() + server.quietFor() > end);
    await until(() => this.closed || fault() !== undefined || settled(), START_LIMIT);
    if (this.closed) return;
    const error = fault();
    this.troubled = true;
    // A quorum may have started without this member, and its fault must then reach the log.
    this.watch.in(WATCH_EVERY);
    if (error) throw error;
    this.report();
  }

  close(): void {
    this.closed = true;
    this.watch.sleep();
    this.topology?.close();
  }

  problem(): Error | undefined {
    return this.problems()[0];
  }

  identity(): string | undefined {
    return this.topology?.servers()[0]?.identity;
  }

  submit(operation: Operation): void {
    const server = this.topology?.route(operation.key);
    if (server) server.submit(operation);
    else
      new Alarm(() =>
        operation.fail(failure(this.problem() ?? new Error('its slot has no primary'), false)),
      ).in(25);
  }

  acquire(claim: Claim, queue: boolean, reply: Reply<Admission>): void {
    const what = `acquire ${read.terms(claim, claim.ttl)} ${queue ? 1 : 0}`;
    this.submit(
      new Request(LOCKS, this.names.lock(claim.key), what, claim.id, read.admission, reply, true, claim),
    );
  }

  renew(grant: Grant, ttl: number, reply: Reply<Standing>): void {
    const what = `renew ${read.terms(grant, ttl)} ${grant.token}`;
    this.submit(
      new Request(LOCKS, this.names.lock(grant.key), what, grant.id, read.renewal, reply, false, grant),
    );
  }

  release({ key, id, unopposed = false }: Claim, reply: Reply<Standing>): void {
    const request = new Request(LOCKS, this.names.lock(key), 'release', id, read.standing, reply);
    request.plain = unopposed;
    this.submit(request);
  }

  evict(key: string, id: string, reply: Reply<Answer<boolean>>): void {
    const exactly = (claimId: string, then: Reply<Answer<boolean>>): void =>
      this.submit(new Request(LOCKS, this.names.lock(key), 'evict', claimId, read.found, then));
    exactly(id, (answer) => {
      if (answer.status !== 'ok' || answer.value) return reply(answer);
      this.holders(key, (state) => {
        if (state.status !== 'ok') return reply(state);
        const holder = state.holders.find((each) => each.id.startsWith(`${id}/`));
        if (holder) exactly(holder.id, reply);
        else reply(answer);
      });
    });
  }

  force(key: string, reply: Reply<Answer<boolean>>): void {
    this.submit(new Request(LOCKS, this.names.lock(key), 'force', '', read.found, reply));
  }

  inspect(key: string, reply: Reply<Answer<LockState>>): void {
    this.holders(key, (state) => {
      if (state.status !== 'ok') return reply(state);
      const holders = state.holders.map((holder) => ({ ...holder, id: publicId(holder.id) }));
      reply({ status: 'ok', value: { holders, waiting: state.waiting } });
    });
  }

  async *keys(prefix: string): AsyncIterable<string> {
    const gap = this.topology?.gap();
    if (gap) throw gap;
    // SCAN may give a name twice.
    const seen = new Set<string>();
    for (const { connection } of this.topology?.servers() ?? []) {
      for await (const page of scan(connection, this.names.pattern(prefix), 'TYPE', 'hash')) {
        for (const key of page.map((name) => this.names.keyOf(name))) {
          if (key?.startsWith(prefix) && seen.size < seen.add(key).size) yield key;
        }
      }
    }
  }

  rate({ key, id, limit, per }: RateRequest, reply: Reply<Answer<RateLimitResult>>): void {
    const what = `rate ${per} ${limit} 0`;
    this.submit(new Request(RECIPES, this.names.rate(key, per), what, id, read.rateVerdict, reply, true));
  }

  turn({ key, id, per, slack, tick }: TurnRequest, reply: Reply<Answer<boolean>>): void {
    const what = `turn ${per} ${slack} ${tick}`;
    this.submit(new Request(RECIPES, this.names.once(key), what, id, read.turnVerdict, reply, true));
  }

  /** A page at a time, so that a key with thousands of readers does not hold Redis up. */
  private holders(key: string, reply: Reply<read.Page>, from = '', holders: LockHolder[] = []): void {
    const hear: Reply<read.Page> = (page) => {
      if (page.status !== 'ok') return reply(page);
      holders.push(...page.holders);
      if (page.next) this.holders(key, reply, page.next, holders);
      else reply({ ...page, holders });
    };
    this.submit(new Request(LOCKS, this.names.lock(key), 'inspect', from, read.page, hear));
  }

  private problems(): Error[] {
    if (!this.topology) return [new Error('not connected yet')];
    const all = [this.topology.gap(), ...this.topology.servers().map((server) => server.problem())];
    return all.filter((problem) => problem !== undefined);
  }

  /** Logs trouble that was there at two looks running, and its end. A blip goes unsaid. */
  private report(): void {
    const problem = this.problem();
    const { name } = this.settings;
    const fault = problem instanceof SetupError;
    if (problem && this.troubled && (!this.reported || (fault && !(this.reported instanceof SetupError)))) {
      this.reported = problem;
      this.host.log.write(
        'error',
        `${name} ${fault ? 'fault' : 'down'}`,
        `${name} is unavailable for locks: ${describe(problem)}`,
      );
    } else if (!problem && this.reported) {
      this.reported = undefined;
      this.host.log.write('log', `${name} up`, `${name} is back, and grants locks again`);
    }
    this.troubled = problem !== undefined;
    this.watch.in(WATCH_EVERY);
  }
}

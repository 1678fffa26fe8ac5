import { detached, now, orAfter, pollUntil, sleep } from '../../core/time/clock.js';
import type {
  Admission,
  Answer,
  CallDeadline,
  Claim,
  Grant,
  Granted,
  Instance,
  LockHolder,
  LockState,
} from '../../core/contract/store.js';
import {
  answer,
  failure,
  publicId,
  type Reply,
  type ClaimStatus,
  type Store,
} from '../../core/contract/store.js';
import { DEFAULT_WAIT, GRACE, OUT_OF_TOUCH, RESAVE_FOR, RETRY_SOON } from '../../core/time/time-limits.js';
import { scanPage } from './cleanup/leftover-scan.js';
import * as operations from './features/lock-operations.js';
import { Monitor } from './monitor.js';
import { Names } from './names.js';
import { type Context, type Operation, Pending, type RedisSettings } from './batching/operation.js';
import { RedisJobs } from './features/redis-jobs.js';
import { RedisRates } from './features/redis-rates.js';
import { RedisResults } from './features/redis-results.js';
import { putBack, type PutRecordBack } from './recovery/put-back.js';
import { QUIET } from './server.js';
import { SetupError } from './setup-error.js';
import { Sweeper } from './cleanup/sweeper.js';
import type { Connection } from './connection/connection.js';
import type { Target } from './connection/target.js';
import type { Topology } from './topology/topology.js';

const NOT_CONNECTED = new Error('not connected yet');

/** Locks on one Redis: a single server, a primary under Sentinel, or a Cluster. */
export class RedisStore implements Store, Context {
  readonly names: Names;
  readonly recipes = {
    rates: new RedisRates(this, (pattern) => this.scan(pattern, 'zset')),
    jobs: new RedisJobs(this, (pattern) => this.scan(pattern)),
  };
  readonly results = new RedisResults(
    this,
    (name) => this.topology?.route(name)?.replicaCheck,
    (pattern) => this.scanResults(pattern),
  );
  starting = true;
  private readonly monitor: Monitor;
  private readonly sweeper = new Sweeper(this, () => this.servers().some(({ expires }) => !expires));
  private topology: Topology | undefined;
  private closed = false;

  constructor(
    readonly instance: Instance,
    private readonly target: Target,
    readonly settings: RedisSettings,
  ) {
    this.names = new Names(target.keyPrefix + settings.prefix);
    this.monitor = new Monitor(settings.name, instance, () => this.problem());
  }

  async open(): Promise<void> {
    const topology = (this.topology = detached(() => this.target.connect(this)));
    const fault = (): Error | undefined => this.problems().find((problem) => problem instanceof SetupError);
    const settled = (): boolean => !topology.gap() && topology.servers().every(({ ready }) => ready);
    await pollUntil(() => this.closed || fault() !== undefined || settled(), DEFAULT_WAIT);
    this.starting = false;
    if (this.closed) return;
    // A quorum can start although this member throws, and the monitor must then log its fault.
    this.monitor.lookSoon();
    const error = fault();
    if (error) throw error;
    this.monitor.ring();
    if (this.settings.role !== 'observer') void detached(() => this.sweeper.run());
  }

  async close(): Promise<void> {
    this.closed = true;
    this.monitor.stop();
    // An instance that leaves a lease behind stays on the roster, so that a quiet period still waits for that lease.
    const [lease] = this.instance.leases();
    // Staying on the roster also makes the others scan for keys that did not reach the index.
    const indexed = await this.sweeper.close();
    await this.topology?.close(lease === undefined && indexed);
  }

  /** Why some lock cannot be granted at this moment. */
  problem(): Error | undefined {
    return this.problems()[0];
  }

  outage(): Error | undefined {
    return this.monitor.outage();
  }

  identity(): string | undefined {
    return this.servers()[0]?.identity;
  }

  submit<T>(operation: Operation<T>, deadline?: CallDeadline): Reply<T> {
    const send = (resolve: (answer: never) => void): void => {
      const server = this.topology?.route(operation.key);
      const pending = new Pending(operation, resolve as Pending['resolve']);
      if (server) server.submit(pending);
      else
        void sleep(RETRY_SOON).then(() => pending.resolve(failure(this.problem() ?? NOT_CONNECTED, false)));
    };
    return deadline ? deadline.promise(send) : new Promise(send);
  }

  async restoreRecords(to: Connection, flushed: boolean): Promise<void> {
    const giveUpAt = now() + RESAVE_FOR;
    const putRecordBack: PutRecordBack = async (name, wanted, send) => {
      const sending = putBack(() => !this.closed && now() < giveUpAt && wanted(), send);
      // Other shards get their records too, since a slot may just have moved. But a dead one must not hold this one up.
      if (this.topology?.route(name)?.connection === to) await sending;
    };
    await Promise.all([this.recipes.jobs, this.results].map((each) => each.restore(flushed, putRecordBack)));
  }

  hearForgotten(message: string): void {
    this.results.hearForgotten(message);
  }

  sweepLater(name: string, span: number): boolean {
    return this.sweeper.note(name, span);
  }

  acquire(claim: Claim, queue: boolean, expiresAt: number, deadline?: CallDeadline): Reply<Admission> {
    return this.submit(operations.acquire(this.names.lock(claim.key), claim, queue, expiresAt), deadline);
  }

  adopt(claim: Claim, expiresAt: number): Reply<Granted | { status: 'gone' }> {
    const name = this.names.lock(claim.key);
    const adopt = (fixedId: string): Reply<Granted | { status: 'gone' }> =>
      this.submit(operations.adopt(name, claim, fixedId, expiresAt));
    return this.byPublicId(claim.key, publicId(claim.id), adopt, ({ status }) => status === 'gone');
  }

  renew(grant: Grant, span: number, exact: boolean): Reply<ClaimStatus> {
    return this.submit(operations.renew(this.names.lock(grant.key), grant, span, exact));
  }

  release(claim: Claim, deadline?: CallDeadline): Reply<ClaimStatus> {
    return this.submit(operations.release(this.names.lock(claim.key), claim), deadline);
  }

  onOneServer(key: string): boolean {
    return this.topology?.route(this.names.lock(key))?.sharded === false;
  }

  leaveBehind({ key, ttl }: Claim): void {
    const name = this.names.lock(key);
    if (!this.topology?.route(name)?.expires) this.sweeper.note(name, Math.min(ttl, OUT_OF_TOUCH));
  }

  evict(key: string, id: string): Reply<Answer<boolean>> {
    const evict = (claimId: string): Reply<Answer<boolean>> =>
      this.submit(operations.evict(this.names.lock(key), claimId));
    return this.byPublicId(key, id, evict, (reply) => reply.status === 'ok' && !reply.value);
  }

  force(key: string): Reply<Answer<boolean>> {
    return this.submit(operations.force(this.names.lock(key)));
  }

  async inspect(key: string): Reply<Answer<LockState>> {
    const state = await this.claimsOn(key);
    if (state.status !== 'ok') return state;
    const shown = <T extends { id: string }>(claim: T): T => ({ ...claim, id: publicId(claim.id) });
    return answer({
      holders: state.holders.map(shown),
      waiting: state.waiting,
      waiters: state.waiters.map(shown),
    });
  }

  async *keys(prefix: string): AsyncIterable<string> {
    for await (const name of this.scan(this.names.pattern(prefix))) {
      const key = this.names.keyOf(name);
      if (key?.startsWith(prefix)) yield key;
    }
  }

  /** The names of the hashes that match, each once. */
  private async *scan(pattern: string, type = 'hash'): AsyncIterable<string> {
    const seen = new Set<string>();
    for await (const name of this.scanType(pattern, type)) {
      if (!seen.has(name)) yield name;
      seen.add(name);
    }
  }

  /** In a quiet period it would miss the results that have yet to be put back. An operator is told at once. */
  private async *scanResults(pattern: string): AsyncIterable<string> {
    const quiet = (): boolean => this.servers().some(({ membership }) => membership.incomplete);
    await pollUntil(() => !quiet(), this.settings.role === 'observer' ? 0 : DEFAULT_WAIT);
    if (quiet()) throw QUIET;
    yield* this.scanType(pattern, 'string');
  }

  /** SCAN may give a name twice. */
  private async *scanType(pattern: string, type: string): AsyncIterable<string> {
    const unreachable = (): Error | undefined =>
      this.topology?.gap() ??
      this.servers()
        .map(({ connection }) => connection.problem())
        .find(Boolean);
    await pollUntil(() => !unreachable(), GRACE);
    const problem = unreachable();
    if (problem) throw problem;
    for (const { connection } of this.servers()) {
      let cursor = '0';
      do {
        const page = await orAfter(
          scanPage(connection, cursor, pattern, 'TYPE', type),
          DEFAULT_WAIT,
          undefined,
        );
        if (!page) throw new Error('Redis did not answer in time');
        cursor = page[0];
        yield* page[1];
      } while (cursor !== '0');
    }
  }

  /** Acts on the claim with this id. If that is `missing`, acts on the holder whose id is this one and a `/…` suffix. */
  private async byPublicId<T>(
    key: string,
    id: string,
    act: (claimId: string) => Reply<T>,
    missing: (reply: Awaited<Reply<T>>) => boolean,
  ): Reply<T> {
    const reply = await act(id);
    if (!missing(reply)) return reply;
    const state = await this.claimsOn(key);
    if (state.status !== 'ok') return state;
    const holder = state.holders.find((each) => each.id.startsWith(`${id}/`));
    return holder ? act(holder.id) : reply;
  }

  /** A page at a time, so that a key with thousands of readers does not hold Redis up. */
  private async claimsOn(key: string): Reply<operations.Page> {
    const holders: LockHolder[] = [];
    for (let from = ''; ;) {
      const page = await this.submit(operations.inspect(this.names.lock(key), from));
      if (page.status !== 'ok') return page;
      holders.push(...page.holders);
      if (!page.next) return { ...page, holders };
      from = page.next;
    }
  }

  servers(): ReturnType<Topology['servers']> {
    return this.topology?.servers() ?? [];
  }

  private problems(): Error[] {
    if (!this.topology) return [NOT_CONNECTED];
    const all = [this.topology.gap(), ...this.servers().map((server) => server.problem())];
    return all.filter((problem) => problem !== undefined);
  }
}

import { now, pollUntil } from '../../core/clock.js';
import { type Failure, failure } from '../../core/store.js';
import {
  GRACE,
  HEARTBEAT_GOOD_FOR,
  OUT_OF_TOUCH,
  POLL,
  REPLID_GOOD_FOR,
  REPLICA_WAIT,
  RETRY_LATER,
} from '../../core/time-limits.js';
import type { Header } from './batching/batch.js';
import type { BatchServer, Verdict } from './batching/batch-server.js';
import { Batcher } from './batching/batcher.js';
import type { Connection, Endpoint } from './connection/connection.js';
import { Membership } from './recovery/membership.js';
import type { Context, Operation, Pending } from './batching/operation.js';
import type { Placement } from './topology/placement.js';
import { partOfCluster, readInfo } from './connection/probe.js';
import { ReplicaCheck } from './features/replica-check.js';
import { JOBS } from './scripts/jobs.js';
import { LOCKS } from './scripts/locks.js';
import { BatchState, Mode, type Script } from './scripts/script.js';
import { type Seal, Seals } from './recovery/seals.js';
import { Trust } from './topology/trust.js';

export const QUIET = new Error(
  'Redis started or lost data just now, and grants nothing until earlier leases are accounted for',
);

const UNPROVEN = new Error('a replica has not confirmed that it knows of this instance and its lease');

/** One primary: what may be sent to it, and which of its replies may be believed. */
export class Server implements BatchServer {
  readonly address: string;
  readonly connection: Connection;
  readonly seals: Seals;
  private readonly trust: Trust;
  private readonly membership: Membership;
  private readonly batcher: Batcher;
  private readonly replicaCheck: ReplicaCheck;
  /** By the server's clock. */
  private checkedUntil = 0;
  private holds = 0;
  private justVouched = false;

  constructor(
    private readonly context: Context,
    endpoint: Endpoint,
    readonly placement: Placement,
  ) {
    this.address = endpoint.path ?? `${endpoint.host}:${endpoint.port}`;
    this.trust = new Trust(placement.witnesses?.ask);
    this.replicaCheck = new ReplicaCheck(endpoint);
    this.batcher = new Batcher(context, this);
    this.membership = new Membership(context, endpoint, placement, this.trust, {
      ready: () => this.batcher.flush(),
      hold: (until) => this.hold(until),
    });
    this.connection = this.membership.connection;
    this.seals = new Seals(context.names, this.connection);
  }

  get listening(): boolean {
    return this.membership.subscriber?.since !== Infinity && !this.membership.mute;
  }

  get sharded(): boolean {
    return this.membership.abilities?.sharded ?? true;
  }

  get expires(): boolean {
    return this.membership.eviction.expires;
  }

  /** Start-up has nothing more to wait for here. */
  get ready(): boolean {
    const { subscriber, proof } = this.membership;
    return subscriber?.settled !== false && proof.longest > 0 && !this.obstacle() && !this.problem();
  }

  /** Whether an instance of release 0.1.0 may be using it too. */
  get besideLegacy(): boolean {
    return this.membership.state?.legacy ?? true;
  }

  get identity(): string | undefined {
    const { abilities, state } = this.membership;
    return abilities?.sign === 'info-in-script' ? state?.epoch.run : state?.epoch.id;
  }

  submit(pending: Pending): void {
    this.batcher.add(pending);
  }

  /** Enough witnesses, asked at that time or later, have named it the primary. */
  vouch(askedAt: number): void {
    const first = !this.trust.everGiven;
    if (!this.trust.vouch(askedAt)) return;
    if (first) this.membership.heartbeatNow();
    // In a process that is blocked for long, their word is never fresher than it is now.
    this.justVouched = true;
    this.batcher.flush();
    this.justVouched = false;
  }

  /** Asks nothing new of it until `until` settles. */
  hold(until: Promise<unknown>): void {
    this.holds++;
    void until.finally(() => {
      this.holds--;
      this.batcher.flush();
    });
  }

  /** Whether a heartbeat that is sent now finds it granting, so that every holder has put back what it lost. */
  async isGranting(): Promise<boolean> {
    const { membership } = this;
    const askedAt = now();
    const answered = (): boolean => (membership.state?.sentAt ?? 0) >= askedAt;
    membership.heartbeatNow();
    await pollUntil(() => (answered() && !membership.quiet) || membership.problem() !== undefined, GRACE / 2);
    return answered() && !membership.quiet;
  }

  /** Whether a replica has the result of that run, if it has one. One that the witnesses know may have been cut off. */
  replicated(name: string, runId: string): Promise<boolean> {
    const attached = this.membership.info?.connected_slaves;
    const replicas =
      this.placement.witnesses?.replicas() || (attached === undefined ? undefined : Number(attached));
    return this.replicaCheck.confirm(name, runId, replicas);
  }

  /** Makes it quiet until every instance has put its leases on it. */
  startQuietPeriod(): void {
    this.membership.heartbeats.mustBegin = true;
    this.doubt();
  }

  /** Why no lock can be granted now. */
  problem(): Error | undefined {
    const { membership } = this;
    const unvouched = this.trust.lapsed ? this.unvouched() : undefined;
    return (
      membership.problem() ??
      unvouched ??
      membership.eviction.unsafe ??
      (membership.quiet ? QUIET : undefined)
    );
  }

  async close(leave: boolean): Promise<void> {
    await this.membership.close(leave);
    this.replicaCheck.close();
    this.trust.close();
    this.batcher.close();
  }

  accepts(): 'all' | 'upkeep' | 'none' {
    const { known, state } = this.membership;
    if (!known) return 'none';
    // Others must know of this instance, and of its longest lease, before it relies on their waiting for it.
    const unheard = state && state.announced < this.context.instance.longestLease();
    if (unheard || (state && now() - this.membership.heartbeats.askedAt > HEARTBEAT_GOOD_FOR)) {
      this.membership.heartbeatNow();
      return 'none';
    }
    if (this.holds > 0) return 'upkeep';
    if (this.justVouched || this.trust.covers(now())) return 'all';
    this.trust.refresh();
    return 'upkeep';
  }

  refusal({ expiresAt, lease = 0 }: Operation): Failure | undefined {
    const { eviction, proof } = this.membership;
    if (eviction.unsafe && expiresAt !== undefined) return failure(eviction.unsafe, false, RETRY_LATER);
    return Math.min(lease, OUT_OF_TOUCH) > proof.longest ? failure(UNPROVEN, false, POLL) : undefined;
  }

  obstacle(): Error | undefined {
    return (
      this.membership.problem() ??
      (this.trust.covers(now()) && this.holds === 0 ? undefined : this.unvouched())
    );
  }

  sealOf({ key, script }: Operation): Seal | undefined {
    const { state, abilities } = this.membership;
    // Nothing else is put back after a flush, so nothing else has to wait for that.
    if (!state || !abilities?.hidesShards || (script !== LOCKS && script !== JOBS)) return undefined;
    return { key: this.seals.nameFor(key), epochId: state.epoch.id, record: state.record };
  }

  header(sentAt: number, expiresAt: number, seal: Seal | undefined): Header {
    const { instance } = this.context;
    const { state, abilities, info, offset, channel, heartbeats } = this.membership;
    const awaited = state?.awaited && !state.epoch.overtaken && heartbeats.restored !== state.epoch.id;
    // After this the quiet period may have ended without us, and a lease must no longer be put back.
    const awaitedUntil = awaited ? state.epoch.overlapUntil + state.announced : 0;
    const restoring = sentAt + offset < awaitedUntil;
    const mode = restoring ? Mode.Restoring : this.mode(sentAt + offset);
    return {
      sentAt,
      notAfter: Math.min(expiresAt + offset, restoring ? awaitedUntil : Infinity),
      checkedUntil: this.checkedUntil,
      replid: (state && abilities?.sign === 'info-in-script' && info?.master_replid?.slice(0, 12)) || '',
      check: state && !this.sharded ? { key: state.record, epochId: state.epoch.id } : seal,
      sender: `${this.expires ? 'e' : 'p'}${mode} ${instance.id} ${instance.owner} ${channel}`,
    };
  }

  namedScript(plain: Script): Script | undefined {
    return this.membership.recognizer?.namedScript(plain);
  }

  confirm(sentAt: number): Promise<Verdict> | undefined {
    const checks = this.checksBehind();
    if (!this.trust.covers(sentAt))
      checks.push(this.trust.confirm(sentAt).then((yes) => yes || this.unvouched()));
    if (checks.length === 0) return undefined;
    return Promise.all(checks).then(
      (verdicts) => verdicts.find((verdict) => verdict !== true) ?? true,
      (error: Error) => error,
    );
  }

  answered(sentAt: number, time: number, batchState: number): void {
    const { membership } = this;
    // The smallest estimate is the truest, unless the clock has jumped.
    if (batchState === BatchState.Late || time - sentAt < membership.offset)
      membership.offset = time - sentAt;
    if (batchState === BatchState.Checked) this.checkedUntil = time + REPLID_GOOD_FOR;
  }

  receive(news: string): void {
    this.membership.subscriber?.receive(news);
  }

  doubt(lostScript?: Script): void {
    this.membership.doubt(lostScript);
  }

  startOver(cause: Error): void {
    this.membership.startOver(cause);
  }

  redirect(pending: Pending, error: Error): void {
    const { cluster } = this.placement;
    // The key may be missing here only because it was lost, and the shard that takes the slot would not know.
    const hazardous = this.membership.quiet && pending.operation.expiresAt !== undefined;
    if (!cluster) pending.resolve(failure(partOfCluster(), false, RETRY_LATER));
    else if (hazardous && error.message.startsWith('ASK')) pending.resolve(this.quietFailure());
    else cluster.redirect(pending, error);
  }

  quietFailure(): Failure {
    const retryAfter = Math.max(this.membership.quietFor(), 1);
    return { ...failure(QUIET, true, POLL), retryAfter, startingUp: this.context.starting };
  }

  overlapFor(): number {
    const { quiet, state, offset } = this.membership;
    const { overlapUntil = 0, since = 0 } = state?.epoch ?? {};
    return quiet && overlapUntil > since ? overlapUntil - offset - now() : 0;
  }

  /** What the script could not check for itself follows it on the same connection. */
  private checksBehind(): Promise<Verdict>[] {
    const { connection, membership } = this;
    const { state, abilities, info } = membership;
    const checks: Promise<Verdict>[] = [];
    if (!state || !abilities) return checks;
    if (abilities.sharded) {
      const onRecord = connection.call('hget', [state.record, 'id']).then(
        (id) => id === state.epoch.id,
        (error: Error) => !membership.hasMoved(state.record, error) && error,
      );
      checks.push(onRecord);
    }
    if (abilities.sign === 'info-behind') {
      checks.push(
        readInfo(connection, 'replication').then((now) => now?.master_replid === info?.master_replid),
      );
    } else if (abilities.sign === 'replica') {
      const acknowledged = connection.call('wait', [1, REPLICA_WAIT], REPLICA_WAIT);
      checks.push(acknowledged.then((count) => count !== 0 || new Error('no replica confirmed the write')));
    }
    return checks;
  }

  private mode(serverTime: number): string {
    const { role } = this.context.settings;
    const { quiet, state } = this.membership;
    if (role === 'observer') return Mode.Looking;
    if (quiet) return Mode.Quiet;
    // On a quorum, release 0.1.0 would take a claim that is still being voted on for one that has ended.
    const mayHaveStrays = state?.epoch.inherited && !(role === 'member' && state.legacy);
    return mayHaveStrays && serverTime < state.epoch.since + 2 * state.longest ? Mode.Recovered : Mode.Open;
  }

  private unvouched(): Error {
    return new Error(`nobody confirms that ${this.address} is still the primary`);
  }
}

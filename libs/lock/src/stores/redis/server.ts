import { now, orAfter, pollUntil } from '../../core/clock.js';
import { type Failure, failure } from '../../core/store.js';
import {
  GRACE,
  HEARTBEAT_GOOD_FOR,
  HEARTBEAT_WHILE_QUIET,
  OUT_OF_TOUCH,
  POLL,
  QUIET_MIN,
  RETRY_LATER,
} from '../../core/time-limits.js';
import type { Header } from './batching/batch.js';
import type { BatchServer, Verdict } from './batching/batch-server.js';
import { Batcher } from './batching/batcher.js';
import type { Context, Operation, Pending } from './batching/operation.js';
import type { Connection, Endpoint } from './connection/connection.js';
import { partOfCluster } from './connection/probe.js';
import { ReplicaCheck } from './features/replica-check.js';
import { BatchChecks } from './recovery/batch-checks.js';
import { Membership } from './recovery/membership.js';
import { type Seal, Seals } from './recovery/seals.js';
import type { RecoverySnapshot } from './recovery/snapshot.js';
import { IDLE_GOOD_FOR } from './scripts/heartbeat.js';
import type { Script } from './scripts/script.js';
import { AddressCheck } from './topology/address-check.js';
import type { Placement } from './topology/placement.js';
import { Trust } from './topology/trust.js';

export const QUIET = new Error(
  'Redis started or lost data just now, and grants nothing until earlier leases are accounted for',
);

const UNPROVEN = new Error(
  'a replica or another instance has not confirmed that it knows of this instance and its lease',
);

/** One primary: what may be sent to it, and which of its replies may be believed. */
export class Server implements BatchServer {
  readonly address: string;
  readonly connection: Connection;
  readonly seals: Seals;
  private readonly trust: Trust;
  private readonly addressCheck: AddressCheck | undefined;
  private readonly membership: Membership;
  private readonly checks: BatchChecks;
  private readonly batcher: Batcher;
  private readonly replicaCheck: ReplicaCheck;
  private holds = 0;
  private justVouched = false;

  constructor(
    private readonly context: Context,
    endpoint: Endpoint,
    readonly placement: Placement,
  ) {
    this.address = endpoint.path ?? `${endpoint.host}:${endpoint.port}`;
    this.trust = new Trust(
      placement.witnesses !== undefined,
      placement.witnesses?.ask ?? (() => this.checkAddress()),
    );
    this.replicaCheck = new ReplicaCheck(endpoint);
    if (!placement.witnesses) {
      this.addressCheck = new AddressCheck(endpoint, {
        needsConfirming: (needed) => this.trust.require(needed),
        confirmed: (askedAt) => this.vouch(askedAt),
        moved: () => this.startOver(new Error(`${this.address} now leads to another server`)),
      });
    }
    this.batcher = new Batcher(context, this);
    this.membership = new Membership(context, endpoint, placement, this.trust, {
      answered: (state, askedAt) => {
        this.addressCheck?.observe(state, askedAt);
        if (!state.sameServer) this.replicaCheck.reconnect();
        this.replicaCheck.observe(state.info, placement.witnesses?.replicas());
      },
      ready: () => this.batcher.flush(),
      hold: (until) => this.hold(until),
    });
    this.connection = this.membership.connection;
    this.seals = new Seals(context.names, this.connection);
    this.checks = new BatchChecks(context, placement, this.membership, this.seals);
  }

  get listening(): boolean {
    return this.membership.subscriber?.listening ?? true;
  }

  get sharded(): boolean {
    return this.recovery.abilities?.sharded ?? true;
  }

  get expires(): boolean {
    return this.recovery.eviction.expires;
  }

  /** Whether a result may have to wait for a replica. */
  get mayHaveReplica(): boolean {
    return this.replicaCheck.needed;
  }

  /** Start-up has nothing more to wait for here. */
  get ready(): boolean {
    const proven = this.recovery.provenLease > 0 || !this.placement.idleness.mayLock;
    return !this.membership.subscriber?.pending && proven && !this.obstacle() && !this.problem();
  }

  /** Equal for two addresses of one server. */
  get identity(): string | undefined {
    const { abilities, state } = this.recovery;
    return abilities?.sign === 'info-in-script' ? state?.epoch.run : state?.epoch.id;
  }

  private get recovery(): RecoverySnapshot {
    return this.membership.snapshot;
  }

  private get quiet(): boolean {
    return this.recovery.state?.epoch.quiet === true;
  }

  submit(pending: Pending): void {
    const woken = this.placement.idleness.note(pending.operation);
    if (woken) {
      this.membership.heartbeatNow();
      // The others usually answer in a moment, and holding every claim for that moment keeps them in their order.
      this.hold(orAfter(woken, HEARTBEAT_WHILE_QUIET, undefined));
    }
    this.batcher.add(pending);
  }

  /** Enough witnesses, asked at that time or later, have named it the primary. */
  vouch(askedAt: number): void {
    const first = !this.trust.everGiven;
    if (!this.trust.vouch(askedAt)) return;
    if (first) this.membership.heartbeatNow();
    // A process that is often blocked may read every answer of theirs too late, and would otherwise never send.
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
    const askedAt = now();
    const granting = (): boolean => (this.recovery.state?.sentAt ?? 0) >= askedAt && !this.quiet;
    this.membership.heartbeatNow();
    await pollUntil(() => granting() || this.membership.problem() !== undefined, GRACE / 2);
    return granting();
  }

  /** Whether a replica has the result of that run, if there is one that can answer. */
  replicated(name: string, runId: string): Promise<boolean> {
    return this.replicaCheck.confirm(name, runId);
  }

  /** Makes it quiet until every instance has put its leases on it. */
  startQuietPeriod(): void {
    this.membership.beginEpoch();
  }

  /** Why no lock can be granted now. */
  problem(): Error | undefined {
    if (this.trust.lapsed) return this.whyUnconfirmed();
    return this.membership.problem() ?? this.recovery.eviction.unsafe ?? (this.quiet ? QUIET : undefined);
  }

  async close(leave: boolean): Promise<void> {
    await this.membership.close(leave);
    this.replicaCheck.close();
    this.addressCheck?.close();
    this.trust.close();
    this.batcher.close();
  }

  accepts(): 'all' | 'upkeep' | 'none' {
    const { known, state } = this.recovery;
    if (!known) return 'none';
    // Others must know of this instance, and of its longest lease, before it relies on their waiting for it.
    const unannounced =
      state && this.placement.idleness.mayLock && state.announced < this.context.instance.longestLease();
    const mayBePruned = state && now() - this.membership.heartbeatSentAt > HEARTBEAT_GOOD_FOR;
    if (unannounced || mayBePruned) {
      this.membership.heartbeatNow();
      return 'none';
    }
    if (this.holds > 0) return 'upkeep';
    if (this.justVouched || this.trust.covers(now())) return 'all';
    this.trust.refresh();
    return 'upkeep';
  }

  refusal({ expiresAt, lease = 0 }: Operation): Failure | undefined {
    const { eviction } = this.recovery;
    const provenLease = this.placement.idleness.mayLock ? this.recovery.provenLease : 0;
    if (eviction.unsafe && expiresAt !== undefined) return failure(eviction.unsafe, false, RETRY_LATER);
    if (Math.min(lease, OUT_OF_TOUCH) <= provenLease) return undefined;
    // Proving the first lease is the last step of start-up, so a call with no `wait` is given the time for it.
    const proofTakes = this.placement.idleness.waking ? IDLE_GOOD_FOR : QUIET_MIN;
    return { ...failure(UNPROVEN, false, POLL), startingUp: provenLease === 0 ? proofTakes : undefined };
  }

  obstacle(): Error | undefined {
    return this.trust.covers(now()) && this.holds === 0 ? this.membership.problem() : this.whyUnconfirmed();
  }

  sealOf(operation: Operation): Seal | undefined {
    return this.checks.sealOf(operation);
  }

  header(sentAt: number, expiresAt: number, seal: Seal | undefined): Header {
    return this.checks.header(sentAt, expiresAt, seal);
  }

  namedScript(plain: Script): Script | undefined {
    return this.membership.namedScript(plain);
  }

  confirm(sentAt: number): Promise<Verdict> | undefined {
    const checks = this.checks.afterBatch();
    if (!this.trust.covers(sentAt))
      checks.push(this.trust.confirm(sentAt).then((yes) => yes || this.whyUnconfirmed()));
    if (checks.length === 0) return undefined;
    return Promise.all(checks).then(
      (verdicts) => verdicts.find((verdict) => verdict !== true) ?? true,
      (error: Error) => error,
    );
  }

  answered(sentAt: number, time: number, batchState: number): void {
    this.checks.answered(sentAt, time, batchState);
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
    const hazardous = this.quiet && pending.operation.expiresAt !== undefined;
    if (!cluster) pending.resolve(failure(partOfCluster(), false, RETRY_LATER));
    else if (hazardous && error.message.startsWith('ASK')) pending.resolve(this.quietFailure());
    else cluster.redirect(pending, error);
  }

  quietFailure(): Failure {
    const retryAfter = Math.max(this.membership.quietFor(), 1);
    return {
      ...failure(QUIET, true, POLL),
      retryAfter,
      startingUp: this.context.starting ? QUIET_MIN : undefined,
    };
  }

  overlapFor(): number {
    const { overlapUntil = 0, since = 0 } = this.recovery.state?.epoch ?? {};
    return this.quiet && overlapUntil > since ? overlapUntil - this.membership.clock.at(now()) : 0;
  }

  /** A process that is often blocked would otherwise send its renewals too long after its last heartbeat. */
  private checkAddress(): void {
    if (now() - this.membership.heartbeatSentAt > RETRY_LATER) this.membership.heartbeatNow();
  }

  private whyUnconfirmed(): Error {
    return (
      this.placement.witnesses?.hint?.() ??
      this.membership.problem() ??
      new Error(`nobody confirms that ${this.address} is still the primary`, {
        cause: this.addressCheck?.problem(),
      })
    );
  }
}

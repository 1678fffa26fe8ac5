import { now, orAfter } from '../../core/time/clock.js';
import { type Failure, failure } from '../../core/contract/store.js';
import {
  HEARTBEAT_GOOD_FOR,
  HEARTBEAT_WHILE_QUIET,
  OUT_OF_TOUCH,
  POLL,
  QUIET_MIN,
  RETRY_LATER,
} from '../../core/time/time-limits.js';
import type { BatchServer } from './batching/batch-server.js';
import { Batcher } from './batching/batcher.js';
import type { Context, Operation, Pending } from './batching/operation.js';
import type { Connection, Endpoint } from './connection/connection.js';
import { partOfCluster } from './connection/probe.js';
import { ReplicaCheck } from './features/replica-check.js';
import { BatchChecks, type Verdict } from './recovery/batch-checks.js';
import { Membership } from './recovery/membership.js';
import { IDLE_GOOD_FOR } from './scripts/heartbeat.js';
import { AddressCheck } from './topology/address-check.js';
import type { Placement } from './topology/placement.js';
import { Trust } from './topology/trust.js';

export const QUIET = new Error(
  'Redis started, failed over or lost data just now, and grants nothing until earlier leases are accounted for',
);

const UNPROVEN = new Error(
  'a replica or another instance has not confirmed that it knows of this instance and its lease',
);

/** One primary: what may be sent to it, and which of its replies may be believed. */
export class Server implements BatchServer {
  readonly address: string;
  readonly connection: Connection;
  readonly membership: Readonly<Membership>;
  readonly checks: BatchChecks;
  readonly replicaCheck: ReplicaCheck;
  private readonly trust: Trust;
  private readonly addressCheck: AddressCheck | undefined;
  private readonly batcher: Batcher;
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
    this.replicaCheck = new ReplicaCheck(endpoint, placement.cluster !== undefined);
    if (!placement.witnesses) {
      this.addressCheck = new AddressCheck(endpoint, {
        needsConfirming: (needed) => this.trust.require(needed),
        confirmed: (askedAt) => this.vouch(askedAt),
        moved: () => this.membership.startOver(new Error(`${this.address} now leads to another server`)),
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
    this.checks = new BatchChecks(context, placement, this.membership);
  }

  get listening(): boolean {
    return this.membership.subscriber?.listening ?? true;
  }

  get sharded(): boolean {
    return this.membership.abilities?.sharded ?? true;
  }

  get expires(): boolean {
    return this.membership.eviction.expires;
  }

  /** Start-up has nothing more to wait for here. */
  get ready(): boolean {
    const proven = this.membership.provenLease > 0 || !this.placement.idleness.mayLock;
    return !this.membership.subscriber?.pending && proven && !this.obstacle() && !this.problem();
  }

  /** Equal for two addresses of one server. */
  get identity(): string | undefined {
    const { abilities, state } = this.membership;
    return abilities?.sign === 'info-in-script' ? state?.epoch.run : state?.epoch.id;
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

  /** Why no lock can be granted now. */
  problem(): Error | undefined {
    if (this.trust.lapsed) return this.whyUnconfirmed();
    const { membership } = this;
    return membership.problem() ?? membership.eviction.unsafe ?? (membership.quiet ? QUIET : undefined);
  }

  async close(leave: boolean): Promise<void> {
    await this.membership.close(leave);
    this.replicaCheck.close();
    this.addressCheck?.close();
    this.trust.close();
    this.batcher.close();
  }

  accepts(): 'all' | 'upkeep' | 'none' {
    const { known, state } = this.membership;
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
    const { eviction } = this.membership;
    const provenLease = this.placement.idleness.mayLock ? this.membership.provenLease : 0;
    if (eviction.unsafe && expiresAt !== undefined) return failure(eviction.unsafe, false, RETRY_LATER);
    if (Math.min(lease, OUT_OF_TOUCH) <= provenLease) return undefined;
    // Proving the first lease is the last step of start-up, so a call with no `wait` is given the time for it.
    const proofTakes = this.placement.idleness.waking ? IDLE_GOOD_FOR : QUIET_MIN;
    return { ...failure(UNPROVEN, false, POLL), startingUp: provenLease === 0 ? proofTakes : undefined };
  }

  obstacle(): Error | undefined {
    return this.trust.covers(now()) && this.holds === 0 ? this.membership.problem() : this.whyUnconfirmed();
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
    return {
      ...failure(QUIET, true, POLL),
      retryAfter,
      startingUp: this.context.starting ? QUIET_MIN : undefined,
    };
  }

  overlapFor(): number {
    const { state, quiet, clock } = this.membership;
    const { overlapUntil = 0, since = 0 } = state?.epoch ?? {};
    return quiet && overlapUntil > since ? overlapUntil - clock.at(now()) : 0;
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

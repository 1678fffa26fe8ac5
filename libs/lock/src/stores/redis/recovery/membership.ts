import { now, orAfter, pollUntil } from '../../../core/time/clock.js';
import {
  GRACE,
  HEARTBEAT_EVERY,
  HEARTBEAT_WHILE_QUIET,
  RETRY_SOON,
  SECOND_CONNECTION_AFTER,
} from '../../../core/time/time-limits.js';
import type { Context } from '../batching/operation.js';
import { LeftoverScan } from '../cleanup/leftover-scan.js';
import { Connection, type Endpoint } from '../connection/connection.js';
import { type EvictionVerdict, judgeEviction } from '../connection/eviction.js';
import { type Abilities, type Info, partOfCluster, probe, sampleKeys } from '../connection/probe.js';
import { type Look, look } from '../connection/look.js';
import { Pulse } from '../connection/pulse.js';
import { Subscriber } from '../connection/subscriber.js';
import type { Records } from '../names.js';
import type { Script } from '../scripts/script.js';
import { setupError } from '../setup-error.js';
import { type Placement, slotIsLeaving } from '../topology/placement.js';
import type { Trust } from '../topology/trust.js';
import { HeartbeatSender, type ServerState } from './heartbeat-sender.js';
import { LeaseProof } from './lease-proof.js';
import { Recognizer } from './recognizer.js';
import { restoreLeases, Restorer } from './restorer.js';
import { ServerClock } from './server-clock.js';

export interface MembershipEvents {
  /** A heartbeat that was sent at that local time has been answered. */
  answered(state: ServerState, askedAt: number): void;
  /** Something has changed that may let operations be sent. */
  ready(): void;
  /** Nothing new is asked of the server until `until` settles. */
  hold(until: Promise<unknown>): void;
}

/**
 * Keeps this instance on one server's roster, and knows the state of that server. It sends a heartbeat each second,
 * and at once when the server is in doubt. Others hold it as `Readonly`, and change it only through its methods.
 */
export class Membership {
  readonly connection: Connection;
  readonly clock = new ServerClock();
  /** The channel on which this server wakes this instance's waiters. */
  readonly channel: string;
  /** An observer has none. */
  readonly subscriber: Subscriber | undefined;
  /** A heartbeat has been answered since the last reason to think that the server has changed. */
  known = false;
  /** What the last heartbeat found. An observer sends no heartbeats, and has only `info`. */
  state: ServerState | undefined;
  info: Info | undefined;
  abilities: Abilities | undefined;
  eviction: EvictionVerdict = { expires: false };
  private readonly sender: HeartbeatSender;
  private readonly proof: LeaseProof;
  private readonly restorer: Restorer;
  private readonly scan: LeftoverScan;
  private readonly pulse = new Pulse(
    () => this.step(),
    () => this.interval(),
  );
  private recognizer: Recognizer | undefined;
  /** Set if the server was only looked at, so that there is no roster on which a lease could be announced. */
  private looked: Look | undefined;
  private mustBegin = false;
  /** Counts calls of `doubt`, so that a heartbeat which was sent before one of them does not settle it. */
  private doubts = 0;

  constructor(
    private readonly context: Context,
    endpoint: Endpoint,
    private readonly placement: Placement,
    private readonly trust: Trust,
    private readonly events: MembershipEvents,
  ) {
    const { names, instance, settings } = context;
    const rosterChannel = names.channel(`roster:${endpoint.db ?? 0}`);
    this.channel = names.channel(`${instance.id}.${placement.shard}`);
    const connection = (this.connection = new Connection(endpoint, {
      up: () => this.doubt(),
      down: (silently) => {
        if (silently) placement.roster.mayHaveMissedJoins();
        this.doubt();
      },
    }));
    if (settings.role !== 'observer') this.subscriber = this.subscribe(endpoint, rosterChannel);
    this.sender = new HeartbeatSender(context, connection, placement, rosterChannel, this.subscriber);
    this.proof = new LeaseProof(connection, trust);
    this.restorer = new Restorer(context, connection, () => this.heartbeatNow());
    this.scan = new LeftoverScan(context, connection);
    void this.pulse.run();
  }

  get quiet(): boolean {
    return this.state?.epoch.quiet === true;
  }

  /** As `quiet`, but also for an observer, which must not take a lock or a result that is not back yet for gone. */
  get incomplete(): boolean {
    return this.quiet || this.looked?.quiet === true;
  }

  /** The longest lease that may be asked for, since a successor of this server would wait that long for it. */
  get provenLease(): number {
    return this.looked ? Infinity : this.proof.proven;
  }

  /** The server's time until which this instance's renewals put back leases that the server has lost, or 0. */
  get restoreUntil(): number {
    return this.state ? this.restorer.deadline(this.state) : 0;
  }

  /** When the latest heartbeat was sent, answered or not. */
  get heartbeatSentAt(): number {
    return this.sender.sentAt;
  }

  /** Milliseconds left of the quiet period as things stand, or 0 if there is none. */
  quietFor(): number {
    return this.quiet ? Math.max(Math.ceil(this.state!.quietUntil - this.clock.at(now())), 1) : 0;
  }

  /** Whether a heartbeat that is sent now finds the server granting, so that every holder has put back what it lost. */
  async isGranting(): Promise<boolean> {
    const askedAt = now();
    const granting = (): boolean => (this.state?.sentAt ?? 0) >= askedAt && !this.quiet;
    this.heartbeatNow();
    await pollUntil(() => granting() || this.problem() !== undefined, GRACE / 2);
    return granting();
  }

  /** Why the server's state is not known, if it is not. */
  problem(): Error | undefined {
    const { connection, known } = this;
    const problem =
      connection.problem() ?? (!known && connection.failures > 0 ? connection.cause : undefined);
    if (problem) return setupError(problem) ?? problem;
    return known ? undefined : new Error('Redis has not answered yet');
  }

  /** The form of a batch script that only a server in the present epoch has, if one is needed. */
  namedScript(plain: Script): Script | undefined {
    return this.recognizer?.namedScript(plain);
  }

  /** The server may have changed, so no operation is sent until a heartbeat has checked its epoch. */
  doubt(lostScript?: Script): void {
    if (lostScript) this.recognizer?.scriptLost(lostScript);
    this.doubts++;
    this.known = false;
    this.restorer.doubt();
    this.heartbeatNow();
  }

  /** Makes the server quiet until every instance has put its leases on it, although it has lost nothing itself. */
  beginEpoch(): void {
    this.mustBegin = true;
    this.doubt();
  }

  /** Connects again, and finds out anew what the server can do. */
  startOver(cause: Error): void {
    // A server keeps its scripts when it is demoted and promoted again, so this may be the only sign of that.
    if (this.abilities?.sign === 'script-cache' && cause.message.includes('READONLY'))
      this.placement.roster.leaveEpoch();
    this.abilities = undefined;
    this.connection.drop(cause);
  }

  heartbeatNow(): void {
    this.pulse.hurry();
  }

  async close(leave: boolean): Promise<void> {
    this.pulse.stop();
    this.proof.close();
    this.restorer.close();
    if (leave && !this.connection.problem())
      await orAfter(this.leave(), SECOND_CONNECTION_AFTER, undefined).catch(() => undefined);
    this.connection.close();
    this.subscriber?.close();
  }

  private subscribe(endpoint: Endpoint, roster: string): Subscriber {
    const { context, placement } = this;
    const names = { own: this.channel, roster, forgotten: context.names.forgottenChannel };
    return new Subscriber(context, endpoint, names, {
      // An announcement may have been missed before the subscription began.
      subscribed: () => this.heartbeatNow(),
      announced: (announcement) => {
        const mustRead = placement.roster.hear(announcement) || announcement.began;
        if (mustRead && announcement.instance !== context.instance.id) this.heartbeatNow();
      },
      believes: (after) => this.believesWakeUp(after),
    });
  }

  private async leave(): Promise<void> {
    // A heartbeat that is under way may put this instance on the roster, even for the first time.
    await this.pulse.underWay;
    if (this.state) await this.sender.leave(this.state, this.scan.reached);
  }

  private async step(): Promise<void> {
    const { client } = this.connection;
    // A server that no witness has named may be a former primary, and its record is not to be believed.
    if (!client || !this.trust.everGiven) return;
    await this.checkServer().catch((error: Error) => {
      if (client === this.connection.client) this.startOver(error);
    });
    void this.subscriber?.catchUp();
  }

  private interval(): number {
    if (!this.known) return HEARTBEAT_EVERY;
    if (!this.quiet) return this.placement.idleness.waking ? RETRY_SOON : HEARTBEAT_EVERY;
    // A millisecond for each instance, so that a large fleet's heartbeats leave room for putting leases back.
    const pause = Math.max(HEARTBEAT_WHILE_QUIET, this.placement.roster.size);
    return Math.min(this.quietFor(), pause, HEARTBEAT_EVERY);
  }

  private async checkServer(): Promise<void> {
    const { context, connection, placement, doubts } = this;
    const { names, settings } = context;
    const [leaseRecord, spare] = [placement.localName(names.leaseRecord), placement.localName(names.probe)];
    const routed = placement.cluster !== undefined;
    try {
      if (leaseRecord && spare && settings.role !== 'observer') {
        const { sign } = (this.abilities ??= await probe(connection, names, spare, routed));
        if (this.recognizer?.sign !== sign) this.recognizer = new Recognizer(connection, sign);
        await this.beat(names.records(leaseRecord), this.recognizer);
      } else await this.lookOnly(routed, leaseRecord && names.records(leaseRecord).record);
    } catch (error) {
      if (!slotIsLeaving(placement, this.abilities ? leaseRecord : spare, error as Error)) throw error;
      return this.heartbeatNow();
    }
    const hadExpiries = this.eviction.expires;
    this.known = doubts === this.doubts;
    this.eviction = judgeEviction(this.info, settings);
    // Keys with an expiry can now be evicted. Writing a lease again takes its key's expiry off.
    if (hadExpiries && !this.eviction.expires) void restoreLeases(context, () => !this.pulse.stopped);
    connection.proved();
    if (this.known && !this.quiet) this.restorer.granting();
    this.events.ready();
  }

  /** For an observer, and for a Cluster node that is being given its first slot and so has nothing to lose. */
  private async lookOnly(routed: boolean, record: string | undefined): Promise<void> {
    const { connection, context } = this;
    const { info, sentAt, time } = (this.looked = await look(connection, record));
    this.state = undefined;
    this.info = info;
    this.clock.set(sentAt, time);
    if (!routed && !this.known && (await sampleKeys(connection, context.names)).elsewhere)
      throw partOfCluster();
  }

  private async beat(records: Records, recognizer: Recognizer): Promise<void> {
    const { placement, mustBegin, state: last, known, eviction, abilities } = this;
    const askedAt = now();
    const answer = this.sender.beat({
      ...records,
      ...this.scan.report(last !== undefined && !eviction.expires),
      slots: placement.cluster?.slots(),
      doubted: !known,
      hidesShards: abilities?.hidesShards === true,
      recognizer,
      last,
      mustBegin,
      restored: this.restorer.restored,
    });
    // Operations that were waiting for a heartbeat can follow it on the connection.
    this.events.ready();
    const state = await answer;
    if (mustBegin) this.mustBegin = false;
    this.clock.set(state.sentAt, state.now);
    this.looked = undefined;
    this.state = state;
    this.info = state.info;

    this.restorer.update(state, last);
    // A proxy may have left the subscription on the former server.
    if (last && !state.sameServer) this.subscriber?.reconnect();
    const proving = this.proof.update(state, placement.witnesses?.replicas());
    // A proof usually takes a moment, and holding every claim for that moment keeps them in their order.
    if (proving) this.events.hold(orAfter(proving, HEARTBEAT_WHILE_QUIET, undefined));
    // Another instance's first lock may be waiting until this one says that it has read the roster.
    if (state.members && !state.epoch.quiet) this.heartbeatNow();
    if (state.scanFrom) void this.scan.takeTurn(state.scanFrom);
    if (state.publishRefused) this.subscriber?.refusedPublish();
    if (!this.pulse.stopped) this.events.answered(state, askedAt);
  }

  /**
   * Whether a waiter may enter on a hand-over without asking again. With 'info-behind' and 'replica', a failover shows
   * only after a script has run, so the script that made the hand-over may have run on a server that had lost data.
   */
  private believesWakeUp(after: number): boolean {
    const sign = this.abilities?.sign;
    const checkedFirst = sign === 'info-in-script' || sign === 'script-cache';
    return checkedFirst && after >= this.restorer.openSince && this.trust.covers(after);
  }
}

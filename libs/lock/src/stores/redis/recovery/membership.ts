import { now, orAfter, Sleeper } from '../../../core/clock.js';
import { channels } from '../../../core/events.js';
import {
  HEARTBEAT_EVERY,
  HEARTBEAT_WHILE_QUIET,
  OVERLAP,
  QUIET_MIN,
  SECOND_CONNECTION_AFTER,
} from '../../../core/time-limits.js';
import { Connection, type Endpoint } from '../connection/connection.js';
import { Eviction } from '../connection/eviction.js';
import { type HeartbeatReply, HeartbeatSender, type ServerState } from './heartbeat-sender.js';
import { LeaseProof } from './lease-proof.js';
import { LeftoverScan } from '../cleanup/leftover-scan.js';
import type { Records } from '../names.js';
import type { Context } from '../batching/operation.js';
import type { Placement } from '../topology/placement.js';
import {
  type Abilities,
  type Info,
  partOfCluster,
  probe,
  readInfo,
  sampleKeys,
} from '../connection/probe.js';
import { Recognizer } from './recognizer.js';
import { restoreLeases } from './recovery.js';
import type { Roster } from './roster.js';
import type { Script } from '../scripts/script.js';
import { setupError } from '../setup-error.js';
import { Subscriber } from '../connection/subscriber.js';
import type { Trust } from '../topology/trust.js';

export interface MembershipEvents {
  /** Something has changed that may let operations be sent. */
  ready(): void;
  /** Nothing new is asked of the server until `until` settles. */
  hold(until: Promise<unknown>): void;
}

/** This instance's knowledge of one server, kept fresh by heartbeat it each second and whenever it is in doubt. */
export class Membership implements HeartbeatReply {
  readonly connection: Connection;
  readonly subscriber: Subscriber | undefined;
  readonly heartbeats: HeartbeatSender;
  readonly roster: Roster;
  readonly proof: LeaseProof;
  readonly eviction: Eviction;
  readonly channel: string;
  readonly rosterChannel: string;
  overlap: number;
  abilities: Abilities | undefined;
  recognizer: Recognizer | undefined;
  info: Info | undefined;
  /** The server's clock minus ours, rounded up by a request's travel time. */
  offset = 0;
  /** It refuses PUBLISH from a script. */
  mute = false;
  /** The local time from which it has been granting in the present epoch. */
  private openSince = Infinity;
  /** Counts the reasons to think that it has changed. It is known again once a later heartbeat has been answered. */
  private doubts = 1;
  private doubtsAnswered = 0;
  private readonly pause = new Sleeper();
  private greetAgain = false;
  private heartbeat: Promise<unknown> = Promise.resolve();
  private recovering = false;
  private restoring = '';
  private turnsRestored: Promise<void> | undefined;
  private readonly scan: LeftoverScan;
  private closed = false;

  constructor(
    private readonly context: Context,
    endpoint: Endpoint,
    private readonly placement: Placement,
    private readonly trust: Trust,
    private readonly events: MembershipEvents,
  ) {
    const { names, instance, settings } = context;
    this.roster = placement.roster;
    this.channel = names.channel(`${instance.id}.${placement.shard}`);
    this.rosterChannel = names.channel(`roster:${endpoint.db ?? 0}`);
    this.overlap = placement.witnesses ? OVERLAP : 0;
    this.heartbeats = new HeartbeatSender(context, this);
    this.connection = new Connection(endpoint, {
      up: () => this.doubt(),
      down: (silently) => {
        this.roster.unsure ||= silently;
        this.doubt();
      },
    });
    this.proof = new LeaseProof(this.connection, trust, () => !this.closed);
    this.eviction = new Eviction(context);
    this.scan = new LeftoverScan(context, this.connection);
    if (settings.role !== 'observer') {
      const heard = { own: this.channel, roster: this.rosterChannel };
      this.subscriber = new Subscriber(context, endpoint, heard, {
        subscribed: () => this.heartbeatNow(),
        announced: (announcement) => {
          this.roster.hear(announcement);
          if (announcement.began && announcement.instance !== instance.id) this.heartbeatNow();
        },
        legacyChanged: (how) => {
          if (how === 'flush') return this.roster.hearOfFlush();
          if (how === 'unknown') this.roster.suspectLegacy();
          // Also after our own write, since Redis reports two that come together as one.
          if (!this.state?.legacy && !this.quiet) this.heartbeatNow();
        },
        believes: (after) => this.believesWakeUp(after),
      });
    }
    void this.keepSending();
  }

  get state(): ServerState | undefined {
    return this.heartbeats.state;
  }

  get known(): boolean {
    return this.doubts === this.doubtsAnswered;
  }

  get quiet(): boolean {
    return this.state?.epoch.quiet === true;
  }

  /** Milliseconds left of the quiet period, as things stand. */
  quietFor(): number {
    return this.quiet ? Math.max(Math.ceil(this.state!.quietUntil - this.offset - now()), 1) : 0;
  }

  /** Why the server's state is not known, if it is not. */
  problem(): Error | undefined {
    const { connection, known } = this;
    const problem =
      connection.problem() ?? (!known && connection.failures > 0 ? connection.cause : undefined);
    if (problem) return setupError(problem) ?? problem;
    return known ? undefined : new Error('Redis has not answered yet');
  }

  /** Nothing more is sent until the epoch has been checked. */
  doubt(lostScript?: Script): void {
    if (lostScript) this.recognizer?.scriptLost(lostScript);
    this.doubts++;
    this.openSince = Infinity;
    this.heartbeatNow();
  }

  /** Connects again, and finds out anew what the server can do. */
  startOver(cause: Error): void {
    this.abilities = undefined;
    this.connection.drop(cause);
  }

  heartbeatNow(): void {
    this.greetAgain = true;
    this.pause.wake();
  }

  /** Whether `error` says that the slot of `name` is leaving. Another name then takes its place. */
  hasMoved(name: string | undefined, error: Error): boolean {
    const { cluster } = this.placement;
    if (!name || !cluster || !/^(MOVED|ASK|TRYAGAIN) /.test(error.message)) return false;
    cluster.moving(name);
    return true;
  }

  async heardAllSince(time: number): Promise<boolean> {
    const { subscriber } = this;
    // Behind one address, shards neither flush at one moment nor keep messages in order.
    if (!subscriber || this.mute || this.abilities?.hidesShards) return false;
    return (await subscriber.catchUp()) && subscriber.since <= time;
  }

  async close(leave: boolean): Promise<void> {
    this.closed = true;
    this.pause.wake();
    if (leave && !this.connection.problem()) {
      // A heartbeat that is under way may put this instance on the roster, even for the first time.
      const left = this.heartbeat.then(() => this.state && this.heartbeats.leave(this.scan.reached));
      await orAfter(left, SECOND_CONNECTION_AFTER, undefined).catch(() => undefined);
    }
    this.connection.close();
    this.subscriber?.close();
  }

  private async keepSending(): Promise<void> {
    while (!this.closed) {
      const { client } = this.connection;
      const start = now();
      this.greetAgain = false;
      // A server that no witness has named may be a former primary, and its record is not to be believed.
      if (client && this.trust.everGiven) {
        this.heartbeat = this.greet().catch((error: Error) => {
          if (client === this.connection.client) this.startOver(error);
        });
        await this.heartbeat;
        void this.subscriber?.catchUp();
      }
      if (!this.closed && !this.greetAgain) await this.pause.until(start + this.interval());
    }
  }

  private interval(): number {
    if (!this.quiet || !this.known) return HEARTBEAT_EVERY;
    // A millisecond for each instance, so that a large fleet's heartbeats leave room for putting leases back.
    return Math.min(this.quietFor(), Math.max(HEARTBEAT_WHILE_QUIET, this.roster.size), HEARTBEAT_EVERY);
  }

  private async greet(): Promise<void> {
    const { context, connection, placement, doubts } = this;
    const { names, settings } = context;
    const [legacyRecord, spare] = [placement.localName(names.legacyRecord), placement.localName(names.probe)];
    const routed = placement.cluster !== undefined;
    try {
      if (legacyRecord && spare && settings.role !== 'observer') {
        const { sign } = (this.abilities ??= await probe(connection, names, spare, routed));
        if (this.recognizer?.sign !== sign) this.recognizer = new Recognizer(connection, sign);
        await this.join(names.records(legacyRecord), this.recognizer);
      } else {
        await this.lookOnly();
        if (!routed && !this.known && (await sampleKeys(connection, names)).elsewhere) throw partOfCluster();
      }
    } catch (error) {
      if (!this.hasMoved(this.abilities ? legacyRecord : spare, error as Error)) throw error;
      return this.heartbeatNow();
    }
    // Writing a lease again takes its key's expiry off.
    if (this.eviction.judge(this.info)) void restoreLeases(context, () => !this.closed);
    connection.proved();
    this.doubtsAnswered = doubts;
    if (this.openSince === Infinity && this.known && !this.quiet) {
      this.openSince = Math.floor(now());
      context.instance.recheck();
      if (this.recovering) context.instance.recovered();
      this.recovering = false;
    }
    this.events.ready();
  }

  /** For an observer, and for a Cluster node that is being given its first slot and so has nothing to lose. */
  private async lookOnly(): Promise<void> {
    const sentAt = now();
    const [info, time] = await Promise.all([readInfo(this.connection), this.connection.call('time')]);
    this.heartbeats.state = undefined;
    this.overlap = 0;
    this.proof.longest = Infinity;
    this.info = info;
    this.offset = (Number((time as string[])[0]) + 1) * 1000 - sentAt;
  }

  private async join(records: Records, recognizer: Recognizer): Promise<void> {
    const { context, placement } = this;
    const scan = this.scan.report(this.state !== undefined && !this.eviction.expires);
    const slots = placement.cluster?.slots();
    const before = this.state;
    const greeted = this.heartbeats.greet({ ...records, recognizer, doubted: !this.known, slots, ...scan });
    // What waited for a heartbeat can follow it on the connection.
    this.events.ready();
    const state = await greeted;
    const { id, quiet, overtaken } = state.epoch;
    // Release 0.1.0 writes no record while the slot of that record is on its way, so it would go unheard.
    if (placement.cluster?.hasMoving()) this.roster.suspectLegacy();
    this.info = state.info;
    this.offset = state.now - state.sentAt;
    this.overlap = placement.witnesses ? OVERLAP : 0;

    if (state.changed) {
      this.recovering = true;
      this.openSince = Infinity;
      this.restoring = '';
      context.instance.dataLost(quiet && !overtaken);
      // Also when nobody waits for this instance. Turns on a shard that is down must not keep this one quiet.
      this.turnsRestored = orAfter(context.restoreTurns(state.sameServer), QUIET_MIN, undefined);
    }
    if (channels.quiet.hasSubscribers && before?.epoch.quiet && (!quiet || state.changed)) {
      channels.quiet.publish({
        lasted: Math.max(Math.min(state.now, before.quietUntil) - before.epoch.since, 0),
      });
    }
    const proving = this.proof.update(state, placement.witnesses?.replicas());
    // That is usually a moment, and holding everything for it keeps claims in their order.
    if (proving) this.events.hold(orAfter(proving, HEARTBEAT_WHILE_QUIET, undefined));
    if (state.awaited && this.restoring !== id) void this.restore(id);
    if (state.scanFrom) void this.scan.takeTurn(state.scanFrom);
    if (state.unannounced && !this.mute) {
      this.mute = true;
      const slower =
        'Redis refuses PUBLISH from a script. Locks work, but waiters poll, so hand-overs are slower';
      if (this.subscriber!.since < Infinity) context.instance.log.write('warn', 'channels', slower);
    }
  }

  /** The quiet period waits until a heartbeat says that this is done. */
  private async restore(epochId: string): Promise<void> {
    const wanted = (): boolean => this.restoring === epochId && !this.closed;
    this.restoring = epochId;
    await Promise.all([restoreLeases(this.context, wanted), this.turnsRestored]);
    if (!wanted()) return;
    this.heartbeats.restored = epochId;
    this.heartbeatNow();
  }

  /** Not where a failover shows only after the script has run: another's script may then have granted it wrongly. */
  private believesWakeUp(after: number): boolean {
    const sign = this.abilities?.sign;
    return (
      (sign === 'info-in-script' || sign === 'script-cache') &&
      after >= this.openSince &&
      this.trust.covers(after)
    );
  }
}

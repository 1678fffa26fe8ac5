import { now } from '../../../core/time/clock.js';
import { OVERLAP, QUIET_MIN } from '../../../core/time/time-limits.js';
import type { Context } from '../batching/operation.js';
import type { Connection } from '../connection/connection.js';
import { type Info, readInfo } from '../connection/probe.js';
import type { Subscriber } from '../connection/subscriber.js';
import type { Records } from '../names.js';
import { hasBacklog, isReplicated } from '../topology/address-check.js';
import type { Placement } from '../topology/placement.js';
import { type Heartbeat, type HeartbeatReply, sendHeartbeat, type ServerIdentity } from './heartbeat.js';
import { newName, type Recognizer } from './recognizer.js';

/** What one heartbeat is sent with. */
export interface HeartbeatRequest
  extends Records, Pick<Heartbeat, 'restored' | 'scans' | 'scannedTo' | 'slots'> {
  readonly recognizer: Recognizer;
  /** What the heartbeat before this one found. */
  readonly last: ServerState | undefined;
  /** The server may have changed since then, so its record must be read before anything is written. */
  readonly doubted: boolean;
  /** Behind one address, shards neither flush at one moment nor keep messages in order. */
  readonly hidesShards: boolean;
  /** Begin an epoch even if the server has lost nothing. */
  readonly mustBegin: boolean;
}

/** What a heartbeat found. */
export interface ServerState extends HeartbeatReply, Records {
  readonly info: Info | undefined;
  /** The local time at which the heartbeat was sent. */
  readonly sentAt: number;
  /** The longest lease that it announced, or 0 if others may take this instance for idle. */
  readonly announced: number;
  /** The epoch is not the one that this instance was in before. */
  readonly changed: boolean;
  /** The same process answered the heartbeat before, in the same role. */
  readonly sameServer: boolean;
  /**
   * This epoch began because the record vanished from a server that kept running. That may have been a flush, but also
   * keys being deleted one by one, with a lock granted twice in between.
   */
  readonly keysDeleted: boolean;
}

interface StoredEpoch extends ServerIdentity {
  readonly id: string;
  /** As a local time. */
  readonly beganAt: number;
  readonly slots: string;
  readonly recalled: string;
}

/** The record as it was read, and whether it belongs to the server as it is now. */
interface Findings extends Pick<ServerState, 'info' | 'sameServer'> {
  readonly stored: StoredEpoch | undefined;
  /** False if the record is missing, or came from another process by replication or a snapshot. */
  readonly recordIsCurrent: boolean;
}

/** Sends one heartbeat at a time. If the server has lost data, that heartbeat begins a new epoch. */
export class HeartbeatSender {
  private lastSent = -Infinity;
  private metLoss = false;

  constructor(
    private readonly context: Context,
    private readonly connection: Connection,
    private readonly placement: Placement,
    private readonly channel: string,
    private readonly subscriber: Subscriber | undefined,
  ) {}

  /** When the latest heartbeat was sent, answered or not. */
  get sentAt(): number {
    return this.lastSent;
  }

  async beat(request: HeartbeatRequest): Promise<ServerState> {
    const { last, recognizer } = request;
    if (last?.record === request.record && !request.doubted && !request.mustBegin) {
      // Usually nothing has changed, and one round trip shows it.
      const reading = readInfo(this.connection);
      const heartbeat = this.routine(request, last.epoch.id);
      const [info, sameServer, reply] = await Promise.all([
        reading,
        recognizer.recognizes(last.epoch, reading),
        this.send(request, heartbeat),
      ]);
      if (sameServer && reply) return this.accept(request, heartbeat, reply, { info, sameServer });
    }
    for (;;) {
      const found = await this.readRecord(request);
      const heartbeat = await this.compose(request, found);
      // There is no reply if another instance has begun an epoch since the record was read.
      const reply = await this.send(request, heartbeat);
      if (reply) return this.accept(request, heartbeat, reply, found);
    }
  }

  /** Takes this instance off the roster, so that no quiet period waits for it. */
  async leave(last: ServerState, scannedTo: string | undefined): Promise<void> {
    const { channel, context } = this;
    await this.send(last, {
      instance: context.instance.id,
      channel,
      expected: last.epoch.id,
      leaving: true,
      metLoss: this.metLoss,
      scannedTo,
    });
  }

  private async readRecord({ record, recognizer, last }: HeartbeatRequest): Promise<Findings> {
    const reading = readInfo(this.connection);
    const [info, time, fields] = await Promise.all([
      reading,
      this.connection.call('time'),
      this.connection.call('hmget', [record, 'id', 'since', 'run', 'replid', 'canary', 'slots', 'recalled']),
    ]);
    const [id, since, run, replid, canary, slots, recalled] = fields as string[];
    const [seconds, micros] = (time as string[]).map(Number);
    const beganAt = now() - (seconds * 1000 + micros / 1000 - Number(since));
    const stored = id ? { id, beganAt, run, replid, canary, slots, recalled } : undefined;
    const [recordIsCurrent, sameServer] = await Promise.all([
      stored !== undefined && recognizer.recognizes(stored, reading),
      last !== undefined && recognizer.recognizes(last.epoch, reading),
    ]);
    return { info, stored, recordIsCurrent, sameServer };
  }

  private async compose(request: HeartbeatRequest, found: Findings): Promise<Heartbeat> {
    const { roster, idleness, witnesses } = this.placement;
    const { last, recognizer } = request;
    const { stored, sameServer } = found;
    // An instance that was not here when slots arrived cannot know whether their locks came with them.
    const slotsUnchecked = !roster.returning && stored?.slots !== (request.slots ?? '');
    const outdated = stored !== undefined && this.isOutdated(stored, last);
    const forced = request.mustBegin || slotsUnchecked || outdated;
    const beginning = forced || !found.recordIsCurrent ? await this.beginning(request, found) : undefined;
    await recognizer.nameScripts((beginning ?? stored!).canary);
    const heartbeat = { ...this.routine(request, stored?.id ?? ''), ...beginning };
    if (!beginning && stored?.id === last?.epoch.id) return heartbeat;

    // This epoch is new to the instance. After a flush there is no former primary, and subscriptions are intact.
    const noFailover = sameServer && !outdated && !last!.epoch.quiet && recognizer.sign !== 'replica';
    const flushed = noFailover && !forced && !request.hidesShards;
    const heardAll = flushed && (await this.subscriber?.heardAllSince(last!.sentAt)) === true;
    const replicated =
      witnesses !== undefined || hasBacklog(found.info) || (last !== undefined && isReplicated(last));
    // Without witnesses, nothing keeps an idle instance from taking its first lock on a former primary.
    const idle = forced || (replicated && !witnesses) ? [] : idleness.others();
    const memory =
      roster.returning && roster.recall(heardAll, idle, beginning ? undefined : stored?.recalled);
    return {
      ...heartbeat,
      ...memory,
      rememberedAt: found.recordIsCurrent ? undefined : roster.readAt,
      fleetLongest: Math.max(heartbeat.fleetLongest, roster.longest),
      version: 0,
      overlap: replicated && !noFailover ? OVERLAP : 0,
    };
  }

  /**
   * Whether this instance has been in another epoch since the stored one began, as when an address moves to another
   * server and back. The stored epoch then knows nothing of the locks that were granted meanwhile.
   */
  private isOutdated({ id, beganAt }: StoredEpoch, last: ServerState | undefined): boolean {
    if (this.placement.roster.isPast(id, beganAt)) return true;
    // A true successor may have begun a little before the last heartbeat to the former primary.
    return last !== undefined && id !== last.epoch.id && beganAt < last.sentAt - QUIET_MIN;
  }

  /** The part of a heartbeat that begins an epoch. */
  private async beginning(
    { recognizer, last }: HeartbeatRequest,
    { info, stored, sameServer }: Findings,
  ): Promise<ServerIdentity & { begin: string }> {
    // A canary that the server still has is used again, so that the script cache does not grow with every flush.
    const storedCanary = recognizer.sign === 'script-cache' ? undefined : stored?.canary;
    const canary = sameServer ? (storedCanary ?? last!.epoch.canary) : undefined;
    return { ...(await recognizer.mark(info, canary)), begin: newName() };
  }

  /** The heartbeat of an instance that stays in the epoch `expected`. */
  private routine({ restored, scans, scannedTo, slots }: HeartbeatRequest, expected: string): Heartbeat {
    const { instance, names } = this.context;
    const { roster, idleness } = this.placement;
    return {
      instance: instance.id,
      owner: instance.owner,
      longest: instance.longestLease(),
      fleetLongest: instance.longestLease(),
      idle: idleness.declare(),
      waking: idleness.waking,
      channel: this.channel,
      leaseChannel: names.leaseChannel,
      expected,
      overlap: 0,
      version: roster.versionIn(expected),
      restored,
      scans,
      scannedTo,
      slots,
    };
  }

  private accept(
    { record, leaseRecord, last }: HeartbeatRequest,
    heartbeat: Heartbeat,
    reply: HeartbeatReply,
    { info, sameServer }: Pick<Findings, 'info' | 'sameServer'>,
  ): ServerState {
    const { sentAt } = this;
    const { roster, idleness } = this.placement;
    roster.update(reply, sentAt);
    idleness.update(reply);
    // An instance sends its memory exactly when it comes from another epoch.
    const changed = heartbeat.coverage !== undefined;
    this.metLoss ||= changed;
    const keysDeleted = changed ? sameServer && !reply.epoch.inherited : last?.keysDeleted === true;
    return {
      ...reply,
      record,
      leaseRecord,
      info,
      sameServer,
      sentAt,
      announced: heartbeat.idle || heartbeat.waking ? 0 : heartbeat.longest,
      changed,
      keysDeleted,
    };
  }

  private send(records: Records, heartbeat: Partial<Heartbeat>): Promise<HeartbeatReply | undefined> {
    this.lastSent = now();
    return sendHeartbeat(this.connection, records, heartbeat);
  }
}

import { now } from '../../../core/clock.js';
import type { Connection } from '../connection/connection.js';
import { type Heartbeat, sendHeartbeat, type Signs, type Welcome } from './heartbeat.js';
import type { Records } from '../names.js';
import type { Context } from '../batching/operation.js';
import { type Info, readInfo } from '../connection/probe.js';
import { newName, type Recognizer } from './recognizer.js';
import type { Roster } from './roster.js';

/** What a heartbeat sender needs of its server. */
export interface HeartbeatReply {
  readonly connection: Connection;
  readonly roster: Roster;
  readonly rosterChannel: string;
  /** How long a deposed primary can go on being believed. */
  readonly overlap: number;
  /** Whether every announcement since that local time has been received. */
  heardAllSince(time: number): Promise<boolean>;
}

export interface Visit extends Records, Pick<Heartbeat, 'scans' | 'scannedTo' | 'slots'> {
  readonly recognizer: Recognizer;
  /** The server may have changed, so nothing is sent on the strength of what was known. */
  readonly doubted: boolean;
}

/** What the last heartbeat found. */
export interface ServerState extends Welcome, Records {
  readonly info: Info | undefined;
  /** The local time at which it was sent, and the longest lease that it announced. */
  readonly sentAt: number;
  readonly announced: number;
  /** The epoch is not the one that the heartbeat before it found. */
  readonly changed: boolean;
  /** It is the process that was greeted before, in the same role. */
  readonly sameServer: boolean;
}

/** What is on a server, and whether each part belongs to the server as it is now. */
interface Findings {
  readonly info: Info | undefined;
  readonly onRecord: (Signs & { id: string; slots: string; recalled: string }) | undefined;
  readonly recordIsCurrent: boolean;
  /** It is the process that this instance greeted last, in the same role. */
  readonly sameServer: boolean;
  /** Set if release 0.1.0 is granting locks on it. */
  readonly legacyGrants: Signs | undefined;
}

/** Learns which epoch a server is in, begins a new one if it has lost data, and keeps this instance on its roster. */
export class HeartbeatSender {
  state: ServerState | undefined;
  /** When the latest heartbeat was sent, answered or not. */
  askedAt = -Infinity;
  /** The id of the epoch in which this instance has put its leases back. */
  restored = '';
  /** The next heartbeat begins an epoch, although the server has lost nothing. */
  mustBegin = false;

  constructor(
    private readonly context: Context,
    private readonly server: HeartbeatReply,
  ) {}

  async greet(visit: Visit): Promise<ServerState> {
    const known = this.state?.record === visit.record ? this.state.epoch : undefined;
    if (known && !visit.doubted) {
      // Usually nothing has changed, and one round trip shows it.
      const info = readInfo(this.server.connection);
      const heartbeat = this.heartbeat(visit, known.id);
      const [fields, same, welcome] = await Promise.all([
        info,
        visit.recognizer.recognizes(known, info),
        this.send(visit, heartbeat),
      ]);
      if (same && welcome) return this.accept(visit, heartbeat, welcome, { info: fields, sameServer: true });
    }
    // The script does nothing if another instance has changed the record since we read it.
    for (;;) {
      const found = await this.look(visit);
      const heartbeat = await this.compose(visit, found);
      const welcome = await this.send(visit, heartbeat);
      if (!welcome) continue;
      if (heartbeat.begin) this.mustBegin = false;
      return this.accept(visit, heartbeat, welcome, found);
    }
  }

  /** Tells the others not to wait for this instance after a loss of data. */
  async leave(scannedTo: string | undefined): Promise<void> {
    const state = this.state!;
    const [instance, channel] = [this.context.instance.id, this.server.rosterChannel];
    await this.send(state, { instance, channel, expected: state.epoch.id, leaving: true, scannedTo });
  }

  private async look(visit: Visit): Promise<Findings> {
    const { connection } = this.server;
    const info = readInfo(connection);
    const [fields, stored, legacy] = await Promise.all([
      info,
      connection.call('hmget', [visit.record, 'id', 'run', 'replid', 'canary', 'slots', 'recalled']),
      connection.call('hget', [visit.legacyRecord, legacyField(visit)]) as Promise<string | null>,
    ]);
    const [id, run, replid, canary, slots, recalled] = stored as string[];
    const onRecord = id ? { id, run, replid, canary, slots, recalled } : undefined;
    const theirs = legacy
      ? (JSON.parse(legacy) as { history: Signs & { quietUntil: number } }).history
      : undefined;
    const open = theirs?.quietUntil === 0 ? { ...theirs, canary: theirs.run } : undefined;
    const [recordIsCurrent, sameServer, openIsCurrent] = await Promise.all(
      [onRecord, this.state?.epoch, open].map(
        async (signs) => !!signs && visit.recognizer.recognizes(signs, info),
      ),
    );
    return {
      info: fields,
      onRecord,
      recordIsCurrent,
      sameServer,
      legacyGrants: openIsCurrent ? open : undefined,
    };
  }

  private async compose(visit: Visit, found: Findings): Promise<Heartbeat> {
    const { roster, overlap } = this.server;
    const { onRecord, sameServer, legacyGrants } = found;
    const last = this.state;
    const heartbeat = this.heartbeat(visit, onRecord?.id ?? '');
    // An instance that was not here when slots arrived cannot know whether their locks came with them.
    const unaccounted = this.mustBegin || (!roster.returning && onRecord?.slots !== (visit.slots ?? ''));
    if (!found.recordIsCurrent || unaccounted) Object.assign(heartbeat, await this.begin(visit, found));
    await visit.recognizer.nameScripts(heartbeat.canary ?? onRecord!.canary);
    if (!heartbeat.begin && onRecord?.id === last?.epoch.id) return heartbeat;

    // Only a flush, or a new place for the record, leaves the server, its subscriptions and its role as they were.
    const flushed = sameServer && !last!.epoch.quiet && visit.recognizer.sign !== 'replica';
    const heardAll = flushed && !unaccounted && (await this.server.heardAllSince(last!.sentAt));
    // Release 0.1.0 does not notice a flush, and may not have waited for this instance after a restart.
    const overtaken = (flushed && last!.legacy) || (!found.recordIsCurrent && legacyGrants !== undefined);
    const recalled = heartbeat.begin ? undefined : onRecord?.recalled;
    const memory = roster.returning ? { ...roster.recall(heardAll, sameServer, recalled), overtaken } : {};
    return { ...heartbeat, ...memory, version: 0, overlap: flushed ? 0 : overlap };
  }

  private async begin(visit: Visit, found: Findings): Promise<Partial<Heartbeat>> {
    const { info, onRecord, sameServer, legacyGrants } = found;
    const usesCache = visit.recognizer.sign === 'script-cache';
    // Beside release 0.1.0 only our record is new, and nobody knows of a loss of data.
    const continues = !onRecord && !this.server.roster.returning && legacyGrants !== undefined;
    // A canary that is still good is kept, so that the script cache does not grow with every flush.
    let canary: string | undefined;
    if (continues && usesCache) canary = legacyGrants.canary;
    else if (sameServer) canary = (usesCache ? undefined : onRecord?.canary) ?? this.state!.epoch.canary;
    return { ...(await visit.recognizer.mark(info, canary)), begin: newName(), continues };
  }

  private heartbeat(visit: Visit, expected: string): Heartbeat {
    const { instance, names } = this.context;
    return {
      instance: instance.id,
      longest: instance.longestLease(),
      channel: this.server.rosterChannel,
      expected,
      overlap: 0,
      restored: this.restored,
      version: this.server.roster.versionIn(expected),
      legacyField: legacyField(visit),
      legacyChannel: names.legacyPrefix,
      scans: visit.scans,
      scannedTo: visit.scannedTo,
      slots: visit.slots,
    };
  }

  private accept(
    { record, legacyRecord }: Visit,
    { heard, longest }: Heartbeat,
    welcome: Welcome,
    { info, sameServer }: Pick<Findings, 'info' | 'sameServer'>,
  ): ServerState {
    const sentAt = this.askedAt;
    this.server.roster.update(welcome, sentAt);
    // What was heard is told only to an epoch that this instance did not know.
    return (this.state = {
      ...welcome,
      record,
      legacyRecord,
      info,
      sameServer,
      sentAt,
      announced: longest,
      changed: !!heard,
    });
  }

  private send(records: Records, heartbeat: Partial<Heartbeat>): Promise<Welcome | undefined> {
    this.askedAt = now();
    return sendHeartbeat(this.server.connection, records, heartbeat);
  }
}

function legacyField({ recognizer }: Visit): Heartbeat['legacyField'] {
  return recognizer.sign === 'info-in-script' ? 'state1' : 'canary1';
}

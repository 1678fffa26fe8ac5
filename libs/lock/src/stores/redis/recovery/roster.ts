import { createHash } from 'node:crypto';
import { now } from '../../../core/time/clock.js';
import { OUT_OF_TOUCH } from '../../../core/time/time-limits.js';
import type { Announcement, HeartbeatReply, Members, Memory } from './heartbeat.js';

/** This instance's copy of a server's roster. It outlasts the server, so that a successor can be told whom to wait for. */
export class Roster {
  private everRead = false;
  /** A connection died in silence, so other instances may have joined unheard. */
  private unsure = false;
  private members: Members = {};
  private idle = new Set<string>();
  /** The local time at which the last heartbeat that was answered was sent. */
  private confirmedAt = -Infinity;
  private droppedAt = 0;
  /** The epoch and the version of which `members` and `idle` are a copy. */
  private copied = { epoch: '', version: 0 };
  private fleetLongest = 0;
  private wholeAt: number | undefined;
  /** The local time at which the epoch of that copy began, or a little before. */
  private epochBeganAt = -Infinity;
  private abandonedEpoch = '';
  /** What has been announced since the roster was last read, and when. */
  private readonly announced = new Map<string, { longest: number; at: number }>();

  /** For a new Cluster primary, which may have taken over from any of the others. */
  static union(rosters: Roster[]): Roster {
    const all = new Roster();
    all.unsure = rosters.length > 0 && rosters.every(({ unsure }) => unsure);
    for (const roster of rosters) {
      all.everRead ||= roster.everRead;
      all.fleetLongest = Math.max(all.fleetLongest, roster.fleetLongest);
      for (const [id, longest] of Object.entries(roster.everyone())) {
        all.members[id] = Math.max(all.members[id] ?? 0, longest);
      }
    }
    return all;
  }

  /** Whether this instance has been on the roster before, here or on a predecessor of this server. */
  get returning(): boolean {
    return this.everRead;
  }

  /** The longest lease in the fleet. */
  get longest(): number {
    return this.fleetLongest;
  }

  /** The server's time of the last reading outside a quiet period. During one, the roster is still being pieced together. */
  get readAt(): number | undefined {
    return this.wholeAt;
  }

  get size(): number {
    return Object.keys(this.members).length;
  }

  versionIn(epoch: string): number {
    return epoch === this.copied.epoch ? this.copied.version : 0;
  }

  /** Whether this instance has moved on from that epoch, which began at that local time, or from a later one. */
  isPast(epoch: string, beganAt: number): boolean {
    return epoch === this.copied.epoch ? epoch === this.abandonedEpoch : beganAt < this.epochBeganAt;
  }

  /** Locks may be granted elsewhere from now on, so the present epoch must never be believed again. */
  leaveEpoch(): void {
    this.abandonedEpoch = this.copied.epoch;
  }

  mayHaveMissedJoins(): void {
    this.unsure = true;
  }

  /** The members that were idle at that local time or later. */
  idleSince(time: number): ReadonlySet<string> {
    return this.confirmedAt >= time ? this.idle : new Set();
  }

  /** Gives whether a member has changed in a way that only reading the roster shows. */
  hear({ instance, longest, epoch, version }: Announcement): boolean {
    // An announcement does not say whether its sender is idle, since release 0.2.0 would not understand it.
    const mustRead = longest > 0 && instance in this.members;
    // If no change was missed, the copy stays exact, and the next heartbeat need not read the whole roster.
    if (!mustRead && epoch === this.copied.epoch && version === this.copied.version + 1) {
      this.copied = { epoch, version };
      if (longest > 0) this.members[instance] = longest;
      else delete this.members[instance];
    }
    // A shard that has no record gets no heartbeats, so `update` would never clear its old announcements.
    for (const [id, { at }] of this.announced) if (at < now() - 2 * OUT_OF_TOUCH) this.announced.delete(id);
    this.announced.set(instance, { longest, at: now() });
    return mustRead;
  }

  /** Takes the reply to a heartbeat that was sent at the local time `sentAt`. */
  update({ members, idleMembers, longest, epoch, now: serverTime }: HeartbeatReply, sentAt: number): void {
    this.epochBeganAt = sentAt - (serverTime - epoch.since);
    if (!epoch.quiet) this.wholeAt = serverTime;
    if (members) {
      this.members = members;
      this.idle = new Set(idleMembers);
      this.copied = { epoch: epoch.id, version: epoch.version };
    }
    this.confirmedAt = sentAt;
    this.droppedAt = Math.max(this.droppedAt, epoch.droppedAt);
    this.fleetLongest = longest;
    this.everRead = true;
    this.unsure &&= epoch.quiet;
    // An announcement that came after `sentAt` may be newer than this reply, so it is kept.
    for (const [id, { at }] of this.announced) if (at < sentAt) this.announced.delete(id);
  }

  /** Most instances remember the same members, so these are left out if `stored` is their digest already. */
  recall(heardAll: boolean, idleMembers: string[], stored: string | undefined): Memory {
    const members = this.everyone();
    const recalled = createHash('sha256')
      .update([...Object.entries(members), ...idleMembers].map(String).sort().join())
      .digest('base64url');
    const otherwise = this.unsure ? 'unsure' : 'recent';
    const memory: Memory = { coverage: heardAll ? 'complete' : otherwise, droppedAt: this.droppedAt };
    return recalled === stored ? memory : { ...memory, members, idleMembers, recalled };
  }

  private everyone(): Members {
    const members = { ...this.members };
    for (const [id, { longest }] of this.announced) {
      if (longest > 0) members[id] = Math.max(members[id] ?? 0, longest);
      else delete members[id];
    }
    return members;
  }
}

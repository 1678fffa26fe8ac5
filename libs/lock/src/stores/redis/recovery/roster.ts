import { createHash } from 'node:crypto';
import { now } from '../../../core/clock.js';
import { OUT_OF_TOUCH } from '../../../core/time-limits.js';
import type { Announcement, Members, Memory, Welcome } from './heartbeat.js';

/** What this instance remembers of who uses a range of keys, from one of its servers to the next. */
export class Roster {
  /** It has used these keys before. */
  returning = false;
  /** Its connection died in silence, so others may have joined unheard. */
  unsure = false;
  private members: Members = {};
  /** The epoch and the version of which `members` is a copy. */
  private copied = { epoch: '', version: 0 };
  private longest = 0;
  private legacy = false;
  /** When release 0.1.0 seemed to join, until a later heartbeat has shown whether it did. */
  private suspectedAt: number | undefined;
  /** A flush has wiped out what would show that. */
  private suspectFlushed = false;
  /** What has been announced since the roster was last read, and when. */
  private readonly announced = new Map<string, { longest: number; at: number }>();

  /** For a server that may stand in for any of theirs. */
  static union(rosters: Roster[]): Roster {
    const all = new Roster();
    all.unsure = rosters.length > 0 && rosters.every(({ unsure }) => unsure);
    for (const roster of rosters) {
      all.returning ||= roster.returning;
      all.legacy ||= roster.legacy;
      all.suspectedAt ??= roster.suspectedAt;
      all.longest = Math.max(all.longest, roster.longest);
      for (const [id, longest] of Object.entries(roster.everyone())) {
        all.members[id] = Math.max(all.members[id] ?? 0, longest);
      }
    }
    return all;
  }

  get size(): number {
    return Object.keys(this.members).length;
  }

  versionIn(epoch: string): number {
    return epoch === this.copied.epoch ? this.copied.version : 0;
  }

  hear({ instance, longest, epoch, version }: Announcement): void {
    // Whoever has missed no change need not read the whole roster again.
    if (epoch === this.copied.epoch && version === this.copied.version + 1) {
      this.copied = { epoch, version };
      if (longest > 0) this.members[instance] = longest;
      else delete this.members[instance];
    }
    // A shard that has no record is never greeted, so nothing else would clear these.
    for (const [id, { at }] of this.announced) if (at < now() - 2 * OUT_OF_TOUCH) this.announced.delete(id);
    this.announced.set(instance, { longest, at: now() });
  }

  suspectLegacy(): void {
    this.suspectedAt = now();
  }

  hearOfFlush(): void {
    this.suspectFlushed = this.suspectedAt !== undefined;
  }

  /** An announcement may have overtaken the answer to a heartbeat that was sent before it. */
  update({ members, longest, legacy, epoch }: Welcome, sentAt: number): void {
    this.members = members ?? this.members;
    if (members) this.copied = { epoch: epoch.id, version: epoch.version };
    this.longest = longest;
    this.legacy = legacy;
    if ((this.suspectedAt ?? 0) < sentAt) this.suspectedAt = undefined;
    this.suspectFlushed &&= this.suspectedAt !== undefined;
    this.returning = true;
    this.unsure &&= epoch.quiet;
    for (const [id, { at }] of this.announced) if (at < sentAt) this.announced.delete(id);
  }

  /** Most instances remember the same members, so they are left out if the record has their digest already. */
  recall(heardAll: boolean, sameServer: boolean, onRecord: string | undefined): Memory {
    const heard = heardAll ? 'all' : this.unsure ? 'unsure' : 'most';
    const members = this.everyone();
    const recalled = createHash('sha256')
      .update(Object.entries(members).map(String).sort().join())
      .digest('base64url');
    // On a server that has kept running and was not flushed, what seemed a write was the record being deleted or moved.
    const heardOfLegacy =
      this.legacy || this.suspectFlushed || (this.suspectedAt !== undefined && !sameServer);
    const memory: Memory = { heardLongest: this.longest, heardOfLegacy, heard };
    return recalled === onRecord ? memory : { ...memory, members, recalled };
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

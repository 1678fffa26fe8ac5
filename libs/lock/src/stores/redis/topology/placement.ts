import type { Pending } from '../batching/operation.js';
import { Roster } from '../recovery/roster.js';

/** A server's place in its topology. */
export interface Placement {
  readonly roster: Roster;
  /** Tells its wake-ups from those of other shards, since a Cluster sends every message to all of them. */
  readonly shard: number;
  /** The first of a series of names that falls on it. A Cluster node with no slot yet has none. */
  localName(series: (number: number) => string): string | undefined;
  /** Set under Sentinel and Cluster. `replicas` counts those that could be promoted. */
  readonly witnesses?: { ask(): void; replicas(): number };
  readonly cluster?: {
    /** Follows a MOVED or an ASK. */
    redirect(pending: Pending, error: Error): void;
    /** The slot of this name is leaving. */
    moving(name: string): void;
    /** Whether it still has such a slot. */
    hasMoving(): boolean;
    /** A digest of the slots that it has. */
    slots(): string;
  };
}

/** The place of a server that has every key. */
export function wholeKeyspace(): Placement {
  return { roster: new Roster(), shard: 1, localName: (series) => series(0) };
}

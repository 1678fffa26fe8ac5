import type { Pending } from '../batching/operation.js';
import { Idleness } from '../recovery/idleness.js';
import { Roster } from '../recovery/roster.js';

/** A server's place in its topology. */
export interface Placement {
  readonly roster: Roster;
  /** Shared by all shards. */
  readonly idleness: Idleness;
  /** Tells its wake-ups from those of other shards, since a Cluster sends every message to all of them. */
  readonly shard: number;
  /** The first of a series of names that falls on this server. A Cluster node with no slot yet has none. */
  localName(series: (number: number) => string): string | undefined;
  /** The Sentinels or Cluster nodes that say whether this server is the primary. */
  readonly witnesses?: {
    ask(): void;
    /** How many replicas could be promoted. */
    replicas(): number;
    /** What an operator can do when the witnesses cannot confirm the primary. */
    hint?(): Error | undefined;
  };
  readonly cluster?: {
    /** Follows a MOVED or an ASK. */
    redirect(pending: Pending, error: Error): void;
    /** The slot of this name is leaving. */
    moving(name: string): void;
    /** A digest of the slots that it has. */
    slots(): string;
  };
}

/** Whether `error` says that the slot of `name` is leaving the server. `localName` then avoids that slot. */
export function slotIsLeaving({ cluster }: Placement, name: string | undefined, error: Error): boolean {
  if (!name || !cluster || !/^(MOVED|ASK|TRYAGAIN) /.test(error.message)) return false;
  cluster.moving(name);
  return true;
}

/** The place of a server that has every key. */
export function wholeKeyspace(): Placement {
  const roster = new Roster();
  return { roster, idleness: new Idleness(() => [roster]), shard: 1, localName: (series) => series(0) };
}

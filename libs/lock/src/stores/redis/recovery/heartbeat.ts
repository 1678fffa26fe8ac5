// The arguments of the heartbeat script, and its reply.
import type { Connection } from '../connection/connection.js';
import type { Argument } from '../connection/ioredis.js';
import type { Records } from '../names.js';
import { HEARTBEAT } from '../scripts/heartbeat.js';

/** Identifies one server process in one role. A restart or a promotion changes it. */
export interface ServerIdentity {
  /** `run_id` and `master_replid`, or empty where INFO does not give them. */
  run: string;
  replid: string;
  /** Names a script that was cached on the server. From Redis 7, scripts are neither saved nor replicated. */
  canary: string;
}

/** A stretch of time in which one server lost no write. Times are by the server's clock. */
export interface Epoch extends ServerIdentity {
  id: string;
  since: number;
  /** It began on data from an earlier epoch, which may include holders that have ended. */
  inherited: boolean;
  /** Nothing may be granted yet. */
  quiet: boolean;
  /** Until then, a former primary may still be granting. */
  overlapUntil: number;
  /** Grows whenever the roster changes. */
  version: number;
  /** When a member was last pruned, in this epoch or an earlier one. Unlike one that left, it may come back. */
  droppedAt: number;
  /** The ids of instances that have shut down, but may still have claims in inherited data. Each follows a space. */
  left: string;
}

/** The longest lease of each instance, by its id. */
export type Members = Record<string, number>;

/** Published when an instance has joined, lengthened its lease, begun or ceased to be idle, or left. */
export interface Announcement {
  instance: string;
  /** 0 says that the instance has left. */
  longest: number;
  /** The instance has begun a new epoch. */
  began: boolean;
  /** The id of the epoch, and the version of its roster after this change. */
  epoch: string;
  version: number;
}

/** What an instance remembers of the roster. It sends this with its first heartbeat in a new epoch. */
export interface Memory {
  /** Left out if the record already has the same members from another instance. */
  members?: Members;
  /** Those of them that cannot be holding a lock. */
  idleMembers?: string[];
  /** A digest of `members` and `idleMembers`. */
  recalled?: string;
  /**
   * Whether `members` may lack an instance that joined just before the loss.
   * - `'complete'`: no, since every announcement has been received.
   * - `'recent'`: only one that joined in the last moment.
   * - `'unsure'`: yes, since the connection died in silence at some unknown time.
   */
  coverage: 'complete' | 'recent' | 'unsure';
  droppedAt: number;
}

export interface Heartbeat extends Partial<Memory>, Partial<ServerIdentity> {
  instance: string;
  /** `host:pid`, for operators. */
  owner: string;
  /** The sender's longest lease, and the longest that it knows of in the whole fleet. */
  longest: number;
  fleetLongest: number;
  /** The sender has never asked for a lock, or is waiting to take its first. See `Idleness`. */
  idle: boolean;
  waking: boolean;
  /** Where changes to the roster are announced, and where changes to the lease record are. */
  channel: string;
  leaseChannel: string;
  /** The id of the epoch that the sender found in the record, or ''. */
  expected: string;
  /** Ends that epoch, and begins one with this id on the server that `run`, `replid` and `canary` identify. */
  begin?: string;
  /** With `begin` on a record from another process: the server's time at which the sender last read a whole roster. */
  rememberedAt?: number;
  /** How long after the epoch's start a former primary may still be granting. */
  overlap: number;
  /** The id of the epoch in which the sender has put its leases back. */
  restored: string;
  /** The version of the roster that the sender has. */
  version: number;
  /** On Cluster, a digest of the server's slots. */
  slots?: string;
  leaving?: boolean;
  /** With `leaving`: the sender has been in an earlier epoch, so inherited data may have its claims. */
  metLoss?: boolean;
  /** The sender would take a turn at the scan for leftovers. */
  scans: boolean;
  /** Where its last turn ended: a cursor, or 'end'. */
  scannedTo?: string;
}

export interface HeartbeatReply {
  now: number;
  epoch: Epoch;
  /** When the quiet period ends at the latest, as things stand. */
  quietUntil: number;
  /** The quiet period waits for the sender to put its leases back. */
  awaited: boolean;
  /** The longest lease in the whole fleet. */
  longest: number;
  /** The sender was not on the roster. */
  joined: boolean;
  /** Redis did not let the script publish an announcement. */
  publishRefused: boolean;
  /** Given if the roster has changed. */
  members?: Members;
  idleMembers: string[];
  /** For a sender that is waking: the version of the roster that all who matter have read. */
  readByAll?: number;
  /** It is the sender's turn to scan, from this cursor. */
  scanFrom?: string;
}

/** Gives nothing if the server's epoch is not the expected one. */
export async function sendHeartbeat(
  connection: Connection,
  { record, leaseRecord }: Records,
  heartbeat: Partial<Heartbeat>,
): Promise<HeartbeatReply | undefined> {
  const args = [2, record, leaseRecord, ...encodeHeartbeat(heartbeat)];
  const reply = await connection.call('evalsha', [HEARTBEAT.sha, ...args]).catch((error: Error) => {
    if (!error.message.includes('NOSCRIPT')) throw error;
    return connection.call('eval', [HEARTBEAT.text, ...args]);
  });
  return Array.isArray(reply) ? decodeReply(fieldsOf(reply)) : undefined;
}

function encodeHeartbeat({ members = {}, idleMembers = [], ...rest }: Partial<Heartbeat>): Argument[] {
  const given = Object.entries(rest).filter(([, value]) => value !== undefined && value !== false);
  const remembered = Object.entries(members).map(([id, longest]) => [`m:${id}`, longest]);
  return [...given, ...remembered, ...idleMembers.map((id) => [`i:${id}`, 1])].flat().map(String);
}

function decodeReply(fields: Record<string, string>): HeartbeatReply {
  const number = (name: string): number => Number(fields[name]);
  const flag = (name: string): boolean => fields[name] === '1';
  const idsAfter = (prefix: string): string[] =>
    Object.keys(fields).flatMap((name) => (name.startsWith(prefix) ? name.slice(prefix.length) : []));
  const members = idsAfter('m:').map((id) => [id, number(`m:${id}`)] as const);
  return {
    now: number('now'),
    epoch: {
      id: fields.id,
      run: fields.run,
      replid: fields.replid,
      canary: fields.canary,
      since: number('since'),
      inherited: flag('inherited'),
      quiet: flag('quiet'),
      overlapUntil: number('overlapUntil'),
      version: number('version'),
      droppedAt: number('droppedAt'),
      left: fields.left,
    },
    quietUntil: number('quietUntil'),
    awaited: flag('awaited'),
    longest: number('longest'),
    joined: flag('joined'),
    publishRefused: flag('publishRefused'),
    members: members.length > 0 ? Object.fromEntries(members) : undefined,
    idleMembers: idsAfter('i:'),
    readByAll: fields.readByAll ? number('readByAll') : undefined,
    scanFrom: fields.scanFrom,
  };
}

/** Reads a reply in which names and values alternate. */
export function fieldsOf(reply: unknown): Record<string, string> {
  const flat = reply as string[];
  return Object.fromEntries(flat.flatMap((name, index) => (index % 2 ? [] : [[name, flat[index + 1]]])));
}

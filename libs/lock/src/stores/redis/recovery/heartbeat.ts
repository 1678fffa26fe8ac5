// What an instance and the heartbeat script say to each other.
import type { Connection } from '../connection/connection.js';
import type { Argument } from '../connection/ioredis.js';
import type { Records } from '../names.js';
import { HEARTBEAT } from '../scripts/heartbeat.js';

/** What shows that a server is still the one that it was. */
export interface Signs {
  /** `run_id` and `master_replid`, or empty where INFO does not give them. */
  run: string;
  replid: string;
  /** Names a script that was cached on it. From Redis 7, scripts are neither saved nor replicated. */
  canary: string;
}

/** A stretch of time in which one server lost no write. Times are by its clock. */
export interface Epoch extends Signs {
  id: string;
  since: number;
  /** It began on data from an earlier epoch, which may include holders that have ended. */
  inherited: boolean;
  /** Nothing may be granted yet. */
  quiet: boolean;
  /** Release 0.1.0 may have granted locks since the loss, so no lease may be put back. */
  overtaken: boolean;
  /** Until then, a deposed primary may still be granting. */
  overlapUntil: number;
  /** Grows whenever the roster changes. */
  version: number;
}

/** The longest lease of each instance, by its id. */
export type Members = Record<string, number>;

/** An instance has joined, lengthened its lease or left. */
export interface Announcement {
  instance: string;
  /** 0 says that it has left. */
  longest: number;
  /** It found that the server had lost data. */
  began: boolean;
  /** The id of the epoch, and the version of its roster after this change. */
  epoch: string;
  version: number;
}

/** What an instance tells an epoch that is not the one it last knew. */
export interface Memory {
  /** Left out if the record already has these. */
  members?: Members;
  /** A digest of `members`. */
  recalled?: string;
  heardLongest: number;
  heardOfLegacy: boolean;
  /** `'all'`: it has heard of every joiner. `'unsure'`: its connection died in silence, so it may have missed some. */
  heard: 'all' | 'most' | 'unsure';
}

export interface Heartbeat extends Partial<Memory>, Partial<Signs> {
  instance: string;
  longest: number;
  /** Where changes to the roster are announced. */
  channel: string;
  /** The id of the epoch that the instance found on record, or ''. */
  expected: string;
  /** That epoch is over, and one with this id and the given signs begins. */
  begin?: string;
  overtaken?: boolean;
  /** Only its record is new, so it needs no quiet period. */
  continues?: boolean;
  /** How long a deposed primary could go on being believed. */
  overlap: number;
  /** The id of the epoch in which it has put its leases back. */
  restored: string;
  /** The version of the roster that it has. */
  version: number;
  /** The field in which release 0.1.0 would keep this server's epoch. */
  legacyField: 'state1' | 'canary1';
  /** Where our own writes to that field are announced. */
  legacyChannel: string;
  /** On Cluster, a digest of the server's slots. */
  slots?: string;
  leaving?: boolean;
  /** It would take a turn at the scan for leftovers. */
  scans: boolean;
  /** Where its last turn ended: a cursor, or 'end'. */
  scannedTo?: string;
}

export interface Welcome {
  now: number;
  epoch: Epoch;
  /** When the quiet period ends at the latest, as things stand. */
  quietUntil: number;
  /** The quiet period waits for this instance. */
  awaited: boolean;
  longest: number;
  /** Instances of release 0.1.0 have been seen lately. */
  legacy: boolean;
  /** It was not on the roster. */
  joined: boolean;
  /** An announcement was refused. */
  unannounced: boolean;
  /** Given if the roster has changed. */
  members?: Members;
  /** It is this instance's turn to scan, from this cursor. */
  scanFrom?: string;
}

/** Gives nothing if the server's epoch is not the expected one. */
export async function sendHeartbeat(
  connection: Connection,
  { record, legacyRecord }: Records,
  heartbeat: Partial<Heartbeat>,
): Promise<Welcome | undefined> {
  const args = [2, record, legacyRecord, ...encodeHeartbeat(heartbeat)];
  const reply = await connection.call('evalsha', [HEARTBEAT.sha, ...args]).catch((error: Error) => {
    if (!error.message.includes('NOSCRIPT')) throw error;
    return connection.call('eval', [HEARTBEAT.text, ...args]);
  });
  return Array.isArray(reply) ? decodeWelcome(reply as string[]) : undefined;
}

function encodeHeartbeat({ members = {}, ...rest }: Partial<Heartbeat>): Argument[] {
  const given = Object.entries(rest).filter(([, value]) => value !== undefined && value !== false);
  const remembered = Object.entries(members).map(([id, longest]) => [`m:${id}`, longest]);
  return [...given, ...remembered].flat().map(String);
}

function decodeWelcome(reply: string[]): Welcome {
  const fields = fieldsOf(reply);
  const { id, run, replid, canary, scanFrom } = fields;
  const number = (name: string): number => Number(fields[name]);
  const flag = (name: string): boolean => fields[name] === '1';
  const members = Object.keys(fields).filter((name) => name.startsWith('m:'));
  return {
    now: number('now'),
    epoch: {
      ...{
        id,
        run,
        replid,
        canary,
        since: number('since'),
        inherited: flag('inherited'),
        overtaken: flag('overtaken'),
      },
      ...{ quiet: flag('quiet'), overlapUntil: number('overlapUntil'), version: number('version') },
    },
    quietUntil: number('quietUntil'),
    awaited: flag('awaited'),
    longest: number('longest'),
    legacy: number('legacyUntil') > 0,
    joined: flag('joined'),
    unannounced: flag('unannounced'),
    members:
      members.length > 0
        ? Object.fromEntries(members.map((name) => [name.slice(2), number(name)]))
        : undefined,
    scanFrom,
  };
}

/** Reads a reply in which names and values alternate. */
export function fieldsOf(reply: unknown): Record<string, string> {
  const flat = reply as string[];
  return Object.fromEntries(flat.flatMap((name, index) => (index % 2 ? [] : [[name, flat[index + 1]]])));
}

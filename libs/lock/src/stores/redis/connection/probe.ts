// Finds out what a server can do by doing it, since neither its version nor its vendor's name tells.
import { REPLICA_WAIT } from '../../../core/time/time-limits.js';
import { encodeBatch } from '../batching/batch.js';
import type { Connection } from './connection.js';
import { type Argument, isReplyError } from './ioredis.js';
import * as operations from '../features/lock-operations.js';
import type { Names } from '../names.js';
import { LOCKS } from '../scripts/locks.js';
import { Mode } from '../scripts/script.js';
import { otherHashing, Seals } from '../recovery/seals.js';
import { SetupError } from '../setup-error.js';

/** How a failover, or a restart from a snapshot, is noticed before a grant is believed. */
export type FailoverSign =
  /** The script reads the replication id. */
  | 'info-in-script'
  /** The script's text names the epoch, and no other server has that text cached. */
  | 'script-cache'
  /** A plain INFO follows each batch. */
  | 'info-behind'
  /** There is no sign, so a grant counts only once a replica has it. */
  | 'replica';

export interface Abilities {
  readonly sign: FailoverSign;
  /** The keys of one call must share a slot. */
  readonly sharded: boolean;
  /** Those slots may be on several shards behind this one address. */
  readonly hidesShards: boolean;
}

export type Info = Partial<Record<string, string>>;

const INFO_IN_SCRIPT = `return redis.call('INFO', 'replication')`;
/** Only Redis 7 and later accept this first line, and only they keep scripts out of replication and snapshots. */
const REDIS_7 = '#!lua flags=no-writes\nreturn 1';
const SAMPLE_KEYS = 16;

/** The fields of INFO, or nothing if the user may not run it. */
export async function readInfo(connection: Connection, ...section: string[]): Promise<Info | undefined> {
  const text = await unlessRefused(connection.call('info', section));
  if (typeof text !== 'string') return undefined;
  return Object.fromEntries([...text.matchAll(/^(\w+):(.*)$/gm)].map(([, name, value]) => [name, value]));
}

/** `key` is a spare name on this server. `routed`: the store knows that it is on a Cluster. */
export async function probe(
  connection: Connection,
  names: Names,
  key: string,
  routed: boolean,
): Promise<Abilities> {
  const run = (text: string): Promise<unknown> => unlessRefused(connection.call('eval', [text, 1, key]));
  // Alone and first: Redis hangs up on a long command from a client that has not logged in.
  const info = await readInfo(connection);
  const keys = await sampleKeys(connection, names);
  if (keys.elsewhere && !routed) throw partOfCluster();
  const sharded = routed || keys.apart;
  const [scriptInfo, redis7] = await Promise.all([
    run(INFO_IN_SCRIPT),
    run(REDIS_7),
    tryLocks(connection, key),
  ]);
  const scriptKnows = String(scriptInfo).includes('master_replid:');
  // A proxy that poses as a Cluster node shows itself by refusing INFO only in scripts, or by having every slot.
  const poses = !scriptKnows && (info !== undefined || !keys.elsewhere);
  const hidesShards = keys.apart && (!routed || poses);
  if (hidesShards) await checkHashing(connection, names, key);
  const able = (sign: FailoverSign): Abilities => ({ sign, sharded, hidesShards });
  // Behind one address, each shard has a replication id of its own.
  const oneServer = routed || !sharded;
  if (oneServer && scriptKnows) return able('info-in-script');
  if (oneServer && info?.master_replid && !redis7) return able('info-behind');
  // A server whose INFO has neither id may only imitate Redis, and its scripts may then outlast a failover.
  if (redis7 && (!info || info.run_id || info.master_replid)) return able('script-cache');

  const replicas = await unlessRefused(connection.call('wait', [1, REPLICA_WAIT], REPLICA_WAIT));
  if (replicas === undefined && redis7) return able('script-cache');
  if (replicas) return able('replica');
  throw new SetupError(
    'this server gives no sign of a restart or failover, and no replica confirms its writes, so two holders could ' +
      'enter. Allow the INFO command, or give it a replica',
  );
}

/** Whether some keys belong `elsewhere`, as on a Cluster node, and whether keys in different slots must go `apart`. */
export async function sampleKeys(
  connection: Connection,
  names: Names,
): Promise<{ elsewhere: boolean; apart: boolean }> {
  const keys = Array.from({ length: SAMPLE_KEYS }, (_, number) => names.probe(number));
  const tries: [string, Argument[]][] = keys.map((key) => ['exists', [key]]);
  tries.push(['eval', ['return 1', keys.length, ...keys]]);
  const refusals = await Promise.all(
    tries.map((each) =>
      connection.call(...each).then(
        () => '',
        (error: Error) => (isReplyError(error) ? error.message : Promise.reject(error)),
      ),
    ),
  );
  return {
    elsewhere: refusals.some((words) => /^(MOVED|CLUSTERDOWN) /.test(words)),
    apart: refusals.some((words) => words.includes('CROSSSLOT')),
  };
}

export function partOfCluster(): SetupError {
  return new SetupError('the server is part of a Redis Cluster; pass an ioredis `Cluster` as `redis`');
}

async function checkHashing(connection: Connection, names: Names, key: string): Promise<void> {
  const seal = new Seals(names, connection).nameFor(key);
  await connection.call('eval', ['return 1', 2, key, seal]).catch((error: Error) => {
    throw error.message.includes('CROSSSLOT') ? otherHashing(key) : error;
  });
}

/** Takes a lock, queues for it and hands it over, all in one call, which leaves nothing behind. */
async function tryLocks(connection: Connection, key: string): Promise<void> {
  const claims = ['one', 'two'].map((id) => ({ key, id, limit: 1, ttl: 1000, fixed: false, active: true }));
  const batch = [
    ...claims.map((claim) => operations.acquire(key, claim, true, Infinity)),
    ...claims.map((claim) => operations.release(key, claim)),
  ];
  const header = {
    sentAt: 0,
    notAfter: Number.MAX_SAFE_INTEGER,
    checkedUntil: 0,
    replid: '',
    expires: true,
    mode: Mode.Open,
    sender: 'probe probe probe',
  };
  const reply = (await connection.call('eval', encodeBatch(LOCKS.text, header, batch))) as unknown[];
  const fault = reply.slice(2, 2 + batch.length).find((outcome) => typeof outcome === 'string');
  if (fault) throw Object.assign(new Error(fault), { name: 'ReplyError' });
}

/** Gives nothing for a command that the server does not have or allow. A temporary refusal is thrown. */
function unlessRefused(call: Promise<unknown>): Promise<unknown> {
  return call.catch((error: Error) => {
    const passing = /^(LOADING|BUSY|MASTERDOWN|CLUSTERDOWN|TRYAGAIN|MOVED|ASK|NOAUTH) /.test(error.message);
    if (passing || !isReplyError(error)) throw error;
  });
}

// Judges a Redis for the command line. It tries what start-up tries, but joins no roster and leaves no key behind.
import { orAfter } from '../core/time/clock.js';
import { describe } from '../core/log.js';
import { DEFAULT_WAIT } from '../core/time/time-limits.js';
import { Connection } from '../stores/redis/connection/connection.js';
import { evictionRisk, type EvictionSettings } from '../stores/redis/connection/eviction.js';
import { sendHeartbeat } from '../stores/redis/recovery/heartbeat.js';
import { isReplyError } from '../stores/redis/connection/ioredis.js';
import { scanPage } from '../stores/redis/cleanup/leftover-scan.js';
import type { Names, Records } from '../stores/redis/names.js';
import { type FailoverSign, type Info, probe, readInfo } from '../stores/redis/connection/probe.js';
import { newName } from '../stores/redis/recovery/recognizer.js';
import { HEARTBEAT } from '../stores/redis/scripts/heartbeat.js';
import type { Server } from '../stores/redis/server.js';
import { setupError } from '../stores/redis/setup-error.js';
import { fail, type Finding, ok, warn } from './finding.js';
import { idleReplicas, staleSentinelEntries } from './replication.js';

export interface Member {
  readonly id: string;
  /** Its `host:pid`, or its id if it has not said that. */
  readonly name: string;
  readonly unseenFor: number;
  /** The quiet period waits for it. */
  readonly awaited: boolean;
}

export interface Checkup {
  readonly findings: Finding[];
  readonly info?: Info;
  /** Several shards are behind its address. */
  readonly sharded?: boolean;
  /** Set if the checks ran to their end. */
  readonly roster?: Member[];
}

const SIGNS: Record<FailoverSign, string> = {
  'info-in-script': 'noticed by the lock script, which reads the replication id',
  'info-behind': 'noticed by an INFO that follows each batch',
  'script-cache': 'noticed by the script cache, which a promoted replica does not have',
  replica: 'leaves no sign, so each grant waits until a replica has it',
};

export async function checkServer(server: Server, names: Names, stated: EvictionSettings): Promise<Checkup> {
  const { connection, placement } = server;
  const [leaseRecord, spare] = [placement.localName(names.leaseRecord)!, placement.localName(names.probe)!];
  const findings = staleSentinelEntries(placement);
  try {
    const obstacle = server.obstacle();
    if (obstacle) throw obstacle;
    const info = await readInfo(connection);
    findings.push(version(info), eviction(info, stated), ...(await idleReplicas(info, placement)));
    if (info?.role === 'slave') {
      findings.push(fail('topology', 'a replica, which takes no writes', 'Give the address of its primary'));
      return { findings, info };
    }
    const { sign, sharded } = await probe(connection, names, spare, placement.cluster !== undefined);
    const fields = await tryHeartbeat(connection, names.records(leaseRecord), sign);
    const [seconds] = (await connection.call('time')) as string[];
    findings.push(await permissions(connection, names, info), await wakeUps(connection, names, spare));
    findings.push(ok('failover', SIGNS[sign]));
    return { findings, info, sharded, roster: rosterOf(fields, Number(seconds) * 1000) };
  } catch (error) {
    return { findings: [...findings, faultOf(error as Error, names)] };
  }
}

export function faultOf(error: Error, names: Names): Finding {
  const fault = setupError(error);
  const text = describe(fault ?? error).replace(/^nestjs-locked: /, '');
  const reach = 'Check the address, that Redis is up, and that this host can reach it';
  if (text.includes('SENTINEL RESET')) return fail('connection', text);
  if (!fault) return { ...fail('connection', text, reach), passing: true };
  if (text.includes('lacks a permission')) return fail('permissions', text, aclFix(names));
  if (text.includes('certificate'))
    return fail('connection', text, 'For this command, give that certificate with --ca');
  // The other faults of a set-up say their own fix.
  if (text.includes('failover')) return fail('failover', text);
  return fail(text.includes('Lua') ? 'version' : 'connection', text);
}

function aclFix({ prefix }: Names): string {
  return `Give the Redis user these ACL rules: ~${prefix}* &${prefix}* +@all -@dangerous +info`;
}

function version({ valkey_version: valkey, redis_version: redis }: Info = {}): Finding {
  return ok('version', (valkey && `Valkey ${valkey}`) || (redis && `Redis ${redis}`) || 'not told');
}

function eviction(info: Info = {}, { allowEviction, evictionPolicy }: EvictionSettings): Finding {
  const policy = info.maxmemory_policy ?? evictionPolicy;
  const fix = 'Set maxmemory-policy to noeviction or a volatile-* policy';
  if (!policy) {
    const text =
      'the server does not tell its policy, so check yourself that it is noeviction or a volatile-* one';
    const state =
      'Set `evictionPolicy` to that policy, or the application will not start. Give it to doctor as --eviction-policy';
    return allowEviction ? warn('eviction', text, fix) : fail('eviction', text, state);
  }
  if (evictionRisk({ ...info, maxmemory_policy: policy }))
    return (allowEviction ? warn : fail)('eviction', `${policy} may evict a held lock`, fix);
  return ok('eviction', policy.startsWith('allkeys-') ? `${policy}, safe while no maxmemory is set` : policy);
}

/** Tries the commands that a heartbeat needs, and gives the record. Told of an epoch that never exists, it only reads. */
async function tryHeartbeat(
  connection: Connection,
  records: Records,
  sign: FailoverSign,
): Promise<Record<string, string>> {
  await sendHeartbeat(connection, records, { expected: 'none' });
  if (sign === 'script-cache') {
    await connection.call('script', ['exists', HEARTBEAT.sha]);
    await connection.call('script', ['load', HEARTBEAT.text]);
  }
  return (await connection.call('hgetall', [records.record])) as Record<string, string>;
}

function rosterOf(record: Record<string, string>, time: number): Member[] {
  return Object.entries(record).flatMap(([field, entry]) => {
    if (!field.startsWith('m:')) return [];
    const id = field.slice(2);
    const [, seenAt, awaited, owner] = entry.split(' ');
    return {
      id,
      name: owner || id,
      unseenFor: time - Number(seenAt),
      awaited: record.quiet === '1' && awaited === '1',
    };
  });
}

async function permissions(connection: Connection, names: Names, info: Info | undefined): Promise<Finding> {
  const lacks: string[] = [];
  if (!info)
    lacks.push(
      'without INFO, the eviction policy cannot be checked, and a failover behind a proxy goes unnoticed',
    );
  if (await isRefused(scanPage(connection, '0', names.pattern(''))))
    lacks.push('without SCAN, locks cannot be listed');
  if (lacks.length > 0) return warn('permissions', lacks.join('; '), aclFix(names));
  return ok('permissions', 'the lock script runs, and so do INFO and SCAN');
}

/** Has a script publish a message, as a hand-over does, on a channel that no instance hears. */
async function wakeUps(connection: Connection, names: Names, key: string): Promise<Finding> {
  const channel = names.channel(`doctor:${newName()}`);
  const { client } = connection;
  if (!client) throw connection.cause;
  let listener: Connection | undefined;
  const attempt = new Promise<string | undefined>((resolve, reject) => {
    const publish = `return redis.call('PUBLISH', ARGV[1], '')`;
    const send = async (): Promise<void> => {
      if (await isRefused(listener!.call('subscribe', [channel]))) resolve('SUBSCRIBE is refused');
      else if (await isRefused(connection.call('eval', [publish, 1, key, channel])))
        resolve("a script's PUBLISH is refused");
    };
    listener = new Connection(client.options, {
      up: (subscribed) => {
        subscribed.on('message', () => resolve(undefined));
        send().catch(reject);
      },
    });
  });
  const trouble = await orAfter(attempt, DEFAULT_WAIT, 'a message did not arrive').finally(() =>
    listener?.close(),
  );
  if (!trouble) return ok('wake-ups', 'they arrive');
  const fix = `Where the server allows it, let the user subscribe and publish on ${names.channel('*')}`;
  return warn('wake-ups', `${trouble}, so waiters poll and hand-overs are slower`, fix);
}

function isRefused(call: Promise<unknown>): Promise<boolean> {
  return call.then(
    () => false,
    (error: unknown) => isReplyError(error) || Promise.reject(error),
  );
}

import { Cluster } from 'ioredis';
import { ClaimTable } from '../core/claims/claim-table.js';
import { orAfter } from '../core/time/clock.js';
import { Log } from '../core/log.js';
import { DEFAULT_WAIT } from '../core/time/time-limits.js';
import { majorityOf } from '../stores/quorum/vote.js';
import { checkServer, type Checkup, faultOf, type Member } from './checkup.js';
import type { EvictionSettings } from '../stores/redis/connection/eviction.js';
import { RedisStore } from '../stores/redis/redis-store.js';
import { type RedisTarget, resolveTarget } from '../stores/redis/connection/target.js';
import type { Output } from './commands.js';
import { isPartOfCluster, type Place, reach, type Where } from './connect.js';
import { CHECKS, fail, type Finding, ok, warn } from './finding.js';
import { aligned } from './table.js';

type Examined = Checkup & { readonly address: string };

const SILENT = new Log({ log() {}, warn() {}, error() {} });
/** Release 0.2.0 renews its entry on the roster only every 5 s. */
const SEEN_WITHIN = 10_000;
const NAMES_SHOWN = 10;

/** Says whether a Redis is fit for locks. It fails if start-up would, or if no lock could be granted. */
export async function doctor(place: Place, stated: EvictionSettings): Promise<Output> {
  const all = await reach(place, async (where) => {
    if (where.quorum && where.quorum.length < 3) throw new Error('a quorum needs three or more servers');
    const targets = where.quorum ?? [where.redis!];
    const servers = (await Promise.all(targets.map((each) => examine(each, place.prefix, stated)))).flat();
    const { text } = servers[0].findings.at(-1)!;
    if (!where.quorum && isPartOfCluster(text)) throw new Error(text);
    const own = merged(servers, where);
    const reached = servers.some(({ roster }) => roster);
    return reached ? [...own, topology(servers, where, place), ...instances(servers)] : own;
  });
  const findings = CHECKS.flatMap((name) => all.filter(({ check }) => check === name));
  const fit = findings.every(({ status }) => status !== 'fail');
  const rows = findings.flatMap(({ status, check, text, fix }) => [
    [status === 'fail' ? 'FAIL' : status, check, text],
    ...(fix ? [['', '', `Fix: ${fix}`]] : []),
  ]);
  const text = `${aligned(rows)}\n\nThis Redis is ${fit ? 'fit' : 'not fit'} for locks.`;
  return { data: { fit, findings }, text, failed: !fit };
}

/** Examines each primary that `redis` leads to. */
async function examine(redis: RedisTarget, prefix: string, stated: EvictionSettings): Promise<Examined[]> {
  const settings = { prefix, allowEviction: true, role: 'observer', name: 'Redis' } as const;
  const target = resolveTarget('--url', redis);
  const table = new ClaimTable(
    { connect: (instance) => new RedisStore(instance, target, settings) },
    SILENT,
    DEFAULT_WAIT,
  );
  const store = table.store as RedisStore;
  const failed = (error: Error): Checkup => ({ findings: [faultOf(error, store.names)] });
  try {
    // Each server gives its own fault below.
    await store.open().catch(() => undefined);
    const servers = store.servers();
    const problem = store.problem();
    const gap =
      problem && servers.every((server) => !server.problem()) ? [{ address: '', ...failed(problem) }] : [];
    const silent = failed(new Error('Redis stopped answering'));
    const examined = servers.map(async (server) => ({
      address: server.address,
      ...(await orAfter(checkServer(server, store.names, stated), 3 * DEFAULT_WAIT, silent)),
    }));
    return [...gap, ...(await Promise.all(examined))];
  } finally {
    await store.close();
  }
}

/** Each finding once, with the addresses that it is about unless it is about all. */
function merged(servers: Examined[], { quorum }: Where): Finding[] {
  // A quorum starts, and grants locks, with a minority out of reach.
  const spared = quorum && servers.filter(({ roster }) => roster).length >= majorityOf(quorum);
  const found = new Map<string, { finding: Finding; addresses: string[] }>();
  for (const { address, findings } of servers) {
    for (const each of findings) {
      const finding: Finding = spared && each.passing ? { ...each, status: 'warn' } : each;
      const addresses = found.get(finding.text)?.addresses ?? [];
      found.set(finding.text, { finding, addresses: [...addresses, address] });
    }
  }
  return [...found.values()].map(({ finding: { check, status, text, fix }, addresses }) => {
    const about = addresses.length < servers.length && addresses[0] ? `${addresses.join(', ')}: ` : '';
    return { check, status, text: about + text, fix };
  });
}

function topology(servers: Examined[], { redis, quorum }: Where, { sentinel }: Place): Finding {
  if (quorum) {
    const ids = servers.flatMap((each) => (each.roster ? [each.info?.run_id ?? each.address] : []));
    if (new Set(ids).size === ids.length) return ok('topology', `a quorum of ${quorum.length} servers`);
    const fix = 'Give servers that are independent of one another';
    return fail('topology', 'the quorum names the same server twice', fix);
  }
  if (redis instanceof Cluster) {
    const shards = counted(servers.length, 'shard');
    return ok('topology', `a Cluster of ${shards}; the application must pass an ioredis Cluster, not a URL`);
  }
  const [{ address, info, sharded }] = servers;
  const behindAddress = sharded ? 'shards behind one address' : 'one server';
  const what = sentinel ? 'the primary that the Sentinels name' : behindAddress;
  const replicas = info?.connected_slaves && `, with ${counted(Number(info.connected_slaves), 'replica')}`;
  return ok('topology', `${what}, ${address}${replicas ?? ''}`);
}

function instances(servers: Examined[]): Finding[] {
  const members = servers.flatMap(({ roster = [] }) => roster);
  const namesOf = (wanted: (member: Member) => boolean): string[] => [
    ...new Map(members.filter(wanted).map(({ id, name }) => [id, name])).values(),
  ];
  const present = namesOf(({ unseenFor }) => unseenFor < SEEN_WITHIN);
  const awaited = namesOf((member) => member.awaited);
  const none = 'none is connected. If your application sets `prefix`, give the same --prefix';
  const connected = ok(
    'instances',
    present.length > 0 ? `${present.length} connected: ${listed(present)}` : none,
  );
  if (awaited.length === 0) return [connected];
  const text = `Redis started, failed over or lost data, and its quiet period waits for ${listed(awaited)}`;
  const fix = 'Wait. It ends when they are back, or once their leases must have ended';
  return [connected, warn('instances', text, fix)];
}

function listed(names: string[]): string {
  const rest = names.length > NAMES_SHOWN ? ` and ${names.length - NAMES_SHOWN} more` : '';
  return names.toSorted().slice(0, NAMES_SHOWN).join(', ') + rest;
}

function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? '' : 's'}`;
}

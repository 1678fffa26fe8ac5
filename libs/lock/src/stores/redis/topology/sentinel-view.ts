// What one Sentinel says about the primary, its replicas and the other Sentinels.
import { lookup } from 'node:dns/promises';
import type { Connection, Endpoint } from '../connection/connection.js';
import { readInfo } from '../connection/probe.js';
import { fieldsOf } from '../recovery/heartbeat.js';
import { SetupError } from '../setup-error.js';
import { type Address, nameOf, translated } from './topology.js';

/** A replica or a Sentinel that a Sentinel lists. It stays on that list, also when it is down, until a reset. */
interface Listed extends Address {
  /** Its run id, or '' if it has never answered. */
  readonly id: string;
  readonly down: boolean;
}

export interface SentinelView {
  readonly id: string;
  readonly primary: Address;
  readonly epoch: number;
  /** It thinks that the primary is down. */
  readonly doubts: boolean;
  /** It is about to promote another. */
  readonly replacing: boolean;
  /** By the addresses that they announce, which `natMap` has not been applied to. */
  readonly replicas: Listed[];
  readonly others: Listed[];
}

export async function askSentinel(connection: Connection, { name, natMap }: Endpoint): Promise<SentinelView> {
  const ask = (...args: string[]): Promise<unknown> => connection.call('sentinel', args);
  const [id, named, master, others, replicas] = await Promise.all([
    // Redis 6.0 has no such command.
    ask('myid').catch(async () => (await readInfo(connection, 'server'))?.run_id),
    ask('get-master-addr-by-name', name!),
    ask('master', name!),
    ask('sentinels', name!),
    ask('replicas', name!),
  ]).catch((error: Error) => {
    if (!error.message.includes('No such master')) throw error;
    throw new SetupError(`the Sentinels know no primary by the \`name\` "${name}"`);
  });
  const [host, port] = named as string[];
  const state = fieldsOf(master);
  // Once it has promoted a replica it names that one, while its flags still describe the old primary.
  const flags = state.ip === host && state.port === port ? state.flags : '';
  return {
    id: id as string,
    primary: translated({ host, port: Number(port) }, natMap),
    epoch: Number(state['config-epoch']),
    doubts: flags.includes('_down'),
    replacing: flags.includes('failover_in_progress'),
    replicas: (replicas as unknown[]).map(fieldsOf).map(listed),
    others: (others as unknown[]).map(fieldsOf).map((fields) => {
      const other = listed(fields);
      return { ...other, ...translated(other, natMap) };
    }),
  };
}

/** How many replicas could be promoted. One that is listed under both its host name and its address counts once. */
export function liveReplicas({ replicas }: SentinelView): number {
  return new Set(replicas.filter(({ down }) => !down).map((replica) => replica.id || nameOf(replica))).size;
}

/** Names the entries that these Sentinels have for servers that are down, and says how to remove them. */
export function staleEntries(views: SentinelView[], name: string): { text: string; fix: string } | undefined {
  const kinds = {
    Sentinel: views.flatMap(({ others }) => others),
    replica: views.flatMap(({ replicas }) => replicas),
  };
  const entries = Object.entries(kinds).flatMap(([kind, all]) =>
    all.filter(({ down }) => down).map((entry) => `${kind} ${nameOf(entry)}`),
  );
  if (entries.length === 0) return undefined;
  return {
    text: `the Sentinels still count servers that are down: ${[...new Set(entries)].toSorted().join(', ')}`,
    fix: `If those are gone for good, run SENTINEL RESET ${name} on each Sentinel, 30 s apart`,
  };
}

/** A Sentinel may know a replica by its host name while the primary lists its IP address, or the other way round. */
export async function isAmong(wanted: Address, all: Address[]): Promise<boolean> {
  const hosts = all.filter(({ port }) => port === wanted.port).map(({ host }) => host);
  if (hosts.includes(wanted.host)) return true;
  const [own, ...others] = await Promise.all([wanted.host, ...hosts].map(addressesOf));
  return others.flat().some((address) => own.includes(address));
}

function addressesOf(host: string): Promise<string[]> {
  return lookup(host, { all: true }).then(
    (found) => found.map(({ address }) => address),
    () => [],
  );
}

function listed({ ip, port, runid, flags }: Record<string, string>): Listed {
  return { id: runid, host: ip, port: Number(port), down: flags.includes('s_down') };
}

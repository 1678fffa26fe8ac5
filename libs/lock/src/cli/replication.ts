// The command line's check of a primary's replicas and Sentinels.
import type { Info } from '../stores/redis/connection/probe.js';
import { attachedReplicas } from '../stores/redis/features/replica-check.js';
import type { Placement } from '../stores/redis/topology/placement.js';
import type { SentinelPlacement } from '../stores/redis/topology/sentinel.js';
import { isAmong } from '../stores/redis/topology/sentinel-view.js';
import { nameOf } from '../stores/redis/topology/topology.js';
import { type Finding, warn } from './finding.js';

const REPLICA_FIX =
  'Look at its log and its INFO replication. Results that are stored meanwhile are lost if it is promoted';

/** Entries for servers that have gone count against the Sentinels that are left, until too few confirm the primary. */
export function staleSentinelEntries(placement: Placement | SentinelPlacement): Finding[] {
  const stale = 'staleEntries' in placement && placement.staleEntries();
  return stale ? [warn('replication', stale.text, stale.fix)] : [];
}

export async function idleReplicas(
  info: Info | undefined,
  placement: Placement | SentinelPlacement,
): Promise<Finding[]> {
  const attached = attachedReplicas(info);
  const troubles = attached.flatMap((replica) => {
    if (!replica.online) return `the replica ${nameOf(replica)} is not replicating yet: it is in full sync`;
    return replica.silent
      ? `the replica ${nameOf(replica)} is not replicating: it has stopped answering`
      : [];
  });
  const known = placement.witnesses?.replicas() ?? 0;
  const detached = known - Number(info?.connected_slaves ?? known);
  if (detached > 0) {
    const which =
      detached === 1
        ? 'a replica that could be promoted is'
        : `${detached} replicas that could be promoted are`;
    const names: string[] = [];
    for (const replica of 'listedReplicas' in placement ? placement.listedReplicas() : [])
      if (!(await isAmong(replica, attached))) names.push(nameOf(replica));
    troubles.push(
      `${which} not replicating from this primary${names.length > 0 ? `: ${names.join(', ')}` : ''}`,
    );
  }
  return troubles.map((text) => warn('replication', text, REPLICA_FIX));
}

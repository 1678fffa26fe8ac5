import { REPLICA_WAIT } from '../../../core/time-limits.js';
import type { Verdict } from '../batching/batch-server.js';
import type { Connection } from '../connection/connection.js';
import { readInfo } from '../connection/probe.js';
import { type Placement, slotIsLeaving } from '../topology/placement.js';
import type { RecoverySnapshot } from './snapshot.js';

/** Sends the checks of the epoch that a batch's script cannot make itself. They follow it on the same connection. */
export function checksAfterBatch(
  connection: Connection,
  placement: Placement,
  { state, abilities, info }: RecoverySnapshot,
): Promise<Verdict>[] {
  const checks: Promise<Verdict>[] = [];
  if (!state || !abilities) return checks;
  // The record is in another slot than the batch's keys.
  if (abilities.sharded) {
    const sameEpoch = connection.call('hget', [state.record, 'id']).then(
      (id) => id === state.epoch.id,
      (error: Error) => (slotIsLeaving(placement, state.record, error) ? false : error),
    );
    checks.push(sameEpoch);
  }
  if (abilities.sign === 'info-behind') {
    const reading = readInfo(connection, 'replication');
    checks.push(reading.then((latest) => latest?.master_replid === info?.master_replid));
  } else if (abilities.sign === 'replica') {
    const acknowledged = connection.call('wait', [1, REPLICA_WAIT], REPLICA_WAIT);
    checks.push(acknowledged.then((count) => count !== 0 || new Error('no replica confirmed the write')));
  }
  return checks;
}

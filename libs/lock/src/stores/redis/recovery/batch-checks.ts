import { REPLICA_WAIT, REPLID_GOOD_FOR } from '../../../core/time/time-limits.js';
import type { Header } from '../batching/batch.js';
import type { Context, Operation } from '../batching/operation.js';
import { readInfo } from '../connection/probe.js';
import { JOBS } from '../scripts/jobs.js';
import { LOCKS } from '../scripts/locks.js';
import { BatchState, Mode, recoveredMode } from '../scripts/script.js';
import { type Placement, slotIsLeaving } from '../topology/placement.js';
import type { Membership } from './membership.js';
import { type Seal, Seals } from './seals.js';

/** `true`: the reply may be believed. `false`: the server's epoch has changed. */
export type Verdict = boolean | Error;

/** Makes a batch count only in the epoch that the last heartbeat found, by checks in its script and behind it. */
export class BatchChecks {
  readonly seals: Seals;
  private readonly sender: string;
  /** Until this time, by the server's clock, the script need not read the replication id again. */
  private checkedUntil = 0;

  constructor(
    private readonly context: Context,
    private readonly placement: Placement,
    private readonly membership: Readonly<Membership>,
  ) {
    this.seals = new Seals(context.names, membership.connection);
    this.sender = `${context.instance.id} ${context.instance.owner} ${membership.channel}`;
  }

  /** The seal that the script must find for this operation, where there are seals. */
  sealOf({ key, script }: Operation): Seal | undefined {
    const { state, abilities } = this.membership;
    // Only locks and job turns need the quiet period after a flush, so only they need a seal.
    if (!state || !abilities?.hidesShards || (script !== LOCKS && script !== JOBS)) return undefined;
    return { key: this.seals.nameFor(key), epochId: state.epoch.id, record: state.record };
  }

  header(sentAt: number, expiresAt: number, seal: Seal | undefined): Header {
    const { clock, state, abilities, info, restoreUntil, eviction } = this.membership;
    const restoring = clock.at(sentAt) < restoreUntil;
    const mode = restoring ? Mode.Restoring : this.mode(clock.at(sentAt));
    return {
      sentAt,
      notAfter: Math.min(clock.at(expiresAt), restoring ? restoreUntil : Infinity),
      checkedUntil: this.checkedUntil,
      replid: (state && abilities?.sign === 'info-in-script' && info?.master_replid?.slice(0, 12)) || '',
      check: state && abilities?.sharded === false ? { key: state.record, epochId: state.epoch.id } : seal,
      expires: eviction.expires,
      mode,
      sender: this.sender,
    };
  }

  /** Sends the checks that a batch's script cannot make itself. They follow it on the same connection. */
  afterBatch(): Promise<Verdict>[] {
    const { connection, state, abilities, info } = this.membership;
    const checks: Promise<Verdict>[] = [];
    if (!state || !abilities) return checks;
    // The record is in another slot than the batch's keys.
    if (abilities.sharded) {
      const sameEpoch = connection.call('hget', [state.record, 'id']).then(
        (id) => id === state.epoch.id,
        (error: Error) => (slotIsLeaving(this.placement, state.record, error) ? false : error),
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

  /** Takes the head of a batch's reply. */
  answered(sentAt: number, time: number, batchState: number): void {
    const { clock } = this.membership;
    // A late batch may mean that the server's clock has jumped forward.
    if (batchState === BatchState.Late) clock.set(sentAt, time);
    else clock.refine(sentAt, time);
    if (batchState === BatchState.Checked) this.checkedUntil = time + REPLID_GOOD_FOR;
  }

  private mode(serverTime: number): string {
    const { state, incomplete } = this.membership;
    if (incomplete) return Mode.Quiet;
    if (this.context.settings.role === 'observer') return Mode.Looking;
    if (!state?.epoch.inherited) return Mode.Open;
    const { since, left } = state.epoch;
    return recoveredMode(since, serverTime < since + 2 * state.longest, left);
  }
}

import { now } from '../../../core/time/clock.js';
import { channels } from '../../../core/events.js';
import type { DataLoss, Grant } from '../../../core/contract/store.js';
import { restore } from '../features/lock-operations.js';
import type { Context } from '../batching/operation.js';
import type { Connection } from '../connection/connection.js';
import type { ServerState } from './heartbeat-sender.js';
import { putBack } from './put-back.js';

/** Takes this instance through one server's loss of data: it puts back leases, job turns and results, and resumes. */
export class Restorer {
  /** The local time from which the server has been known to grant in the present epoch. */
  openSince = Infinity;
  /** The id of the epoch in which everything has been put back. */
  restored = '';
  /** The id of the epoch in which that has started. */
  private started = '';
  /** Data was lost, and the quiet period that followed has not ended yet. */
  private recovering = false;
  private recordsRestored: Promise<void> | undefined;
  private closed = false;

  /** `done` is called once everything is back, which the next heartbeat must report. */
  constructor(
    private readonly context: Context,
    private readonly connection: Connection,
    private readonly done: () => void,
  ) {}

  /** Takes what a heartbeat found, and what the one before it found. */
  update(state: ServerState, last: ServerState | undefined): void {
    const { context } = this;
    if (last?.epoch.quiet && (!state.epoch.quiet || state.changed)) reportQuietPeriod(last, state.now);
    if (state.changed) {
      this.started = '';
      this.recovering = true;
      this.openSince = Infinity;
      context.instance.dataLost(kindOfLoss(state));
      // Job turns and results go back even if the quiet period is over.
      this.recordsRestored = context.restoreRecords(this.connection, state.sameServer);
    }
    if (state.awaited && this.started !== state.epoch.id) void this.restore(state);
  }

  /** The server may have changed. */
  doubt(): void {
    this.openSince = Infinity;
  }

  /** A heartbeat has found the server granting. After a doubt or a loss, waiters and holders then ask again. */
  granting(): void {
    if (this.openSince < Infinity) return;
    this.openSince = Math.floor(now());
    this.context.instance.recheck();
    if (this.recovering) this.context.instance.recovered();
    this.recovering = false;
  }

  /** The server's time until which a lost lease may be put back, or 0. After it, the quiet period may be over. */
  deadline({ awaited, keysDeleted, epoch, announced }: ServerState): number {
    return awaited && !keysDeleted && this.restored !== epoch.id ? epoch.overlapUntil + announced : 0;
  }

  close(): void {
    this.closed = true;
  }

  private async restore({ epoch, keysDeleted }: ServerState): Promise<void> {
    const wanted = (): boolean => this.started === epoch.id && !this.closed;
    this.started = epoch.id;
    await Promise.all([restoreLeases(this.context, wanted, keysDeleted), this.recordsRestored]);
    if (!wanted()) return;
    this.restored = epoch.id;
    this.done();
  }
}

function kindOfLoss({ keysDeleted, epoch }: ServerState): DataLoss {
  if (keysDeleted) return 'deletion';
  return epoch.quiet ? 'in time' : 'late';
}

function reportQuietPeriod({ epoch, quietUntil }: ServerState, endedBy: number): void {
  if (!channels.quiet.hasSubscribers) return;
  channels.quiet.publish({ lasted: Math.max(Math.min(endedBy, quietUntil) - epoch.since, 0) });
}

/**
 * Writes each of this instance's leases again. Returns when every lease is in Redis or its holder has been told, or
 * when that is no longer `wanted`. It covers all shards, since the slot map can be out of date while a slot moves.
 * `keysDeleted`: the server takes no lost lease back, and will not wait for one to end.
 */
export async function restoreLeases(
  context: Context,
  wanted: () => boolean,
  keysDeleted = false,
): Promise<void> {
  const { instance, names, settings } = context;
  const restoreOne = async (lease: Grant): Promise<void> => {
    const reply = await putBack(
      () => lease.active && wanted(),
      () => context.submit(restore(names.lock(lease.key), lease)),
    );
    // On a quorum the other members may still have the lease, unless its key has been deleted there too.
    if (reply?.status === 'gone' && (settings.role === 'alone' || keysDeleted))
      instance.revoked(lease.id, 'Redis no longer has it');
  };
  await Promise.all(Array.from(instance.leases(), restoreOne));
}

import type { Failure } from '../../../core/contract/store.js';
import type { Connection } from '../connection/connection.js';
import type { Operation, Pending, ServerStatus } from './operation.js';
import type { BatchChecks, Verdict } from '../recovery/batch-checks.js';
import type { Membership } from '../recovery/membership.js';

/** What a batcher needs of its server. */
export interface BatchServer extends ServerStatus {
  readonly connection: Connection;
  readonly membership: Readonly<Membership>;
  readonly checks: BatchChecks;
  /** The keys of one call must share a slot. */
  readonly sharded: boolean;
  /** Whether its keys may have an expiry in Redis. */
  readonly expires: boolean;
  /** Why this operation may not be sent, whatever else works. */
  refusal(operation: Operation): Failure | undefined;
  /** Which operations may be sent now. */
  accepts(): 'all' | 'upkeep' | 'none';
  /** Why operations are held up, if not just by their number. */
  obstacle(): Error | undefined;
  /** Sends whatever has to follow a batch before its reply counts. Gives nothing if it counts as it is. */
  confirm(sentAt: number): Promise<Verdict> | undefined;
  /** The key belongs to another server. */
  redirect(pending: Pending, error: Error): void;
}

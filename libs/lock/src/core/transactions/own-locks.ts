// What a call's own chain and transactions hold already, and whether the call may join that.
import type { ClaimTable } from '../claims/claim-table.js';
import { now } from '../time/clock.js';
import type { Deadline } from '../time/deadline.js';
import { DEFAULT_WAIT } from '../time/time-limits.js';
import { currentEmitter } from './emitter.js';
import { LockBusyError } from '../errors.js';
import { HeldLock } from '../holding/held-lock.js';
import type { LockRequest } from '../claims/lock-request.js';
import { type Entry, inTime, type Joiner } from '../holding/reentry.js';
import { allEnded, awaitedBy, stillOpen, type Transaction } from './transaction.js';
import type { SharedClaim } from './transaction-claims.js';

export class OwnLocks {
  /** The transactions that the call is inside, and those of them that keep its lock. */
  readonly transactions: readonly Transaction[];
  readonly keptBy: readonly Transaction[];
  /**
   * How long the call may wait for its own chain or transactions. A listener waits for minutes by default, but not for an
   * emitter that is waiting for it.
   */
  patience = Infinity;
  private chain: HeldLock[];

  constructor(
    private readonly table: ClaimTable,
    private readonly request: LockRequest,
  ) {
    this.chain = HeldLock.chain(table);
    this.transactions = table.transactions.open();
    const isKept = request.writes && request.settings.untilCommit;
    this.keptBy = isKept ? awaitedBy(request.policy, this.transactions) : [];
  }

  /** Whether the caller holds any lock, in its chain or through a transaction. */
  get any(): boolean {
    return this.chain.length > 0 || this.transactions.some(({ keepsLocks }) => keepsLocks);
  }

  /** Whether the call would join a lock on `key`, and not ask the store. */
  joins(key: string): boolean {
    return Boolean(this.joinable(key)) || this.table.sharedClaims.find(this.transactions, key).length > 0;
  }

  /** Whether a wait for `key` is a wait for the call's own chain. */
  blocks(key: string): boolean {
    const lease = this.entryOf(key)?.lease;
    if (!lease?.active || this.joinable(key)) return false;
    // With permits, another holder may free a place, so waiting is no deadlock.
    const limit = Math.min(lease.limit, this.request.settings.limit);
    return limit === 1 || limit === Infinity;
  }

  /** When the call's wait for `key` ends. */
  waitEndFor(key: string, { waitEnd }: Deadline): number {
    return this.patience < Infinity && this.blocks(key) ? Math.min(waitEnd, now() + this.patience) : waitEnd;
  }

  /** Whether the call is a listener's, and must `waitForEmitter` before it takes one of `keys`. */
  mayJoinEmitter(keys: readonly string[]): boolean {
    return currentEmitter() !== undefined && keys.some((key) => this.joins(key) || this.blocks(key));
  }

  async waitForEmitter(keys: readonly string[], deadline: Deadline): Promise<void> {
    const { locks, transactions, joinsFrom } = await currentEmitter()!;
    const emitterHas = (key: string): boolean => {
      const own = this.entryOf(key);
      if (own) return locks.some((lock) => lock.entryOf(key) === own);
      return this.table.sharedClaims.find(transactions, key).length > 0;
    };
    if (joinsFrom > now() && keys.some(emitterHas) && stillOpen(transactions).length > 0) {
      const waitEnd = Math.min(joinsFrom, deadline.waitEnd);
      const haveEnded = await inTime(allEnded(transactions), { deadline, waitEnd });
      if (!haveEnded && waitEnd < joinsFrom) throw new LockBusyError(deadline.key, this.request.settings.ttl);
    }
    if (joinsFrom === 0 && keys.some(emitterHas)) this.patience = DEFAULT_WAIT;
    if (joinsFrom === Infinity) this.chain = this.chain.filter((lock) => !locks.includes(lock));
  }

  joinOr(claim: () => Promise<Entry>, key: string, joiner: Joiner): Promise<Entry> {
    if (this.transactions.length > 0) return this.joinInTransaction(claim, key, joiner);
    return this.joinable(key)?.reenter(joiner) ?? claim();
  }

  private async joinInTransaction(claim: () => Promise<Entry>, key: string, joiner: Joiner): Promise<Entry> {
    const { sharedClaims } = this.table;
    // A call from inside the work on this key follows `reentrant`, also in a transaction.
    if (this.entryOf(key)) return this.joinable(key)?.reenter(joiner) ?? claim();
    const over = new Set<SharedClaim>();
    for (;;) {
      const shared = sharedClaims.find(this.transactions, key).find((each) => !over.has(each));
      if (!shared) return sharedClaims.share(this.keptBy, key, claim());
      if (!(await inTime(shared, joiner))) throw new LockBusyError(key, this.request.settings.ttl);
      const entry = await shared;
      if (entry?.inUse) return entry.reenter(joiner);
      // That claim may have been refused at a rollback, and this call has been queuing behind it.
      if (!entry) joiner.onDelayed(true);
      over.add(shared);
    }
  }

  /** The innermost entry that the call's chain has on `key`. */
  private entryOf(key: string): Entry | undefined {
    return this.chain.find((lock) => lock.entryOf(key)?.inUse)?.entryOf(key);
  }

  /** A call joins only a lock at least as strict as the one it asks for, so a reader never becomes a writer. */
  private joinable(key: string): Entry | undefined {
    const { reentrant, limit } = this.request.settings;
    const entry = reentrant ? this.entryOf(key) : undefined;
    return entry && entry.lease.limit <= limit && !entry.lease.leaving ? entry : undefined;
  }
}

import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { ClaimIndex } from './claim-index.js';
import { now, sleep } from '../time/clock.js';
import type { EndedLease, Lease, LeaseTable } from '../holding/lease.js';
import type { Log } from '../log.js';
import type { Note } from '../note.js';
import type { LockStore } from '../contract/recipe-store.js';
import { Scheduler } from '../time/scheduler.js';
import type { Claim, DataLoss, Instance } from '../contract/store.js';
import { DEFAULT_WAIT, GRACE, OUT_OF_TOUCH, RETRY_LATER } from '../time/time-limits.js';
import { Transactions } from '../transactions/transaction.js';
import { TransactionClaims } from '../transactions/transaction-claims.js';
import type { Waiter, WaitQueue } from './wait-queue.js';

/** How many ended fixed leases an instance remembers. The oldest are forgotten first. */
const ENDED_MAX = 10_000;

/** This instance's waiters and holders. It passes the store's wake-ups on to them, and takes them out of the store. */
export class ClaimTable implements Instance, LeaseTable {
  readonly id = randomBytes(9).toString('hex');
  readonly owner = `${hostname().replace(/\s/g, '_')}:${process.pid}`;
  readonly scheduler = new Scheduler();
  readonly waiters = new ClaimIndex<Waiter>();
  readonly holders = new ClaimIndex<Lease>();
  /** By key. */
  readonly queues = new Map<string, WaitQueue>();
  readonly transactions = new Transactions();
  readonly sharedClaims = new TransactionClaims();
  readonly store: ReturnType<LockStore['connect']>;
  /** How often the store has lost data. A grant that was asked for before a loss is not used after it. */
  losses = 0;
  recoveries = 0;
  /** Releases that the store has not answered yet. */
  releasing = 0;
  /** Which new claims shutdown still allows. */
  admits: 'all' | 'nested' | 'none' = 'all';
  closed = false;
  /**
   * The fixed leases that this instance has ended. A snapshot or a replica may bring one back, and no holder would
   * then take it out, so they are ended again after a loss of data.
   */
  private readonly ended = new Set<EndedLease>();
  private serial = 0;
  private longest: number;
  private longestUntil = Infinity;

  constructor(
    store: LockStore,
    readonly log: Log,
    private readonly defaultTtl: number,
    readonly noteFor: (label: string) => Note = (label) => ({ label }),
  ) {
    this.longest = defaultTtl;
    this.store = store.connect(this);
  }

  newId(): string {
    return `${this.id}.${++this.serial}`;
  }

  leases(): Iterable<Lease> {
    return this.holders.values();
  }

  remember(lease: Lease): void {
    this.holders.add(lease);
  }

  forget(lease: Lease): void {
    this.holders.delete(lease);
  }

  rememberEnd(lease: EndedLease): void {
    this.ended.add(lease);
    if (this.ended.size > ENDED_MAX) this.ended.delete(this.ended.values().next().value!);
  }

  /** Called before asking for a lease, since other instances must know how long to wait for this one. */
  expectLease(span: number): void {
    if (span < this.longest || span <= this.defaultTtl) return;
    this.longest = span;
    this.longestUntil = now() + OUT_OF_TOUCH;
  }

  longestLease(): number {
    if (now() > this.longestUntil) {
      this.longest = this.defaultTtl;
      this.longestUntil = Infinity;
      for (const { ttl } of this.waiters.values()) this.expectLease(ttl);
      for (const lease of this.holders.values()) this.expectLease(Math.max(lease.ttl, lease.timeLeft()));
    }
    return Math.min(this.longest, OUT_OF_TOUCH);
  }

  granted(key: string, id: string, token: number, after: number | undefined): void {
    const waiter = this.waiters.get(id);
    if (waiter) {
      if (after !== undefined) waiter.handover = { status: 'granted', token, after };
      waiter.wake();
      return;
    }
    // On a quorum, each try of a waiter has the waiter's id and `/…`.
    if (this.waiters.get(id.replace(/\/[^/]*$/, ''))) return;
    // The store missed or forgot this claim's end, and others would wait out its lease.
    this.withdraw(endedClaim(key, id));
  }

  revoked(id: string, why = 'it was released by force'): void {
    this.holders.get(id)?.revoke(why);
    const waiter = this.waiters.get(id);
    if (!waiter) return;
    waiter.handover = undefined;
    waiter.wake();
  }

  recheck(): void {
    for (const queue of this.queues.values()) queue.wakeFirst();
  }

  dataLost(loss: DataLoss): void {
    this.losses++;
    if (loss === 'in time') this.recoveries++;
    if (loss === 'deletion') for (const lease of this.holders.values()) lease.metDeletion = true;
    this.recheck();
  }

  recovered(): void {
    // A renewal shows whether a holder came back too late, or is one too many for its lock.
    for (const lease of this.holders.values()) lease.renewNow();
    for (const lease of this.ended) {
      if (now() < lease.until) void this.endAgain(lease);
      else this.ended.delete(lease);
    }
  }

  withdraw(claim: Claim): void {
    if (!this.holders.get(claim.id)) void this.keepReleasing(claim);
  }

  private async endAgain({ key, id, byPublicId }: EndedLease): Promise<void> {
    for (const end = now() + DEFAULT_WAIT; !this.closed && now() < end; await sleep(RETRY_LATER)) {
      const reply = await (byPublicId ? this.store.evict(key, id) : this.store.release(endedClaim(key, id)));
      if (reply.status !== 'unavailable') return;
    }
  }

  /** Tries until the store answers, or the claim would have ended by itself. Nobody waits for it but shutdown. */
  private async keepReleasing(claim: Claim): Promise<void> {
    this.releasing++;
    for (const end = now() + claim.ttl + GRACE; !this.closed && now() < end; await sleep(RETRY_LATER)) {
      if ((await this.store.release(claim)).status !== 'unavailable') break;
      this.store.leaveBehind?.(claim);
    }
    this.releasing--;
  }
}

/** Enough of a claim to take it out of the store. */
function endedClaim(key: string, id: string): Claim {
  return { key, id, limit: 1, ttl: 0, fixed: false, active: false };
}

import { haveEnded, stillOpen, Transaction, visible } from '../../core/transactions/transaction.js';
import type { StoredResult } from '../../core/contract/result-store.js';

/** `'rolledBack'`: the innermost database transaction was, which proves that the work's writes are undone. */
export type Verdict = 'committed' | 'rolledBack' | 'failed';

/**
 * The one call that an instance sends to the lock for a key. Its duplicates there wait for this, and not in Redis.
 * It also follows the transactions around that call, since its result stands only if they commit.
 */
export class Flight {
  /** Some outer code has given up on the call, or has made it again, while its work was running. */
  abandoned = false;
  /** Some outer code has ended while outer code inside it was still running. */
  timedOut = false;
  /** The work has returned or thrown, so outer code that ends from now on may have rolled it back. */
  workEnded = false;
  /** Set once the call has ended: with the key's result, or with nothing if it failed. */
  private landed: { result: StoredResult | undefined } | undefined = undefined;
  /** Those who wait for the work to return, or for the call to be abandoned or to end. */
  private readonly waiters: (() => void)[] = [];
  /** Gives the result that waits for the commit, from the work's return until the call has ended. */
  private pending: (() => StoredResult) | undefined = undefined;
  /** A transaction ended during the work, whose later writes no rollback has undone. */
  private outlived = false;
  /**
   * Each transaction, innermost first, and the one whose outcome counts for this call. Outer code gets a private copy,
   * so that a retry can fail this call without ending the real one.
   */
  private readonly outcomes = new Map<Transaction, Transaction>();

  /** `transactions` are those that the result waits for, outermost first. */
  constructor(transactions: readonly Transaction[]) {
    const layers = transactions.filter(({ outerCode }) => outerCode);
    for (const transaction of transactions.toReversed())
      this.outcomes.set(transaction, transaction.outerCode ? this.follow(transaction, layers) : transaction);
  }

  get hasLanded(): boolean {
    return this.landed !== undefined;
  }

  async result(): Promise<StoredResult | undefined> {
    while (!this.landed) await this.change();
    return this.landed.result;
  }

  async whenAbandoned(): Promise<undefined> {
    while (!this.abandoned) await this.change();
  }

  /** The work has returned. Gives the transactions that can still undo it, outermost first. */
  workReturned(pending: () => StoredResult): Transaction[] {
    this.pending = pending;
    this.outlived = [...this.outcomes.keys()].some(({ open }) => !open);
    this.announce();
    return [...this.outcomes.keys()].reverse();
  }

  land(result: StoredResult | undefined): void {
    // `pending` leads to the whole request, which the map of flights would keep until a full garbage collection.
    this.pending = undefined;
    this.landed = { result };
    this.announce();
  }

  async verdict(): Promise<Verdict> {
    let mayHaveWritten = this.outlived;
    for (const [{ outerCode, kind }, { ended }] of this.outcomes) {
      if ((await ended) !== 'committed')
        return mayHaveWritten || outerCode || kind === 'closing' ? 'failed' : 'rolledBack';
      mayHaveWritten ||= !outerCode && kind !== 'savepoint';
    }
    return 'committed';
  }

  /** Does not wait for a transaction that is still open. One in middleware ends only after the response has. */
  async whenStored(): Promise<void> {
    if (await haveEnded([...this.outcomes.keys()])) await this.result();
  }

  /** For a duplicate inside `around`. Waiting for a transaction that it is inside itself would never end. */
  async resultFor(around: readonly Transaction[]): Promise<StoredResult | undefined> {
    const shared = stillOpen(visible(around)).filter((transaction) => this.outcomes.has(transaction));
    if (shared.length === 0) return this.result();
    // Outer code that tries again during the work waits for that try, which waits for this call's result.
    if (!this.pending) this.leave(shared.filter(({ outerCode }) => outerCode));
    while (!this.pending && !this.landed) await this.change();
    const { pending } = this;
    for (const [transaction, own] of pending ? this.outcomes : []) {
      if (shared.includes(transaction) && transaction.open) {
        if (!transaction.outerCode) return pending!();
        // What made the outer code try again may have been a rollback.
        void own.end('failed');
      }
      if ((await own.ended) !== 'committed') break;
    }
    return this.result();
  }

  private follow(layer: Transaction, layers: readonly Transaction[]): Transaction {
    const copy = new Transaction();
    void layer.ended.then((outcome) => {
      void copy.end(outcome);
      this.allowForTimeout(layer, layers);
    });
    return copy;
  }

  /**
   * Outer code that ends before the code inside it is a timeout. The work goes on, and the retry needs its result.
   * So the result no longer waits for the timeout, nor for outer code that passes its error on at once, as a logger does.
   * Outer code that first waits for something may be rolling back, and its failure still counts.
   */
  private allowForTimeout(ended: Transaction, layers: readonly Transaction[]): void {
    const inside = layers.slice(layers.indexOf(ended) + 1);
    this.timedOut ||= inside.some(({ open }) => open);
    if (this.workEnded || inside.some(({ open }) => !open)) return;
    this.leave([ended]);
    process.nextTick(() => this.workEnded || this.leave(layers.filter(({ open }) => !open)));
  }

  private leave(outerCode: Transaction[]): void {
    for (const transaction of outerCode) this.outcomes.delete(transaction);
    this.abandoned ||= outerCode.length > 0;
    this.announce();
  }

  private change(): Promise<void> {
    return new Promise((wake) => this.waiters.push(wake));
  }

  private announce(): void {
    for (const wake of this.waiters.splice(0)) wake();
  }
}

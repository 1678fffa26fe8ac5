// A transaction claims each key once, and its calls take turns under that claim. A second claim would wait for the
// first, which is kept until the commit, which waits for the second.
import type { Entry } from '../holding/reentry.js';
import type { Transaction } from './transaction.js';

/** Gives the transaction's entry once it is granted, or nothing if the claim failed. */
export type SharedClaim = Promise<Entry | undefined>;

/** One instance's claims, by transaction and key. */
export class TransactionClaims {
  private readonly claims = new WeakMap<Transaction, Map<string, SharedClaim>>();

  find(transactions: readonly Transaction[], key: string): SharedClaim[] {
    return transactions.flatMap((each) => (each.open && this.claims.get(each)?.get(key)) || []);
  }

  /** Makes `claim` the transactions' own. Gives the entry of the call that made it, which has the first turn. */
  share(transactions: readonly Transaction[], key: string, claim: Promise<Entry>): Promise<Entry> {
    const firstTurn = claim.then((entry) => entry.share());
    const shared = firstTurn.then(
      ({ outer }) => outer,
      () => undefined,
    );
    for (const transaction of transactions)
      this.claims.set(transaction, (this.claims.get(transaction) ?? new Map()).set(key, shared));
    return firstTurn;
  }
}

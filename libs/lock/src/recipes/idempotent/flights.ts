import type { Transaction } from '../../core/transactions/transaction.js';
import type { Flight } from './flight.js';

/** One instance's flights, and which of them a call should wait for. */
export class Flights {
  private readonly byKey = new Map<string, Flight>();
  /** The last flight that each transaction has made for a key. */
  private readonly byTransaction = new WeakMap<Transaction, Map<string, Flight>>();

  /**
   * A transaction whose flight has landed may still keep the key's lock. Another call's flight would be waiting for
   * that, so the transaction's next try does not follow it.
   */
  find(key: string, transactions: readonly Transaction[]): Flight | undefined {
    const own = transactions.flatMap((each) => this.byTransaction.get(each)?.get(key) ?? []);
    return own.length > 0 ? own.find(({ hasLanded }) => !hasLanded) : this.byKey.get(key);
  }

  add(key: string, transactions: readonly Transaction[], flight: Flight): void {
    if (!this.byKey.has(key)) this.byKey.set(key, flight);
    for (const each of transactions)
      this.byTransaction.set(each, (this.byTransaction.get(each) ?? new Map()).set(key, flight));
  }

  remove(key: string, flight: Flight): void {
    if (this.byKey.get(key) === flight) this.byKey.delete(key);
  }
}

import { AsyncLocalStorage } from 'node:async_hooks';
import { inspect } from 'node:util';
import { type Cancellation, Canceller } from '../time/cancellation.js';
import { detached, now } from '../time/clock.js';
import { LockLostError, LockUnavailableError } from '../errors.js';
import { channels, type LockEvent } from '../events.js';
import type { Lease, LeaseTable, LossListener } from './lease.js';
import type { Lock } from '../lock.js';
import { describe } from '../log.js';
import { type Entry, leaveAll } from './reentry.js';
import { type Answer, type Claim, type LastWrite, publicId, type Reply } from '../contract/store.js';
import { allEnded, stillOpen, Transaction } from '../transactions/transaction.js';
import { type Duration, leaseLength } from '../values.js';

const context = new AsyncLocalStorage<HeldLock>();

/** The `Lock` of one call, over one lease for each key. Its fields are private so that logging it shows no secret. */
export class HeldLock implements Lock, LossListener {
  readonly #table: LeaseTable;
  readonly #keys: readonly string[];
  /** In the order of the keys. */
  readonly #entries: readonly Entry[];
  readonly #label: string;
  readonly #since: number;
  #keptBy: readonly Transaction[];
  /** A call that cannot read what those transactions have written must not join it before they have ended. */
  #guardsWrites = true;
  /** The lock that its caller holds, which may be another application's. */
  #caller = HeldLock.#firstInUse(context.getStore());
  /** The call has given the lock up. A transaction may still keep its leases. */
  #workDone = false;
  /** No transaction keeps the leases any more. */
  #ended = false;
  /** The work goes on after it has returned, so `release` must wait. */
  #outlasting = false;
  #loss: LockLostError | undefined;
  #controller: AbortController | undefined;
  #canceller: Canceller | undefined;

  constructor(
    table: LeaseTable,
    keys: readonly string[],
    entries: readonly Entry[],
    label: string,
    since: number,
    keptBy: readonly Transaction[],
  ) {
    this.#keptBy = keptBy;
    this.#since = since;
    this.#table = table;
    this.#keys = keys;
    this.#entries = entries;
    this.#label = label;
    for (const { lease } of entries) lease.listeners.add(this);
  }

  /** The locks that the present call chain holds, innermost first. With `table`, only those of that instance. */
  static chain(table?: LeaseTable): HeldLock[] {
    const chain: HeldLock[] = [];
    for (let lock = HeldLock.#firstInUse(context.getStore()); lock; lock = lock.#caller) {
      // Unlinks ended callers, or work that keeps starting more work would retain them all.
      lock.#caller = HeldLock.#firstInUse(lock.#caller);
      if (!table || lock.#table === table) chain.push(lock);
    }
    return chain;
  }

  static #firstInUse(from: HeldLock | undefined): HeldLock | undefined {
    let lock = from;
    while (lock && lock.#workDone && !lock.#entries.some(({ inUse }) => inUse)) lock = lock.#caller;
    return lock;
  }

  get key(): string {
    return this.#keys[0];
  }

  get keys(): readonly string[] {
    return this.#keys;
  }

  get id(): string {
    return publicId((this.#entries.find(({ first }) => first) ?? this.#entries[0]).lease.id);
  }

  get token(): number {
    return this.#entries[0].lease.token;
  }

  get tokens(): Record<string, number> {
    return Object.fromEntries(this.#entries.map(({ lease }) => [lease.key, lease.token]));
  }

  /** Made on demand: most work never looks at it. */
  get signal(): AbortSignal {
    this.#checkLeases();
    this.#controller ??= new AbortController();
    if (this.#loss) this.#controller.abort(this.#loss);
    return this.#controller.signal;
  }

  /** Ends a wait of our own if the lock is lost, at less cost than `signal`. */
  get cancellation(): Cancellation {
    this.#checkLeases();
    this.#canceller ??= new Canceller();
    if (this.#loss) this.#canceller.cancel(this.#loss);
    return this.#canceller;
  }

  get released(): boolean {
    return this.#workDone;
  }

  get loss(): LockLostError | undefined {
    this.#checkLeases();
    return this.#loss;
  }

  /** The transactions that were open around its call, and that keep it. */
  get keptBy(): readonly Transaction[] {
    return this.#keptBy;
  }

  entryOf(key: string): Entry | undefined {
    return this.#entries[this.#keys.indexOf(key)];
  }

  /** Runs `work` with this as the innermost lock of its call chain. */
  within<T>(work: () => T): T {
    return context.run(this, work);
  }

  async extend(ttl?: Duration): Promise<void> {
    const span = ttl === undefined ? undefined : leaseLength(ttl);
    if (this.#workDone) throw new LockLostError(this.key, new Error('it was released'));
    const troubles = await Promise.all(this.#entries.map(({ lease }) => lease.extend(span ?? lease.ttl)));
    const trouble = troubles.find(Boolean);
    if (trouble) throw new LockUnavailableError(this.key, trouble);
  }

  release(): Promise<boolean> {
    if (this.#workDone || this.#outlasting) return Promise.resolve(false);
    const transactions = stillOpen(this.#keptBy);
    if (transactions.length < this.#keptBy.length) this.#logIfLeftBehind();
    if (transactions.length > 0 && !this.loss) this.#keepUntilEnded(transactions);
    else this.#end(now());
    this.#workDone = true;
    return leaveAll(this.#entries);
  }

  /** Sends the work's last write. That is given the claim to release, if nothing else needs the lock afterwards. */
  lastWrite<T>(write: (releases?: Claim) => Reply<LastWrite<T>>): Reply<Answer<T>> {
    const [entry] = this.#entries;
    const last = this.#entries.length === 1 && entry.alone && !this.#outlasting && this.#keptBy.length === 0;
    return last ? entry.lease.releaseWith(write) : write();
  }

  /** For work that waits for its transactions by itself, and then knows whether they still need the lock. */
  keepFor(what: 'next try' | 'nothing'): void {
    this.#guardsWrites = false;
    this.#keptBy = what === 'nothing' ? [] : stillOpen(this.#keptBy);
  }

  /** Puts the release off until `rest` has settled. It is for work that goes on after it has returned. */
  outlast(rest: Promise<void>): void {
    this.#outlasting = true;
    void rest.then(() => {
      this.#outlasting = false;
      return this.release();
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.release();
  }

  /** Fires the signal while the lock is still held. */
  interrupt(reason: Error): void {
    const controller = (this.#controller ??= new AbortController());
    detached(() => controller.abort(reason));
  }

  lost(lease: Lease): void {
    if (this.#loss) return;
    const error = (this.#loss = new LockLostError(lease.key, lease.loss));
    if (this.#controller) this.interrupt(error);
    this.#canceller?.cancel(error);
    if (!lease.handedOn) {
      this.#logLoss(lease);
      this.publish('lost', { held: now() - this.#since, error });
    }
    // The work has been told to stop. If it hangs, its other keys must not be renewed for ever.
    for (const entry of this.#entries)
      if (entry.first) entry.lease.revoke('another key of its call was lost');
  }

  publish(name: 'granted' | 'released' | 'lost' | 'succeeded', details: Partial<LockEvent>): void {
    if (!channels[name].hasSubscribers) return;
    const { key, keys, id, token } = this;
    channels[name].publish({ key, keys, label: this.#label, id, token, ...details });
  }

  /** What `JSON.stringify` gives: enough for another process to adopt or release a fixed lease. */
  toJSON(): Pick<Lock, 'key' | 'keys' | 'id' | 'token' | 'tokens'> {
    return { key: this.key, keys: this.keys, id: this.id, token: this.token, tokens: this.tokens };
  }

  [inspect.custom](): string {
    return `Lock ${inspect({ key: this.key, id: this.id, token: this.token }, { breakLength: Infinity })}`;
  }

  #keepUntilEnded(transactions: readonly Transaction[]): void {
    const releases = this.#entries.map((entry) => entry.keepFor(this.#guardsWrites ? transactions : []));
    const released = allEnded(transactions).then(() => {
      this.#end(now());
      return Promise.all(releases.map((release) => release()));
    });
    Transaction.keep({ transactions, lock: this, released });
  }

  #end(time: number): void {
    this.#checkLeases(time);
    this.#ended = true;
    this.publish('released', { held: time - this.#since, error: this.#loss });
    for (const { lease } of this.#entries) {
      // The last listener stays, to hear if the release finds the lease gone.
      if (lease.listeners.size > 1) lease.listeners.delete(this);
    }
  }

  /** Work that has joined a transaction's lock may read the old rows if that transaction commits without it. */
  #logIfLeftBehind(): void {
    const joined = this.#entries.find(({ first }) => !first);
    if (!joined || this.#keptBy.every(({ open, outerCode }) => open || outerCode)) return;
    const message = `${this.#label} joined the lock "${joined.lease.key}" in a transaction that ended without waiting for it`;
    this.#table.log.write('error', 'unawaited', `${message}. Await the call, or make it after the commit`);
  }

  #logLoss(lost: Lease): void {
    const { log } = this.#table;
    const meta = lost.note?.meta;
    const who = meta ? `${this.#label} ${JSON.stringify(meta)}` : this.#label;
    log.write('warn', 'lost', `Lock "${lost.key}" was lost: ${describe(lost.loss)} (${who})`);
    // The other keys are logged under another topic, so that one call with many keys hides no other call's loss.
    for (const { lease, first } of this.#entries) {
      if (lease !== lost && first)
        log.write('warn', 'lost with', `Lock "${lease.key}" was lost with "${lost.key}"`);
    }
  }

  #checkLeases(time?: number): void {
    if (!this.#ended) for (const { lease } of this.#entries) lease.checkNotLost(time);
  }
}

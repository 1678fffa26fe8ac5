// A lock that is released before its transaction commits lets the next holder read the old rows. So a lock, and an
// idempotent call's result, wait for the transactions that are open around their call.
import { AsyncLocalStorage } from 'node:async_hooks';
import { setImmediate } from 'node:timers/promises';
import { LockLostError } from '../errors.js';

export type Outcome = 'committed' | 'failed';

/** Other people's decorators or interceptors around one method. Any of them may commit. */
export interface OuterCode {
  /** The method's own decorators. Only their locks and results wait for this code. */
  readonly policies: readonly object[];
}

/** A lock whose work has ended, and that waits for transactions. */
export interface Kept {
  /** Outermost first. */
  readonly transactions: readonly Transaction[];
  readonly lock: { readonly loss: LockLostError | undefined };
  /** Settles once the lock has been released. It never rejects. */
  readonly released: Promise<unknown>;
}

/** Gives the transactions of one package that the calling code is inside. */
export type TransactionSource = () => Iterable<Transaction>;

const context = new AsyncLocalStorage<readonly Transaction[]>();
const NONE: readonly Transaction[] = [];

/** Anything that may commit: a database's transaction, or the outer code around a method. */
export class Transaction {
  private static count = 0;
  /** Sorts transactions from the outermost to the innermost. */
  readonly order = ++Transaction.count;
  readonly ended: Promise<Outcome>;
  /** Set once it has ended. */
  outcome: Outcome | undefined = undefined;
  /** It has a connection of its own, as with REQUIRES_NEW, and so cannot read what those around it have written. */
  separate = false;
  /**
   * A `'savepoint'` that succeeds can still be undone by the transaction around it. A `'closing'` one is the last moment
   * of a transaction, in which code may be writing through another connection, so its failure proves no rollback.
   */
  kind: 'whole' | 'savepoint' | 'closing' = 'whole';
  private announce!: (outcome: Outcome) => void;
  private readonly kept: Kept[] = [];

  /** Without `outerCode` it is a database's transaction, and a failure means a rollback. */
  constructor(readonly outerCode?: OuterCode) {
    this.ended = new Promise((resolve) => (this.announce = resolve));
  }

  get open(): boolean {
    return this.outcome === undefined;
  }

  /** Whether any lock is waiting for it. */
  get keepsLocks(): boolean {
    return this.kept.length > 0;
  }

  /** Registers a kept lock with its transactions. Each reports the lock's loss, and the last to end awaits its release. */
  static keep(kept: Kept): void {
    for (const transaction of kept.transactions) transaction.kept.push(kept);
  }

  /** Gives a part of it, which ends with it at the latest. */
  part(kind: Transaction['kind']): Transaction {
    const part = Object.assign(new Transaction(), { kind });
    void this.ended.then((outcome) => part.end(outcome));
    return part;
  }

  /** Runs `work` inside it. */
  within<T>(work: () => T): T {
    return context.run([...new Set(stillOpen(context.getStore() ?? NONE)).add(this)], work);
  }

  /** Settles once the locks that waited only for this are released. Gives the first loss among its locks. */
  async end(outcome: Outcome): Promise<LockLostError | undefined> {
    if (!this.open) return undefined;
    this.outcome = outcome;
    this.announce(outcome);
    const kept = this.kept.splice(0);
    const release = async ({ transactions, released }: Kept): Promise<unknown> => {
      // An inner transaction does not wait for those around it.
      const isLast =
        transactions[0] === this ? await haveEnded(transactions) : stillOpen(transactions).length === 0;
      return isLast && released;
    };
    await Promise.all(kept.map(release));
    return kept.map(({ lock }) => lock.loss).find(Boolean);
  }

  /** Ends it as committed. Gives `value`, or throws if a lock was lost before the commit. */
  async commit<T>(value: T): Promise<T> {
    const loss = await this.end('committed');
    if (loss) throw new LockLostError(loss.key, loss.cause, value);
    return value;
  }
}

/** How one instance finds the transactions around a call. */
export class Transactions {
  private readonly sources: TransactionSource[] = [];

  addSource(source: TransactionSource): void {
    this.sources.push(source);
  }

  /** Those that the calling code is inside, outermost first. Work that outlives a transaction is outside it. */
  open(): readonly Transaction[] {
    const all = [...(context.getStore() ?? NONE)];
    for (const source of this.sources) all.push(...source());
    return all.length === 0 ? NONE : stillOpen(all).sort((one, other) => one.order - other.order);
  }

  begin(outerCode?: OuterCode): Transaction {
    // A source creates its `Transaction` when first asked. Asking now makes the outer ones sort before this one.
    this.open();
    return new Transaction(outerCode);
  }

  /** Runs `work`, which has committed if it succeeds. */
  async run<T>(work: () => T | PromiseLike<T>): Promise<T> {
    const transaction = this.begin();
    let value: T;
    try {
      // Resolved inside the context, since some thenables, such as Prisma's, start when `then` is called.
      value = await transaction.within(() => Promise.resolve(work()));
    } catch (error) {
      await transaction.end('failed');
      throw error;
    }
    return transaction.commit(value);
  }

  /** The outer code that is running around `policy`, outermost first. */
  outerCodeOf(policy: object): Transaction[] {
    return stillOpen(context.getStore() ?? NONE).filter((each) => isOuterCodeOf(policy, each));
  }

  /** Runs `work` with `own` as the outer code around `policy`, whatever the async context says. */
  withOuterCode<T>(policy: object, own: readonly Transaction[], work: () => T): T {
    const others = (context.getStore() ?? NONE).filter((each) => !isOuterCodeOf(policy, each));
    return context.run([...others, ...own], work);
  }
}

function isOuterCodeOf(policy: object, { outerCode }: Transaction): boolean {
  return outerCode?.policies.includes(policy) === true;
}

/** Of the transactions around some code, those in which it reads and writes. */
export function visible(transactions: readonly Transaction[]): readonly Transaction[] {
  const from = transactions.findLastIndex(({ separate }) => separate);
  return from < 0 ? transactions : transactions.filter(({ outerCode }, at) => at >= from || outerCode);
}

export function stillOpen(transactions: readonly Transaction[]): Transaction[] {
  return transactions.filter(({ open }) => open);
}

/** Those that a call must wait for. `policy` is the decorator that makes the call, if one does. */
export function awaitedBy(policy: object | undefined, open: readonly Transaction[]): readonly Transaction[] {
  if (open.length === 0) return open;
  return open.filter((each) => !each.outerCode || (policy && isOuterCodeOf(policy, each)));
}

/** Allows for typeorm-transactional, which reports the end of a transaction a turn of the event loop late. */
export async function haveEnded(transactions: readonly Transaction[]): Promise<boolean> {
  if (stillOpen(transactions).length > 0) await setImmediate();
  return stillOpen(transactions).length === 0;
}

export function allEnded(transactions: readonly Transaction[]): Promise<Outcome[]> {
  return Promise.all(transactions.map(({ ended }) => ended));
}

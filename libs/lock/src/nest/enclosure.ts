// Other people's decorators and interceptors around an idempotent method can still undo its work, as a transaction
// does when its commit fails. So they get the method's value first, and it is remembered only once they have succeeded.
import { AsyncLocalStorage } from 'node:async_hooks';
import { from, isObservable, Observable } from 'rxjs';
import type { HeldLock } from '../core/held-lock.js';
import type { LockManager } from '../core/lock-manager.js';
import { idempotent, type IdempotentCall } from '../recipes/idempotent.js';
import {
  decodeResult,
  encodeResult,
  FAILED_LATER,
  type KeptResult,
  LOSS_PASSED_UP,
} from '../recipes/kept-result.js';
import { valueOf } from './replayed-value.js';
import { alsoStream } from './return-value.js';

const context = new AsyncLocalStorage<Enclosure | undefined>();

/** One call, from where it enters the code around the method to where it leaves that code. */
export class Enclosure {
  private open = true;
  /** For each key, how many tries have not been answered. */
  private readonly tries = new Map<string, number>();
  /** For each key whose value has been passed up, tells its try whether that value stands. */
  private readonly verdicts = new Map<string, (stands: boolean) => void>();
  /** The calls whose values have been passed up. Each ends when its result is stored. */
  private readonly storing: Promise<unknown>[] = [];

  private constructor(private readonly method: object) {}

  /** Runs `outerCode`, and holds its answer back until the results of `method` within it are stored. */
  static run(method: object, outerCode: () => unknown): unknown {
    if (Enclosure.around(method)) return outerCode();
    const enclosure = new Enclosure(method);
    try {
      return enclosure.follow(context.run(enclosure, outerCode));
    } catch (error) {
      return enclosure.fail(error);
    }
  }

  static around(method: object): Enclosure | undefined {
    const enclosure = context.getStore();
    return enclosure?.method === method && enclosure.open ? enclosure : undefined;
  }

  /** Runs the method itself, whose own calls are new ones. */
  static leave<T>(work: () => T): T {
    return context.getStore() ? context.run(undefined, work) : work();
  }

  /** Gives what the method's wrapper returns to the code around it. That is the value, while the lock is still held. */
  answer(manager: LockManager, call: IdempotentCall<unknown>): Promise<unknown> {
    const { key } = call;
    // What made the code above try again may have been a rollback.
    this.verdicts.get(key)?.(false);
    this.count(key, 1);
    return new Promise((answer, fail) => {
      const remember = async (value: unknown, lock: HeldLock): Promise<KeptResult> => {
        // The code above has given up, or it waits for a second try, which waits for this result.
        if (!this.open || this.tries.get(key)! > 1) return { value };
        if (lock.loss) return LOSS_PASSED_UP;
        // A copy, since the code above may change the value, and will do so again on a replay.
        const kept = decodeResult(encodeResult({ value }));
        this.storing.push(outcome);
        answer(value);
        return (await new Promise((tell) => this.verdicts.set(key, tell))) ? kept : FAILED_LATER;
      };
      const outcome: Promise<unknown> = idempotent(manager, { ...call, remember }).then(valueOf);
      outcome.then(answer, fail);
    }).finally(() => this.count(key, -1));
  }

  private count(key: string, change: number): void {
    this.tries.set(key, (this.tries.get(key) ?? 0) + change);
  }

  private follow(result: unknown): unknown {
    if (typeof (result as PromiseLike<unknown> | undefined)?.then === 'function') {
      const settled = Promise.resolve(result).then(
        (value) => (isObservable(value) ? this.followStream(value) : this.succeed().then(() => value)),
        (error) => this.fail(error),
      );
      return 'subscribe' in (result as object) ? alsoStream(settled) : settled;
    }
    if (isObservable(result)) return this.followStream(result);
    this.close(true);
    return result;
  }

  private followStream(stream: Observable<unknown>): Observable<unknown> {
    return new Observable((subscriber) => {
      const held: unknown[] = [];
      const error = (cause: unknown): void => subscriber.error(cause);
      const subscription = context.run(this, () =>
        stream.subscribe({
          next: (value) => (this.storing.length > 0 ? held.push(value) : subscriber.next(value)),
          complete: () => void this.succeed().then(() => from(held).subscribe(subscriber), error),
          error,
        }),
      );
      return () => {
        this.close(false);
        subscription.unsubscribe();
      };
    });
  }

  private succeed(): Promise<unknown> {
    this.close(true);
    return Promise.all(this.storing);
  }

  private fail(error: unknown): never {
    this.close(false);
    throw error;
  }

  private close(succeeded: boolean): void {
    this.open = false;
    for (const tell of this.verdicts.values()) tell(succeeded);
  }
}

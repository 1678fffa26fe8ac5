// Other people's decorators and interceptors around an idempotent method, the outer code, can still undo its work, as a
// transaction does when its commit fails. So they get the value first, and it is remembered only once they succeed.
import { AsyncLocalStorage } from 'node:async_hooks';
import { concatMap, concatWith, defer, ignoreElements, isObservable, Observable, Subject, tap } from 'rxjs';
import { orAfter } from '../core/clock.js';
import type { HeldLock } from '../core/held-lock.js';
import type { LockManager } from '../core/lock-manager.js';
import { DEFAULT_WAIT } from '../core/time-limits.js';
import { idempotent, type IdempotentCall } from '../recipes/idempotent.js';
import {
  decodeResult,
  encodeResult,
  FAILED_LATER,
  type KeptResult,
  LOST_LOCK,
} from '../recipes/kept-result.js';
import { valueOf } from './replayed-value.js';
import { alsoStream } from './return-value.js';

const context = new AsyncLocalStorage<Enclosure | undefined>();

/** The calls of one method that are in its outer code. */
export class Enclosures {
  /** Those that have not reached the method yet, with their arguments. */
  readonly arriving = new Map<Enclosure, unknown[]>();

  /** Runs `outerCode`, and holds its answer back until the method's result is stored. */
  run(outerCode: () => unknown, args?: unknown[]): unknown {
    const outermost = this.current();
    const enclosure = outermost ?? new Enclosure(this);
    if (args) this.arriving.set(enclosure, args);
    return outermost ? outerCode() : enclosure.run(outerCode);
  }

  /** The enclosure of a call that has reached the method. A decorator that queues calls starts one in another's context. */
  arrive(args: unknown[]): Enclosure | undefined {
    const fits = (each: Enclosure): boolean =>
      this.arriving.get(each)?.every((argument) => argument === undefined || args.includes(argument)) ===
      true;
    const current = this.current();
    const found = current && fits(current) ? current : (findIn(this.arriving.keys(), fits) ?? current);
    if (found) this.arriving.delete(found);
    return found;
  }

  /** Runs the method itself, whose own calls are new ones. */
  leave<T>(work: () => T): T {
    return context.getStore() ? context.run(undefined, work) : work();
  }

  private current(): Enclosure | undefined {
    const enclosure = context.getStore();
    return enclosure?.all === this && enclosure.open ? enclosure : undefined;
  }
}

/** One call, from where it enters the outer code to where it leaves that code. */
class Enclosure {
  open = true;
  /** For each key, how many tries have not been answered. */
  private readonly tries = new Map<string, number>();
  /** For each key whose value has been passed up, tells its try whether that value stands. */
  private readonly verdicts = new Map<string, (stands: boolean) => void>();
  /** The tries whose values have been passed up. Each ends when its result is stored. */
  private readonly storing: Promise<unknown>[] = [];
  /** The outer code is a stream, and has emitted since then. */
  private emitted = false;

  constructor(readonly all: Enclosures) {}

  run(outerCode: () => unknown): unknown {
    let result: unknown;
    try {
      result = context.run(this, outerCode);
    } catch (error) {
      this.fail(error);
    }
    if (typeof (result as PromiseLike<unknown> | undefined)?.then !== 'function') {
      return isObservable(result) ? this.follow(result) : (this.close(true), result);
    }
    const settled = Promise.resolve(result).then(
      (value) => (isObservable(value) ? this.follow(value) : (this.close(true), this.onceStored(value))),
      (error) => this.fail(error),
    );
    return 'subscribe' in (result as object) ? alsoStream(settled) : settled;
  }

  /** Gives what the method's wrapper returns to the outer code. That is the value, while the lock is still held. */
  answer(manager: LockManager, call: IdempotentCall<unknown>): Promise<unknown> {
    const { key } = call;
    // What made the outer code try again may have been a rollback.
    this.verdicts.get(key)?.(false);
    this.count(key, 1);
    return new Promise((answer, fail) => {
      const remember = async (value: unknown, lock: HeldLock): Promise<KeptResult> => {
        // The outer code has given up, or it waits for a second try, which waits for this result.
        if (!this.open || this.tries.get(key)! > 1) return { value };
        if (lock.loss) return LOST_LOCK;
        // A copy, since the outer code may change the value, and will do so again on a replay.
        const kept = decodeResult(encodeResult({ value }));
        const verdict = new Promise<boolean>((tell) => this.verdicts.set(key, tell));
        this.storing.push(outcome);
        answer(value);
        // A stream need never end.
        return ((await orAfter(verdict, DEFAULT_WAIT, undefined)) ?? this.emitted) ? kept : FAILED_LATER;
      };
      const outcome: Promise<unknown> = idempotent(manager, { ...call, remember }).then(valueOf);
      outcome.then(answer, fail);
    }).finally(() => this.count(key, -1));
  }

  private count(key: string, change: number): void {
    this.tries.set(key, (this.tries.get(key) ?? 0) + change);
  }

  /** Each subscription after the first is a new call. */
  private follow(stream: Observable<unknown>): Observable<unknown> {
    this.all.arriving.delete(this);
    return defer(() => (this.open ? this : new Enclosure(this.all)).watch(stream));
  }

  private watch(stream: Observable<unknown>): Observable<unknown> {
    const watched = stream.pipe(
      tap({
        next: () => (this.emitted = this.storing.length > 0),
        complete: () => this.close(true),
        error: () => this.close(false),
      }),
      concatMap((value) => (this.emitted ? this.onceStored(value) : [value])),
      concatWith(defer(() => this.onceStored(undefined)).pipe(ignoreElements())),
    );
    return new Observable((subscriber) => {
      const relay = new Subject();
      relay.subscribe(subscriber);
      const subscription = context.run(this, () => watched.subscribe(relay));
      const stop = (): void => (this.close(false), subscription.unsubscribe());
      // A subscriber that leaves during the commit does not keep its outcome from being known.
      return () => (this.storing.length > 0 ? void Promise.allSettled(this.storing).then(stop) : stop());
    });
  }

  private async onceStored<T>(value: T): Promise<T> {
    await Promise.all(this.storing);
    return value;
  }

  private fail(error: unknown): never {
    this.close(false);
    throw error;
  }

  private close(succeeded: boolean): void {
    this.open = false;
    this.all.arriving.delete(this);
    for (const tell of this.verdicts.values()) tell(succeeded);
  }
}

function findIn<T>(all: Iterable<T>, test: (each: T) => boolean): T | undefined {
  for (const each of all) if (test(each)) return each;
  return undefined;
}

// Other people's decorators and interceptors around an idempotent method, the outer code, can still undo its work, as a
// transaction does when its commit fails. So they get the value first, and it is remembered only once they succeed.
import { AsyncLocalStorage } from 'node:async_hooks';
import { concatMap, concatWith, defer, ignoreElements, isObservable, Observable, Subject, tap } from 'rxjs';
import { orAfter } from '../../core/clock.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { DEFAULT_WAIT } from '../../core/time-limits.js';
import { idempotent, type IdempotentCall } from '../../recipes/idempotent/idempotent.js';
import {
  decodeResult,
  encodeResult,
  FAILED_LATER,
  type KeptResult,
  LOST_LOCK,
} from '../../recipes/idempotent/kept-result.js';
import { valueOf } from '../replay/replayed-value.js';
import { alsoStream } from '../decorators/return-value.js';

const context = new AsyncLocalStorage<Enclosure | undefined>();

/** The innermost one that the present call chain has open for `method`. */
export function currentEnclosure(method: object): Enclosure | undefined {
  const enclosure = context.getStore();
  return enclosure?.method === method && enclosure.open ? enclosure : undefined;
}

/** Runs the method itself, whose own calls are new ones. */
export function outsideEnclosures<T>(work: () => T): T {
  return context.getStore() ? context.run(undefined, work) : work();
}

/** A try whose work has returned, and that still holds its lock. */
interface Returned {
  readonly key: string;
  readonly value: unknown;
  readonly lock: HeldLock;
  /** Gives the value to the outer code. */
  answer(value: unknown): void;
  /** Ends when the result is stored. */
  readonly outcome: Promise<unknown>;
}

/** One call, from where it enters a method's decorators or a list of interceptors to where it leaves them. */
export class Enclosure {
  open = true;
  /** This one, and those around it. */
  private readonly layers: Enclosure[];
  /** For each key, how many tries have not been answered. */
  private readonly tries = new Map<string, number>();
  /** For each key whose value has been passed up, tells its try whether that value stands. */
  private readonly verdicts = new Map<string, (stands: boolean) => void>();
  /** The outcomes of the tries that go on even if the caller leaves. */
  private readonly unstoppable: Promise<unknown>[] = [];
  /** The outcomes that this one's answer waits for. */
  private readonly storing: Promise<unknown>[] = [];
  /** It is a stream, and has emitted since a value was passed up. */
  private emitted = false;

  constructor(
    readonly method: object,
    private readonly outer: Enclosure | undefined,
    /** Called once no try is expected from outside its async context. */
    private readonly done = (): unknown => undefined,
  ) {
    this.layers = [this, ...(outer?.layers ?? [])];
  }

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

  /** Runs one try of the method by the outer code, which may make several. */
  async attempt<T>(key: string, answer: () => Promise<T>): Promise<T> {
    // What made the outer code try again may have been a rollback.
    for (const { verdicts } of this.layers) verdicts.get(key)?.(false);
    this.count(key, 1);
    try {
      return await answer();
    } finally {
      this.count(key, -1);
    }
  }

  /** Gives what the method's wrapper returns, where that is no HTTP response. */
  answer(manager: LockManager, call: IdempotentCall<unknown>): Promise<unknown> {
    return new Promise((answer, fail) => {
      const goesOn = (): void => this.layers.forEach(({ unstoppable }) => unstoppable.push(outcome));
      const outcome: Promise<unknown> = idempotent(manager, {
        ...call,
        work: (lock) => (goesOn(), call.work(lock)),
        remember: (value, lock) => this.passUp({ key: call.key, value, lock, answer, outcome }),
      }).then(valueOf);
      if (!call.cancellation) goesOn();
      outcome.then(answer, fail);
    });
  }

  /** Gives what to remember of a value, once the outer code has had it. */
  async passUp({ key, value, lock, answer, outcome }: Returned): Promise<KeptResult> {
    // The others have given up, or they wait for a second try, which waits for this result.
    const waiting = this.layers.filter(({ open, tries }) => open && tries.get(key) === 1);
    const outermost = waiting.at(-1);
    if (!outermost) return { value };
    if (lock.loss) return LOST_LOCK;
    // A copy, since the outer code may change the value, and will do so again on a replay.
    const kept = decodeResult(encodeResult({ value }));
    const verdicts = waiting.map(({ verdicts }) => new Promise<boolean>((tell) => verdicts.set(key, tell)));
    outermost.storing.push(outcome);
    answer(value);
    const all = Promise.all(verdicts).then((each) => each.every(Boolean));
    // A stream need never end.
    return ((await orAfter(all, DEFAULT_WAIT, undefined)) ?? outermost.emitted) ? kept : FAILED_LATER;
  }

  private count(key: string, change: number): void {
    for (const { tries } of this.layers) tries.set(key, (tries.get(key) ?? 0) + change);
  }

  /** Each subscription after the first is a new call. */
  private follow(stream: Observable<unknown>): Observable<unknown> {
    this.done();
    return defer(() => (this.open ? this : new Enclosure(this.method, this.outer)).watch(stream));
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
      // Work that goes on after its subscriber has left must still get its commit.
      return () =>
        this.unstoppable.length > 0 ? void Promise.allSettled(this.unstoppable).then(stop) : stop();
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
    this.done();
    for (const tell of this.verdicts.values()) tell(succeeded);
  }
}

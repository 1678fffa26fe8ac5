import { type Cancellation, either, fromSignal } from '../../core/cancellation.js';
import { now, orAfter, sleep } from '../../core/clock.js';
import {
  IdempotencyMismatchError,
  LockBusyError,
  LockDeadlockError,
  LockUnavailableError,
  ResultNotKeptError,
} from '../../core/errors.js';
import { channels } from '../../core/events.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { type LockOptions, labelOf, resolveSettings, type Settings } from '../../core/options.js';
import type { ResultStore, Saved, StoredResult } from '../../core/result-store.js';
import { DEFAULT_WAIT, OUT_OF_TOUCH, RETRY_LATER } from '../../core/time-limits.js';
import { type Duration, finiteDuration, flag } from '../../core/values.js';
import { decodeResult, encodeResult, type KeptResult } from './kept-result.js';
import { Poller } from '../poller.js';

/** The options of `idempotent` and `@Idempotent`. */
export interface IdempotentOptions<Fingerprint = unknown> extends Pick<LockOptions, 'ttl' | 'signal'> {
  /** How long the result is remembered. Default 24 h. */
  keep?: Duration;
  /** How long a duplicate waits for the first run, before `LockBusyError`. Default 30 s. */
  wait?: Duration;
  /** What a duplicate must repeat, or `false` for nothing. */
  fingerprint?: Fingerprint | false;
  /** Signed-in users may get one another's results. Default `false`. */
  shared?: boolean;
  /** Names the call in events and metrics. */
  label?: string;
}

export interface IdempotentTerms {
  readonly settings: Settings;
  readonly keep: number;
  readonly shared: boolean;
  readonly label: string;
}

/** The part of a fingerprint that is known only once the work has read it. */
export interface StreamedInput {
  /** Of what has been read, if anything. */
  summary(): string | undefined;
  /** Uses the input up. */
  repeats(summary: string): Promise<boolean>;
}

export interface IdempotentCall<T> {
  readonly terms: IdempotentTerms;
  readonly key: string;
  readonly fingerprint: string;
  readonly streamed?: StreamedInput;
  readonly cancellation?: Cancellation;
  work(lock: HeldLock): Promise<T>;
  /** What to remember, if not the value itself. The lock is held until this is known. A throw remembers nothing. */
  remember?(value: T, lock: HeldLock): Promise<KeptResult>;
}

export type Replay = Exclude<KeptResult, { unkept: string }>;

const NAMES = ['keep', 'wait', 'fingerprint', 'shared', 'ttl', 'signal', 'label'];

/** How often a call that waits for the lock looks for the result, since the lock can outlast its storing. */
const LOOK_EVERY = 500;

/** Ends with the key's result, or with nothing if the call that sought it failed. */
type Flight = Promise<StoredResult | undefined>;

/** An instance sends one call for each key to the lock. Its duplicates there wait for that call, not in Redis. */
const flights = new WeakMap<LockManager, Map<string, Flight>>();

export function resolveTerms(
  manager: LockManager,
  options: IdempotentOptions = {},
  label: string,
  wait = 30_000,
): IdempotentTerms {
  manager.results();
  // A hold that ended while the work went on would let a duplicate run beside it.
  const defaults = { ...manager.defaults, wait, maxHold: Infinity, reentrant: false };
  return {
    settings: resolveSettings(defaults, options, NAMES),
    keep: finiteDuration('keep', options.keep ?? '24h', 1),
    shared: flag('shared', options.shared ?? false),
    label: labelOf(options, label),
  };
}

/** Runs the work unless it has a remembered result. Gives what the work gave, or that result. */
export async function idempotent<T>(
  manager: LockManager,
  call: IdempotentCall<T>,
): Promise<{ first: T } | { replay: Replay }> {
  const { key } = call;
  const own = flights.get(manager) ?? new Map<string, Flight>();
  flights.set(manager, own);
  const caller = new Caller(manager, call);

  await caller.look();
  while (!caller.stored && !caller.ran) {
    const flight = own.get(key);
    if (flight) {
      await caller.follow(flight);
      continue;
    }
    const turn = caller.takeTurn().finally(() => own.delete(key));
    const result = (): StoredResult | undefined => caller.stored;
    own.set(key, turn.then(result, result));
    await turn;
  }
  const { stored, ran } = caller;
  if (ran && (!stored || stored.id === ran.id)) return { first: ran.value };
  return { replay: await replay(stored!, call) };
}

/** One call's way to its key's result. */
class Caller<T> {
  stored: StoredResult | undefined;
  /** Set once this call has done the work itself. */
  ran: { id: string; value: T } | undefined;
  private readonly start = now();
  private readonly lockKey: string;
  private readonly cancellation: Cancellation | undefined;

  constructor(
    private readonly manager: LockManager,
    private readonly call: IdempotentCall<T>,
  ) {
    const { signal } = call.terms.settings;
    this.lockKey = `idempotent:${call.key}`;
    this.cancellation = either(call.cancellation, signal && fromSignal(signal));
  }

  async look(): Promise<void> {
    this.stored = await this.read(false, this.cancellation);
  }

  async follow(flight: Flight): Promise<void> {
    this.cancellation?.throwIfCancelled();
    let unwatch: (() => void) | undefined;
    const landed: Flight = new Promise((resolve, reject) => {
      unwatch = this.cancellation?.watch(reject);
      void flight.then(resolve);
    });
    const outcome = await orAfter<Awaited<Flight> | 'busy'>(landed, this.waitLeft(), 'busy').finally(unwatch);
    if (outcome === 'busy') throw this.busy();
    this.stored = outcome;
  }

  /** Queues for the lock, and runs the work under it unless a result turns up first. */
  async takeTurn(): Promise<void> {
    const poller = new Poller(LOOK_EVERY, () => this.read(false));
    const settings = { ...this.call.terms.settings, wait: this.waitLeft(), signal: undefined };
    const cancellation = either(this.cancellation, poller.cancellation);
    try {
      await this.lock(settings, cancellation, (lock) => (poller.stop(), this.runUnlessDone(lock)));
    } catch (error) {
      this.stored ??= poller.found;
      // A call that only found the result has no need of the lock, whatever became of it.
      if (this.ran || !this.stored) throw error;
    } finally {
      poller.stop();
    }
  }

  private async runUnlessDone(lock: HeldLock): Promise<void> {
    const { call } = this;
    try {
      this.stored = await this.read(true, lock.cancellation);
      // After a stall the reply is old news, and another caller may have done the work since.
      if (lock.loss) throw lock.loss;
    } catch (error) {
      // The work has not run, so a loss here is no more than an outage.
      throw lock.loss ? new LockUnavailableError(lock.key, lock.loss.cause) : error;
    }
    if (this.stored) return;

    const value = await call.work(lock);
    const id = this.manager.newId();
    this.ran = { id, value };
    publish(call, 'run');
    const body = encodeResult((await call.remember?.(value, lock)) ?? { value });
    const summary = call.streamed?.summary();
    const result = { id, fingerprint: summary ? `${call.fingerprint}+${summary}` : call.fingerprint, body };
    const saved = await this.save(result, { wait: OUT_OF_TOUCH, lock }).catch(() => undefined);
    this.stored = saved?.result;
    if (saved?.replicated) return;

    // The caller is answered now. The lock, if it is not lost, keeps others out until the result is safe.
    const secured = this.secure(saved?.result ?? result, !saved).catch(() => undefined);
    if (lock.loss) return;
    const settings = { ...call.terms.settings, reentrant: true, signal: undefined };
    this.lock(settings, undefined, () => secured).catch(() => undefined);
  }

  /**
   * A replica that does not answer may be about to take over without the result, so it is saved again and again.
   * It is `stale` if it could not be saved under the lock.
   */
  private async secure(result: StoredResult, stale: boolean): Promise<void> {
    const { keep } = this.call.terms;
    const giveUpAt = now() + Math.min(OUT_OF_TOUCH, keep);
    while (!(await this.save(result, { wait: keep, stale })).replicated) {
      await sleep(RETRY_LATER);
      if (now() >= giveUpAt || this.manager.stopping) return;
    }
  }

  private read(beforeRun: boolean, cancellation?: Cancellation): Flight {
    const { manager, call } = this;
    const question = (expiresAt: number): ReturnType<ResultStore['read']> =>
      manager.results().read(call.key, beforeRun, expiresAt);
    return manager.ask(call.key, question, { wait: Math.min(this.waitLeft(), DEFAULT_WAIT), cancellation });
  }

  /** Under `lock`, it ends when that is lost. */
  private save(
    result: StoredResult,
    { wait, lock, stale }: { wait: number; lock?: HeldLock; stale?: boolean },
  ): Promise<Saved> {
    const { manager } = this;
    const { key, terms } = this.call;
    const question = (): ReturnType<ResultStore['save']> =>
      manager.results().save(key, result, terms.keep, stale);
    return manager.ask(key, question, { wait, cancellation: lock?.cancellation });
  }

  private lock(
    settings: Settings,
    cancellation: Cancellation | undefined,
    work: (lock: HeldLock) => Promise<void>,
  ): Promise<void> {
    return this.manager.run(
      { keys: [this.lockKey], settings, label: this.call.terms.label, cancellation },
      work,
    );
  }

  private waitLeft(): number {
    return Math.max(this.start + this.call.terms.settings.wait - now(), 0);
  }

  /** Refuses a call that waited in its instance as the lock would have. */
  private busy(): Error {
    const { lockKey: key, call } = this;
    const ownWork = this.manager.heldLocks().some((lock) => lock.key === key);
    const error = ownWork ? new LockDeadlockError(key) : new LockBusyError(key, call.terms.settings.ttl);
    channels.busy.publish({ key, keys: [key], label: call.terms.label, waited: now() - this.start, error });
    return error;
  }
}

async function replay(stored: StoredResult, call: IdempotentCall<unknown>): Promise<Replay> {
  const [fingerprint, summary] = stored.fingerprint.split('+');
  let matches = fingerprint === call.fingerprint;
  if (matches && summary && call.streamed) matches = await call.streamed.repeats(summary);
  publish(call, matches ? 'replay' : 'mismatch');
  if (!matches) throw new IdempotencyMismatchError(call.key);
  const kept = decodeResult(stored.body);
  if ('unkept' in kept) throw new ResultNotKeptError(call.key, new Error(kept.unkept));
  return kept;
}

function publish({ key, terms }: IdempotentCall<unknown>, outcome: 'run' | 'replay' | 'mismatch'): void {
  channels.idempotent.publish({ key, keys: [key], label: terms.label, outcome });
}

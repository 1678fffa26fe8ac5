// How a paced call gets its turn. It queues for a gate, which is a plain lock. Only the gate's holder collects places
// and asks the windows, so calls start in order, heavy ones neither deadlock nor starve, and a long queue costs nothing.
import { type Cancellation, either, fromSignal } from '../../core/time/cancellation.js';
import { now, Sleeper } from '../../core/time/clock.js';
import { isRefusal, LockBusyError, LockDeadlockError, LockUnavailableError } from '../../core/errors.js';
import { channels } from '../../core/events.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { GRACE, RECHECK } from '../../core/time/time-limits.js';
import { currentEmitter } from '../../core/transactions/emitter.js';
import { Count, countTogether } from './count.js';
import { marginOf, paceNames, type PaceTerms } from './pace-terms.js';
import { HeldTurn, turnOf } from './turn.js';

/** On a Redis that is always slow, every call is as late as the next, and asking again does not help. */
const RECOUNTS_MAX = 2;

export interface PacedCall {
  readonly key: string;
  readonly terms: PaceTerms;
  readonly cancellation?: Cancellation;
}

/** Waits until the call may start, and counts it. If it throws, the call has used nothing. */
export async function takeTurn(manager: LockManager, call: PacedCall): Promise<HeldTurn> {
  const { key, terms } = call;
  const start = now();
  const publish = (error?: unknown): void =>
    channels.paced.publish({ key, keys: [key], label: terms.label, waited: now() - start, error });
  let chain = manager.heldLocks();
  // A listener inherits the async context of its emitter, whose locks are not its own unless that awaits it.
  const emitter = chain.length > 0 && currentEmitter() && (await currentEmitter());
  if (emitter && emitter.joinsFrom > 0) chain = chain.filter((lock) => !emitter.locks.includes(lock));
  const locks = chain.filter((lock) => !turnOf(lock));
  try {
    refuseDeadlock(manager, call, chain);
    const turn = await new TurnWait(manager, call, locks).run();
    publish();
    return turn;
  } catch (cause) {
    let error = cause;
    if (locks.some(({ loss }) => loss && loss === cause)) error = new LockUnavailableError(key, cause);
    else if (manager.drained && isRefusal(cause)) error = shuttingDown(key);
    publish(error);
    throw error instanceof LockBusyError ? new LockBusyError(key, error.retryAfter) : error;
  }
}

/** Once every place is held by such a call, none can go on. It fails every time, and not only under load. */
function refuseDeadlock(manager: LockManager, { key, terms }: PacedCall, chain: readonly HeldLock[]): void {
  const limits = chain.map((lock) => lock.entryOf(paceNames.places(key))?.lease.limit ?? Infinity);
  if (limits.every((limit) => limit === Infinity)) return;
  const message = `${terms.label} asked for a turn on "${key}" from inside its own. Call it after that work has ended`;
  manager.log.write('error', 'deadlock', message);
  throw new LockDeadlockError(key);
}

class TurnWait {
  private readonly key: string;
  private readonly terms: PaceTerms;
  private readonly caller: Cancellation | undefined;
  private readonly end: number;
  private readonly gateEnd: number;

  /** The wait ends if one of the caller's `locks` is lost, since the work would start beside the next holder. */
  constructor(
    private readonly manager: LockManager,
    { key, terms, cancellation }: PacedCall,
    private readonly locks: readonly HeldLock[],
  ) {
    const { signal, wait } = terms.settings;
    this.key = key;
    this.terms = terms;
    // After the drain, a call waits only for others that are starting, or a queue's worker would hold shutdown up.
    const { drained } = manager;
    this.end = now() + (drained ? 0 : wait);
    this.gateEnd = now() + (drained ? Math.min(wait, GRACE) : wait);
    this.caller = [
      signal && fromSignal(signal),
      drained ? undefined : manager.drainEnd,
      ...locks.map((lock) => lock.cancellation),
    ].reduce(either, cancellation);
  }

  async run(): Promise<HeldTurn> {
    const { manager, key, terms } = this;
    const label = `${terms.label} (queue)`;
    for (;;) {
      const gate = await this.acquire([paceNames.gate(key)], 1, label, this.caller, this.gateEnd);
      let places: HeldLock | undefined;
      try {
        const atGate = either(this.caller, gate.cancellation);
        const claims = Array<string>(terms.weight).fill(paceNames.places(key));
        places = await this.acquire(claims, terms.settings.limit, terms.label, atGate);
        const counts = await this.countWhenAllowed(either(atGate, places.cancellation)!);
        const turn = new HeldTurn(manager, key, terms, places, counts);
        // A process that was blocked reads its answer before any timer can say that its leases have ended.
        const loss = [...this.locks, places].find((lock) => lock.loss)?.loss;
        if (!loss) return turn;
        turn.takeBack();
        throw loss;
      } catch (error) {
        void places?.release();
        // The work has not started, so a call whose gate or places were lost only has to queue again.
        if (!error || (error !== gate.loss && error !== places?.loss)) throw error;
        if (now() >= this.end || manager.stopping) throw new LockUnavailableError(key, error);
      } finally {
        void gate.release();
      }
    }
  }

  private acquire(
    keys: string[],
    limit: number,
    label: string,
    cancellation?: Cancellation,
    end = this.end,
  ): Promise<HeldLock> {
    const settings = { ...this.terms.settings, limit, wait: this.timeLeft(end), signal: undefined };
    return this.manager.acquire({ keys, settings, label, cancellation, standing: true });
  }

  private async countWhenAllowed(cancellation: Cancellation): Promise<Count[]> {
    const { manager, key } = this;
    const { rates, label } = this.terms;
    const pause = paceNames.pause(key);
    const freshFor = Math.min(...rates.map(({ per }) => marginOf(per))) / 2;
    for (let recounts = 0; ;) {
      const [id, askedAt] = [manager.newId(), now()];
      const counts = [
        new Count(manager, pause.key, { limit: 1, per: pause.per, cost: 0, label }, id),
        ...rates.map((rate) => new Count(manager, paceNames.window(key, rate.name!), rate, id)),
      ];
      const refusing = await countTogether(counts, { wait: this.timeLeft(), cancellation });
      if (!refusing) {
        if (now() - askedAt < freshFor || recounts++ === RECOUNTS_MAX) return counts;
        // A call that starts long after it was counted would leave our window before it has left the provider's.
        for (const count of counts) count.takeBack();
        continue;
      }
      const { retryAfter } = refusing.result!;
      if (refusing.hopeless || now() >= this.end) throw new LockBusyError(key, retryAfter);
      if (manager.stopping && manager.heldLocks().length === 0) throw shuttingDown(key);
      // A running call may give back part of its estimate at any moment, so the windows are asked again soon.
      const recheck = refusing === counts[0] ? RECHECK : Math.min(RECHECK, refusing.rate.per / 50);
      const sleeper = new Sleeper();
      // A cancellation only wakes the call. Its next request then throws the reason.
      const unwatch = cancellation.watch(() => sleeper.wake());
      await sleeper.until(Math.min(now() + Math.min(retryAfter, recheck), this.end));
      unwatch();
    }
  }

  private timeLeft(end = this.end): number {
    return Math.max(end - now(), 0);
  }
}

function shuttingDown(key: string): Error {
  return new LockUnavailableError(key, new Error('the application is shutting down'));
}

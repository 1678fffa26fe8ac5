import { LockBusyError, LockDeadlockError, LockUnavailableError } from '../core/errors.js';
import type { Hold } from '../core/hold.js';
import type { LockedWork } from '../core/lock.js';
import type { Locker } from '../core/locker.js';
import type { TurnRequest } from '../core/store.js';
import { type Duration, finiteDuration } from '../core/values.js';

/** How often a job may run. */
export interface RunOnceOptions {
  per: Duration;
}

/** Whether this call was the one to run the job. */
export type RunOnceResult<T> = { ran: true; value: T } | { ran: false };

export type Turn = Pick<TurnRequest, 'per' | 'slack' | 'tick'>;

const SLACK_MAX = 5000;
/** A run that overshoots its period by less than this delays the next one rather than cancelling it. */
const OVERRUN_MAX = 5000;

/** A caller that comes every `per` is sometimes a little early; `jitter` is how much, as a share of `per`. */
export function periodicTurn(period: unknown, jitter = 0.1): Turn {
  const per = finiteDuration('per', period, 1);
  return { per, slack: Math.round(Math.min(per * jitter, SLACK_MAX)), tick: 0 };
}

export async function runOnce<T>(
  locker: Locker,
  key: string,
  turn: Turn,
  label: string,
  work: LockedWork<T>,
): Promise<RunOnceResult<T>> {
  locker.require('runOnce');
  // A turn taken now could not be run here, and would be lost to every other instance.
  if (locker.desk.refusing) throw new LockUnavailableError(key, new Error('the application has shut down'));
  const request = { key, id: locker.desk.newId(), ...turn };
  if (!(await locker.ask<boolean>(key, (store, reply) => store.turn(request, reply)))) return { ran: false };

  // The turn decides who runs; the lock keeps that run from overlapping the one before.
  const settings = { ...locker.defaults, wait: Math.min(turn.per, OVERRUN_MAX), reentrant: false };
  let hold: Hold;
  try {
    hold = await locker.acquire({ keys: [`run-once:${key}`], settings, label, use: 'standing' });
  } catch (error) {
    if (!(error instanceof LockBusyError || error instanceof LockDeadlockError)) throw error;
    locker.log.write('warn', 'overrun', `Job "${key}" skipped a run: the one before it is still going`);
    return { ran: false };
  }
  return { ran: true, value: await locker.run(hold, work) };
}

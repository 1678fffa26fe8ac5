import { channel } from 'node:diagnostics_channel';

/** Why a job did not run, although no other instance is known to have had its turn. */
export type SkipReason = 'overrun' | 'unavailable' | 'shutdown' | 'passed';

/** The message on each `nestjs-locked:*` diagnostics channel that is about a call. */
export interface LockEvent {
  /** The first key of the call. */
  key: string;
  keys: readonly string[];
  /** `Class.method` for a decorator, else the `LockService` method. Never filled in, so fit for a metric label. */
  label: string;
  /** From `granted` on. */
  id?: string;
  token?: number;
  /** Milliseconds waited: on `granted`, `busy`, `unavailable` and `paced`. */
  waited?: number;
  /** Milliseconds held: on `released` and `lost`. */
  held?: number;
  /** On `busy`, `unavailable` and `lost`, on `released` after a loss, and on `paced` if it got no turn. */
  error?: Error;
  /** On `skipped`. */
  reason?: SkipReason;
  /** On `idempotent`: whether the work ran, or the call was a duplicate. */
  outcome?: 'run' | 'replay' | 'mismatch';
  /** On `counted`: how much the call used, and for a paced call the name of the limit. */
  cost?: number;
  limit?: string;
  /** On `blocked`: how long the block or pause lasts, in milliseconds. */
  span?: number;
}

/** The message on `nestjs-locked:quiet`: one primary's quiet period is over, after this many milliseconds. */
export interface QuietEvent {
  lasted: number;
}

/** Gives the labels of an instance's holders and waiters at this moment. */
export type Census = () => Record<'holders' | 'waiters', string[]>;

export const channels = {
  waiting: channel('nestjs-locked:waiting'),
  granted: channel('nestjs-locked:granted'),
  busy: channel('nestjs-locked:busy'),
  unavailable: channel('nestjs-locked:unavailable'),
  released: channel('nestjs-locked:released'),
  idempotent: channel('nestjs-locked:idempotent'),
  lost: channel('nestjs-locked:lost'),
  skipped: channel('nestjs-locked:skipped'),
  limited: channel('nestjs-locked:limited'),
  counted: channel('nestjs-locked:counted'),
  blocked: channel('nestjs-locked:blocked'),
  paced: channel('nestjs-locked:paced'),
  succeeded: channel('nestjs-locked:succeeded'),
  quiet: channel('nestjs-locked:quiet'),
  /** Not for applications. Each call offers its instance's `Census` here, since counting events would drift. */
  census: channel('nestjs-locked:census'),
};

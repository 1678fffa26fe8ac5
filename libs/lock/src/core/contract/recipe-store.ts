// What the recipes need of a store, beyond locks.
import type { ResultStore } from './result-store.js';
import type { Answer, Claim, Instance, LastWrite, Reply, Store } from './store.js';

/** The verdict on one rate-limited call. */
export interface RateLimitResult {
  allowed: boolean;
  /** What is left of the limit in the current window. */
  remaining: number;
  /** Milliseconds until this call would be allowed; 0 when it was. For a cost of 0, until there is room for 1. */
  retryAfter: number;
  /** Milliseconds until the oldest counted call leaves the window. */
  resetAfter: number;
}

export interface RateVerdict extends RateLimitResult {
  /** This refusal has started a block. */
  blocks?: true;
}

export interface RateRequest {
  readonly key: string;
  /** The same for all the limits of one call. */
  readonly id: string;
  readonly limit: number;
  readonly per: number;
  readonly cost: number;
  /** How long to block the key if this finds it over its limit. */
  readonly blockFor?: number;
  /** Set where only failures count: for how long an attempt that has not failed is taken to be in progress. */
  readonly attemptSpan?: number;
  /** The part of `cost` that a settlement has made to count in the following window too. */
  readonly debt?: number;
}

/** What a settled call now has in the window. Its `cost` leaves out an estimate that had left the window. */
export type Settlement = Required<Pick<RateRequest, 'cost' | 'debt'>>;

/** One window of a key, for operators. Times are in milliseconds. */
export interface RateState {
  key: string;
  per: number;
  used: number;
  /** Until the oldest counted call leaves the window. */
  resetAfter: number;
  /** What is left of a block or a pause. */
  blockedFor: number;
}

/**
 * What bounds the memory of one key. A call gets an entry for each unit of its cost, up to `entriesPerCall`. The rest
 * of its cost, and a call that is folded while there are over `entriesMax`, are added up by slot of the window.
 */
export const RATE_WINDOW = { entriesMax: 1024, entriesPerCall: 16, slots: 100 } as const;

/** The `retryAfter` of a call that would have room if the attempts in progress succeeded. */
export const ATTEMPT_RETRY = 1000;

export interface RateStore {
  /**
   * Requests with one id that are made one after the other count all together or not at all, if they reach the store
   * together. They may not, as on a Cluster, so the caller still takes back the others when one is refused.
   */
  count(request: RateRequest, expiresAt: number): Reply<Answer<RateVerdict>>;
  uncount(request: RateRequest): Reply<Answer<void>>;
  /** Says that the call has failed. Gives whether it was the failure that reached the limit, and started a block. */
  fail(request: RateRequest): Reply<Answer<boolean>>;
  /** Changes the call's cost, and adds `SETTLED` to its id. What no longer fits also counts in the following window. */
  settle(request: RateRequest, cost: number): Reply<Answer<Settlement>>;
  /** Refuses every call for `span`, unless a block that lasts longer does so already. */
  block(key: string, per: number, span: number): Reply<Answer<void>>;
  /** Says that the call will not be taken back, so that the store need not tell it from the others. */
  fold(request: RateRequest): void;
  reset(key: string, per: number, expiresAt: number): Reply<Answer<void>>;
  inspect(key: string, per: number): Reply<Answer<RateState>>;
  /** Windows that may be in use, among them all whose key has `text` in it. */
  windows(text: string): AsyncIterable<Window> | Iterable<Window>;
}

type Window = Pick<RateState, 'key' | 'per'>;

/** A call gets a new id when it is settled, so that a settlement which is sent twice applies once. */
export const SETTLED = '=';

/** The right to run a job: for a `tick` of a schedule, or with a `tick` of 0 once in `per`, up to `slack` early. */
export interface Turn {
  readonly per: number;
  readonly slack: number;
  readonly tick: number;
}

export interface TurnRequest extends Turn {
  readonly key: string;
  readonly id: string;
  /** How long ago the call came. The period counts from then, so that a delayed run does not cost the next. */
  readonly age: number;
  /** A scheduler made the call. */
  readonly scheduled: boolean;
}

/**
 * `'passed'`: a later tick has been taken, and whether this one was is no longer known.
 * `'unconfirmed'`: another call has taken it, and has not said that its work starts.
 */
export type TurnState = 'due' | 'spent' | 'passed' | 'unconfirmed';

export type RunOutcome = 'running' | 'succeeded' | 'failed';

export interface RunReport {
  readonly key: string;
  /** The id of the run's lock. */
  readonly id: string;
  readonly outcome: RunOutcome;
  /** How long ago it started. */
  readonly age: number;
  /** How long after its start the next run should start, or 0 to leave that as it is. */
  readonly nextIn: number;
  readonly keepFor: number;
}

/** The last run of a job. Times are milliseconds since 1970 by Redis's clock. */
export interface JobState {
  key: string;
  /** The id of the run's lock. */
  id: string;
  /** `host:pid` */
  owner: string;
  /** `'unknown'`: its runner died or lost Redis before it could say. */
  outcome: RunOutcome | 'unknown';
  startedAt: number;
  endedAt?: number;
  /** When the next run should start. A time well in the past shows a missed run. */
  nextAt?: number;
}

export interface JobStore {
  /** With `takes`, a turn that is due becomes this id's, and stays due to it. For `ifHeld`, see `Piggyback`. */
  turn(request: TurnRequest, takes: boolean, expiresAt: number, ifHeld?: Claim): Reply<Answer<TurnState>>;
  /** Says that the work starts, for the turn that this id took. */
  confirm(key: string, id: string): Reply<Answer<void>>;
  giveBack(key: string, id: string): Reply<Answer<void>>;
  record(report: RunReport, releases?: Claim): Reply<LastWrite<void>>;
  inspect(key: string): Reply<Answer<JobState | undefined>>;
  /** Keys that may have a recorded run, each once. */
  keys(prefix: string): AsyncIterable<string> | Iterable<string>;
}

export interface RecipeStore {
  readonly rates: RateStore;
  readonly jobs: JobStore;
}

/** Where locks are kept. `MemoryLockStore` is the one that applications construct. */
export interface LockStore {
  /** A store without `recipes` cannot count across its servers, so it has no permits either. */
  connect(instance: Instance): Store & { readonly recipes?: RecipeStore; readonly results?: ResultStore };
}

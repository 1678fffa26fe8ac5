// What idempotent calls need of a store, beyond locks.
import type { Answer, Claim, LastWrite, Reply } from './store.js';

/** A remembered result. Its `body` is ASCII text that the store does not look into. */
export interface StoredResult {
  /** Names the run that gave it. */
  readonly id: string;
  readonly fingerprint: string;
  readonly body: string;
}

export interface ResultInfo {
  readonly fingerprint: string;
  readonly size: number;
  readonly expiresIn: number;
}

export interface Saved {
  /** What is remembered now: this result, unless another run's was there first. */
  readonly result: StoredResult;
  /** `false` if there is a replica, and it has not confirmed. */
  readonly replicated: boolean;
}

/**
 * The result of a `stale` runner, which has lost its lock, is provisional: a later run may be under way.
 * Nobody is given it until a holder of the lock finds it. Any other result is final, and is never replaced.
 */
export interface ResultStore {
  /**
   * Gives the final result. With `beforeRun`, which is for the lock's holder, it first makes a provisional one final,
   * and fails if there is no result and no room for one. For `ifHeld`, see `Piggyback`.
   */
  read(
    key: string,
    beforeRun: boolean,
    expiresAt: number,
    ifHeld?: Claim,
  ): Reply<Answer<StoredResult | undefined>>;
  /** The first result stays, except that a final one replaces a provisional one. */
  save(
    key: string,
    result: StoredResult,
    keep: number,
    stale?: boolean,
    releases?: Claim,
  ): Reply<LastWrite<Saved>>;
  /** Whether one request makes this result safe, so that `save` can be given a claim to release. */
  savesAtOnce?(key: string, result: StoredResult): boolean;
  /** Also for a provisional result. */
  inspect(key: string): Reply<Answer<ResultInfo | undefined>>;
  /** Gives whether there was a result. For `RESAVE_FOR`, another save of it, or a `stale` one, stores nothing. */
  forget(key: string, expiresAt: number): Reply<Answer<boolean>>;
  /** Keys that may have a result. One may come twice, since there can be too many to remember. */
  keys(prefix: string): AsyncIterable<string> | Iterable<string>;
  /** When the large results that a call on this key is waiting for, or is queued behind, last made progress. */
  progressAt?(key: string): number;
}

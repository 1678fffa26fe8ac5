import type { Failure, StoreHost } from '../../core/store.js';
import type { Names } from './names.js';
import type { Script } from './scripts/script.js';

/** What every part of one Redis store shares. */
export interface Context {
  readonly host: StoreHost;
  readonly names: Names;
  readonly allowEviction: boolean;
  /** Sends an operation to whichever server has its key now. */
  submit(operation: Operation): void;
}

/** What the script gave for one operation. */
export type Outcome = number | unknown[];

export interface Operation {
  readonly script: Script;
  /** The name in Redis. */
  readonly key: string;
  readonly what: string;
  readonly id: string;
  /** It is not sent once this is inactive. */
  readonly claim: { readonly active: boolean } | undefined;
  /** It asks for something new, and so goes after renewals and releases. */
  readonly takes: boolean;
  /** Its batch was refused for the sake of some key, so it goes in a call of its own. */
  alone: boolean;
  /** A release that will probably find its claim alone in the hash, where HDEL does it without a script. */
  plain: boolean;
  /** Its slot is being moved to this server. */
  asking: boolean;
  redirects: number;
  succeed(outcome: Outcome, server: ServerState): void;
  fail(failure: Failure): void;
}

export interface ServerState {
  /** Milliseconds left of the quiet period; above 0 for as long as it lasts. */
  quietFor(): number;
  /** Milliseconds for which a deposed primary may still be granting. */
  overlapFor(): number;
  /** Whether wake-ups arrive. */
  readonly listening: boolean;
}

/** A fault in the configuration, which no retry mends. */
export class SetupError extends Error {}

import type { Claim, Failure, Instance, Reply } from '../../../core/contract/store.js';
import type { Connection } from '../connection/connection.js';
import type { Names } from '../names.js';
import type { Script } from '../scripts/script.js';

/** What a script gave for one operation. */
export type Outcome = number | unknown[];

/** What the meaning of an outcome depends on. */
export interface ServerStatus {
  /** Whether wake-ups can arrive. */
  readonly listening: boolean;
  /** The failure that stands for its quiet period. */
  quietFailure(): Failure;
  /** Milliseconds for which a deposed primary may still be granting. */
  overlapFor(): number;
}

/** One action of a script on one key. */
export interface Operation<T = unknown> {
  readonly script: Script;
  /** The name in Redis. */
  readonly key: string;
  readonly action: string;
  readonly id: string;
  /** A lock that the action uses too, by its name in Redis, and the id of the claim on it. */
  readonly lock?: { readonly key: string; readonly id: string };
  /** It is not sent once this is inactive. */
  readonly claim?: Claim;
  /** Set if it asks for something new. It then goes after renewals and releases, and does nothing if it is late. */
  readonly expiresAt?: number;
  /** The lease that it asks for. */
  readonly lease?: number;
  /** How long what it writes is needed, where nobody would otherwise delete that. */
  readonly keepFor?: number;
  /** A release that will probably find its claim alone in the hash, where HDEL does it without a script. */
  readonly plain?: boolean;
  /** The most bytes of a result that it sends or asks for. They are rationed, so that they hold nothing else up. */
  readonly bytes?: number;
  /** It carries a later piece of a large result, or one that nobody waits for, and goes behind everything else. */
  readonly bulk?: boolean;
  decode(outcome: Outcome, server: ServerStatus): T | Failure;
}

/** How often Redis may turn an operation away before its caller is told. */
export const REFUSALS_MAX = 5;

/** An operation on its way to Redis and back. */
export class Pending {
  /** How often Redis has turned it away. */
  refusals = 0;
  /** Its batch was refused for the sake of some key, so it goes in a call of its own. */
  alone = false;
  /** Its slot is being moved to this server. */
  asking = false;

  constructor(
    readonly operation: Operation,
    readonly resolve: (answer: unknown) => void,
  ) {}
}

export interface RedisSettings {
  readonly prefix: string;
  readonly allowEviction: boolean;
  /** The server's `maxmemory-policy` as the user states it, for a server that does not tell. */
  readonly evictionPolicy?: string;
  /** What the log calls it. */
  readonly name: string;
  /** A `'member'` is one of a quorum. An `'observer'` takes no locks, and no part in recovery. */
  readonly role: 'alone' | 'member' | 'observer';
}

/** The store, as each of its parts sees it. */
export interface Context {
  readonly instance: Instance;
  readonly names: Names;
  readonly settings: RedisSettings;
  /** Start-up is still waiting for Redis. */
  readonly starting: boolean;
  /** Sends an operation to whichever server has its key now. */
  submit<T>(operation: Operation<T>): Reply<T>;
  /** Puts back the turns of jobs and the recent results, after one server's loss of data, which may be only a flush. */
  restoreRecords(to: Connection, flushed: boolean): Promise<void>;
  /** Takes a message from the channel of forgotten results. */
  hearForgotten(message: string): void;
  /** Has `name`, which has no expiry in Redis, deleted if it is no longer needed after `span`. Gives whether it will. */
  sweepLater(name: string, span: number): boolean;
}

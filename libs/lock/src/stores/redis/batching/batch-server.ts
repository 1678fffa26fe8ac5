import type { Failure } from '../../../core/store.js';
import type { Header } from './batch.js';
import type { Connection } from '../connection/connection.js';
import type { Operation, Pending, ServerStatus } from './operation.js';
import type { Script } from '../scripts/script.js';
import type { Seal, Seals } from '../recovery/seals.js';

/** `true`: the reply may be believed. `false`: the server's epoch has changed. */
export type Verdict = boolean | Error;

/** What a batcher needs of its server. */
export interface BatchServer extends ServerStatus {
  readonly connection: Connection;
  readonly seals: Seals;
  /** The keys of one call must share a slot. */
  readonly sharded: boolean;
  /** Whether its keys may have an expiry in Redis. */
  readonly expires: boolean;
  /** Why this operation may not be sent, whatever else works. */
  refusal(operation: Operation): Failure | undefined;
  /** Which operations may be sent now. */
  accepts(): 'all' | 'upkeep' | 'none';
  /** Why operations are held up, if not just by their number. */
  obstacle(): Error | undefined;
  /** The seal that the script must find for this operation, where there are seals. */
  sealOf(operation: Operation): Seal | undefined;
  header(sentAt: number, expiresAt: number, seal: Seal | undefined): Header;
  namedScript(plain: Script): Script | undefined;
  /** Sends whatever has to follow a batch before its reply counts. Gives nothing if it counts as it is. */
  confirm(sentAt: number): Promise<Verdict> | undefined;
  /** Takes the head of a batch's reply. */
  answered(sentAt: number, time: number, state: number): void;
  /** Takes wake-ups that came with a reply. */
  receive(news: string): void;
  doubt(lostScript?: Script): void;
  startOver(cause: Error): void;
  /** The key belongs to another server. */
  redirect(pending: Pending, error: Error): void;
}

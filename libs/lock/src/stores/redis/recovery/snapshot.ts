import type { EvictionVerdict } from '../connection/eviction.js';
import type { Abilities, Info } from '../connection/probe.js';
import type { ServerState } from './heartbeat-sender.js';

/** All that `Server` reads of recovery. `Membership` replaces it whenever something changes. */
export interface RecoverySnapshot {
  /** A heartbeat has been answered since the last reason to think that the server has changed. */
  readonly known: boolean;
  /** What the last heartbeat found. An observer sends no heartbeats, and has only `info`. */
  readonly state?: ServerState;
  readonly info?: Info;
  readonly abilities?: Abilities;
  readonly eviction: EvictionVerdict;
  /** The longest lease that may be asked for, since a successor of this server would wait that long for it. */
  readonly provenLease: number;
  /** The server's time until which this instance's renewals put back leases that the server has lost, or 0. */
  readonly restoreUntil: number;
}

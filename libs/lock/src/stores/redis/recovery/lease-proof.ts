import { now, sleep } from '../../../core/time/clock.js';
import { HEARTBEAT_WHILE_QUIET, OVERLAP, POLL } from '../../../core/time/time-limits.js';
import type { Connection } from '../connection/connection.js';
import type { Trust } from '../topology/trust.js';
import type { ServerState } from './heartbeat-sender.js';

/**
 * Makes sure that a promoted replica would wait for a lease, before one so long is asked for. The heartbeat that
 * announced the lease could have gone to a former primary, whose successor would never hear of it.
 */
export class LeaseProof {
  /** The longest lease that may be asked for. */
  proven = 0;
  private announced = 0;
  private closed = false;

  constructor(
    private readonly connection: Connection,
    private readonly trust: Trust,
  ) {}

  /** Takes a heartbeat's reply. Gives a promise if it has begun to prove a longer lease. */
  update({ announced, joined, changed }: ServerState, replicas = 0): Promise<void> | undefined {
    // An instance that was pruned from the roster starts again.
    if (joined && !changed) this.proven = this.announced = 0;
    const grown = announced > this.announced;
    this.announced = announced;
    const needsNoProof = replicas === 0 || changed;
    this.proven = needsNoProof ? announced : Math.min(this.proven, announced);
    return grown && !needsNoProof ? this.prove(announced, replicas) : undefined;
  }

  close(): void {
    this.closed = true;
  }

  /**
   * The announcement is safe once every replica has it. It is also safe once the witnesses still name this primary
   * so long afterwards that they would have heard of an earlier promotion.
   */
  private async prove(lease: number, replicas: number): Promise<void> {
    const newsBy = now() + OVERLAP;
    const wait = this.connection.call('wait', [replicas, HEARTBEAT_WHILE_QUIET], HEARTBEAT_WHILE_QUIET);
    const acknowledged = (await wait.catch(() => 0)) as number;
    while (acknowledged < replicas && !this.closed && !this.trust.covers(newsBy)) {
      // The witnesses' next routine answer may come after a call with no `wait` has given up.
      this.trust.refresh();
      await sleep(POLL);
    }
    this.proven = Math.max(this.proven, Math.min(lease, this.announced));
  }
}

import { now, sleep } from '../../../core/clock.js';
import { HEARTBEAT_WHILE_QUIET, OVERLAP, POLL } from '../../../core/time-limits.js';
import type { Connection } from '../connection/connection.js';
import type { ServerState } from './heartbeat-sender.js';
import type { Trust } from '../topology/trust.js';

/** A lease may be asked for only once it is certain that this server's successor would wait for one so long. */
export class LeaseProof {
  /** The longest lease that may be asked for. */
  longest = 0;
  private proving = 0;

  constructor(
    private readonly connection: Connection,
    private readonly trust: Trust,
    private readonly wanted: () => boolean,
  ) {}

  /** Takes in a heartbeat's answer. Gives a promise if it has begun to prove a longer lease. */
  update({ announced, joined, changed }: ServerState, replicas = 0): Promise<void> | undefined {
    if (joined && !changed) this.longest = this.proving = 0;
    const grown = announced > this.proving;
    this.proving = announced;
    if (replicas === 0 || changed) return void (this.longest = announced);
    this.longest = Math.min(this.longest, announced);
    return grown ? this.prove(announced, replicas) : undefined;
  }

  /**
   * The server on whose roster this instance has just written could be a former primary. No successor has missed
   * that write if every replica has it, or if none was named in the time that such news takes.
   */
  private async prove(lease: number, replicas: number): Promise<void> {
    const newsBy = now() + OVERLAP;
    const wait = this.connection.call('wait', [replicas, HEARTBEAT_WHILE_QUIET], HEARTBEAT_WHILE_QUIET);
    const acknowledged = (await wait.catch(() => 0)) as number;
    while (acknowledged < replicas && this.wanted() && !this.trust.covers(newsBy)) await sleep(POLL);
    this.longest = Math.max(this.longest, Math.min(lease, this.proving));
  }
}

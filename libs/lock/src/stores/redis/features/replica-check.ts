import { now, orAfter, pollUntil } from '../../../core/time/clock.js';
import { GRACE, OUT_OF_TOUCH, REPLICA_WAIT } from '../../../core/time/time-limits.js';
import { Connection, type Endpoint } from '../connection/connection.js';
import { isReplyError } from '../connection/ioredis.js';
import type { Info } from '../connection/probe.js';
import { TOUCH_RESULT } from '../scripts/results.js';
import { hasBacklog } from '../topology/address-check.js';

/** A replica reports once a second, so one that has not for this many seconds has stopped. */
const LAG_MAX = 10;

/** A replica as its primary's INFO lists it. */
export interface AttachedReplica {
  readonly host: string;
  readonly port: number;
  /** It gets writes as they happen. Otherwise it is still being sent a full copy, or is loading that. */
  readonly online: boolean;
  /** It has not reported for some seconds, as when it is frozen or cut off. */
  readonly silent: boolean;
}

export function attachedReplicas(info: Info | undefined): AttachedReplica[] {
  return Object.values(info ?? {}).flatMap((line = '') => {
    const [, host, port, state, offset, lag] =
      /^ip=(.*),port=(\d+),state=(\w+),offset=(\d+),lag=(\d+)/.exec(line) ?? [];
    // Redis calls it online once the copy has been sent. Its offset stays 0 until it has loaded that.
    const loading = offset === '0' && info?.master_repl_offset !== '0';
    const online = state === 'online' && !loading;
    return port ? { host, port: Number(port), online, silent: Number(lag) > LAG_MAX } : [];
  });
}

/** Gives nothing if the server does not say. Some providers give the number of replicas, but no list. */
function onlineReplicas(info: Info | undefined): number | undefined {
  if (info?.connected_slaves === undefined) return undefined;
  return Number(info.connected_slaves) - attachedReplicas(info).filter(({ online }) => !online).length;
}

/** Finds out whether results have reached a replica. WAIT blocks its connection, so this opens one of its own. */
export class ReplicaCheck {
  /** The server has a replica or had one lately, or does not say. */
  mayFailOver = true;
  private connection: Connection | undefined;
  /** The WAIT that is under way, and the one that later writes share. */
  private current = Promise.resolve(false);
  private next: Promise<boolean> | undefined;
  /** How many replicas are online, if the server says. */
  private online: number | undefined;
  /** Every replica that is online has stopped answering. */
  private allSilent = false;
  /** Whether a Cluster knows of a replica that is not attached to the server. */
  private someDetached = false;
  /** When a replica was last online or last acknowledged a result, and when none did. */
  private answeredAt = -Infinity;
  private missedAt = -Infinity;
  private closed = false;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly inCluster: boolean,
  ) {}

  /** Takes in the server's latest INFO, and the number of replicas that its witnesses could promote. */
  observe(info: Info | undefined, known = 0): void {
    this.online = onlineReplicas(info);
    const online = attachedReplicas(info).filter((replica) => replica.online);
    this.allSilent = online.length > 0 && online.every(({ silent }) => silent);
    this.someDetached = this.inCluster && known > Number(info?.connected_slaves ?? 0);
    this.mayFailOver = this.online !== 0 || known > 0 || hasBacklog(info);
    if (this.online ?? known) this.answeredAt = now();
  }

  /** Whether a result may have to wait for a replica. */
  get needed(): boolean {
    return this.online === undefined || this.expectsReplica();
  }

  /** Gives `false` if a replica should have the result of that run, and has not said so. */
  async confirm(name: string, runId: string): Promise<boolean> {
    if (this.allSilent) return false;
    const expected = this.expectsReplica();
    // Where the server does not say whether it has replicas, asking now and then is the only way to find one.
    const worthTrying = this.online === undefined && now() - this.missedAt >= OUT_OF_TOUCH;
    // A replica that has just been cut off is not waited for, but may be about to be promoted. On Cluster the result's lock
    // must then stay, since it may be on another shard, which would have no quiet period.
    if (!expected && !worthTrying) return !(this.someDetached && now() - this.answeredAt < OUT_OF_TOUCH);
    const confirmed = await orAfter(
      this.ask(name, runId).catch(() => false),
      GRACE,
      false,
    );
    if (confirmed) this.answeredAt = now();
    else this.missedAt = now();
    return confirmed || !expected;
  }

  /** The address leads to another server now, and this connection may have stayed on the former one. */
  reconnect(): void {
    this.connection?.drop(new Error('the address leads to another server'));
  }

  close(): void {
    this.closed = true;
    this.connection?.close();
  }

  /** Only a replica that is online can acknowledge a write. */
  private expectsReplica(): boolean {
    return this.online === undefined ? now() - this.answeredAt < OUT_OF_TOUCH : this.online > 0;
  }

  private async ask(name: string, runId: string): Promise<boolean> {
    if (this.closed) return false;
    const connection = (this.connection ??= new Connection(this.endpoint, { up: () => undefined }));
    await pollUntil(() => this.closed || connection.client !== undefined, GRACE);
    const touched = connection.call('eval', [TOUCH_RESULT.text, 1, name, runId]);
    const [found, acknowledged] = await Promise.all([touched, this.wait(connection)]);
    connection.proved();
    return found === 1 && acknowledged;
  }

  private wait(connection: Connection): Promise<boolean> {
    const { client } = connection;
    const send = async (): Promise<boolean> => {
      this.next = undefined;
      // WAIT on a new connection would cover none of the writes that were made on the old one.
      if (connection.client !== client) return false;
      return connection.call('wait', [1, REPLICA_WAIT], REPLICA_WAIT).then(
        (count) => count !== 0,
        // A server that has no WAIT can be asked no further.
        (error: Error) => isReplyError(error) && /unknown command|NOPERM/.test(error.message),
      );
    };
    return (this.next ??= this.current = this.current.then(send));
  }
}

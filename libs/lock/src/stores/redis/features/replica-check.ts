import { now, orAfter, pollUntil } from '../../../core/clock.js';
import { GRACE, OUT_OF_TOUCH, REPLICA_WAIT } from '../../../core/time-limits.js';
import { Connection, type Endpoint } from '../connection/connection.js';
import { isReplyError } from '../connection/ioredis.js';
import { TOUCH_RESULT } from '../scripts/results.js';

/** Finds out whether results have reached a replica. WAIT blocks its connection, so this opens one of its own. */
export class ReplicaCheck {
  private connection: Connection | undefined;
  /** The WAIT that is under way, and the one that later writes share. */
  private current = Promise.resolve(false);
  private next: Promise<boolean> | undefined;
  /** For a server that does not say how many replicas it has: when one last answered, and when none did. */
  private answeredAt = -Infinity;
  private missedAt = -Infinity;
  private closed = false;

  constructor(private readonly endpoint: Endpoint) {}

  /** Gives `false` if a replica should have the result of that run, and has not said so. */
  async confirm(name: string, runId: string, replicas: number | undefined): Promise<boolean> {
    const expected = replicas === undefined ? now() - this.answeredAt < OUT_OF_TOUCH : replicas > 0;
    if (!expected && (replicas === 0 || now() - this.missedAt < OUT_OF_TOUCH)) return true;
    const confirmed = await orAfter(
      this.ask(name, runId).catch(() => false),
      GRACE,
      false,
    );
    if (confirmed) this.answeredAt = now();
    else this.missedAt = now();
    return confirmed || !expected;
  }

  close(): void {
    this.closed = true;
    this.connection?.close();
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
      // On a later connection it would cover none of these writes.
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

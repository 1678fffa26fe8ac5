import { now, orAfter } from '../../../core/clock.js';
import { DEFAULT_WAIT, FAILOVER_MAX } from '../../../core/time-limits.js';
import { Connection, type Endpoint } from '../connection/connection.js';
import { type Info, readInfo } from '../connection/probe.js';
import type { HeartbeatReply } from '../recovery/heartbeat.js';

type Found = HeartbeatReply & { readonly info: Info | undefined };

export interface AddressEvents {
  /** Whether the server is to be believed only for a while after each `confirmed`. */
  needsConfirming(needed: boolean): void;
  /** The server was still the primary at that local time. */
  confirmed(askedAt: number): void;
  /** New connections lead to another server. */
  moved(): void;
}

/**
 * Stands in for witnesses where a primary with replicas is behind one address. After a failover a proxy sends new
 * connections to the new primary, but may leave ours on the old one, which goes on taking writes.
 *
 * A promoted replica stops replicating, so a primary that has all its replicas has not been replaced. For a while
 * after it has lost one, it is believed only as long as a new connection to the address still leads to it.
 */
export class AddressCheck {
  private run: string | undefined;
  private replicated = false;
  private replicas = 0;
  /** How many replicas the server had before it lost one, and until when that loss is suspect. */
  private loss: { replicas: number; until: number } | undefined;
  private endDial: (() => void) | undefined;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly events: AddressEvents,
  ) {}

  /** Takes what each heartbeat found. */
  observe(state: Found, askedAt: number): void {
    const replicas = liveReplicas(state.info);
    if (state.info?.run_id !== this.run) {
      this.run = state.info?.run_id;
      this.replicated = false;
      this.replicas = 0;
      this.loss = undefined;
    }
    if (this.run === undefined) return this.events.needsConfirming(false);
    if (!this.replicated && isReplicated(state)) {
      // The server should have a replica. If it has none, it may have lost it just before this instance came.
      this.replicated = true;
      this.replicas = Math.max(this.replicas, 1);
    }

    if (replicas < this.replicas) {
      this.loss = {
        replicas: Math.max(this.replicas, this.loss?.replicas ?? 0),
        until: now() + FAILOVER_MAX,
      };
    } else if (this.loss && now() > this.loss.until) this.loss = undefined;
    this.replicas = replicas;

    this.events.needsConfirming(replicas > 0 || this.loss !== undefined);
    if (this.loss && replicas < this.loss.replicas) void this.dial(this.run);
    else this.events.confirmed(askedAt);
  }

  close(): void {
    this.run = undefined;
    this.endDial?.();
  }

  private async dial(run: string): Promise<void> {
    if (this.endDial) return;
    const askedAt = now();
    let connection!: Connection;
    const reading = new Promise<Info | undefined>((resolve) => {
      this.endDial = () => resolve(undefined);
      connection = new Connection(this.endpoint, {
        // A connection that breaks is made again, and asks again.
        up: () => void readInfo(connection, 'server').then(resolve, () => undefined),
      });
    });
    const found = (await orAfter(reading, DEFAULT_WAIT, undefined))?.run_id;
    connection.close();
    this.endDial = undefined;
    if (found === undefined || run !== this.run) return;
    if (found === run) this.events.confirmed(askedAt);
    else this.events.moved();
  }
}

/** Whether the server has had a replica, or has been one, within the last hour or so. */
export function hasBacklog(info: Info | undefined): boolean {
  return info?.repl_backlog_active === '1';
}

/** A primary that restarts empty forgets its replicas, but the instances that knew of them give its epoch an overlap. */
export function isReplicated({ info, epoch, now: serverTime }: Found): boolean {
  return hasBacklog(info) || (epoch.overlapUntil > epoch.since && serverTime < epoch.since + FAILOVER_MAX);
}

/** A replica acknowledges each second. One that is cut off stays listed for a minute, but its `lag` grows. */
function liveReplicas(info: Info = {}): number {
  return Object.values(info).filter((line) => /state=online,.*lag=[01]\b/.test(line!)).length;
}

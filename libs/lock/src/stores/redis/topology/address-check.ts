import { now } from '../../../core/time/clock.js';
import { FAILOVER_MAX, RETRY_LATER } from '../../../core/time/time-limits.js';
import { Connection, type Endpoint } from '../connection/connection.js';
import { type Info, readInfo } from '../connection/probe.js';
import type { HeartbeatReply } from '../recovery/heartbeat.js';
import { ServerClock } from '../recovery/server-clock.js';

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
  /** At the last heartbeat: how many connections the server had rejected, and how often ours had failed. */
  private counts = { rejected: Infinity, failures: 0 };
  /** Keeps the quickest heartbeat's measurement. The membership's clock is set anew by each, however slow. */
  private readonly clock = new ServerClock();
  private dialling: Connection | undefined;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly events: AddressEvents,
  ) {}

  /** Takes what each heartbeat found. */
  observe(state: Found, askedAt: number): void {
    const measuredAt = this.dateOf(state.info, askedAt);
    const lags = replicaLags(state.info);
    // A replica acknowledges each second. One that is cut off stays listed for a minute, but its lag grows.
    const replicas = lags.filter((lag) => lag <= 1).length;
    if (state.info?.run_id !== this.run) {
      this.run = state.info?.run_id;
      this.replicated = false;
      this.replicas = 0;
      this.loss = undefined;
      this.hangUp();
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
    const turnedAway = this.wasTurnedAway(state.info);
    if (!this.loss || replicas >= this.loss.replicas) {
      this.hangUp();
      return this.events.confirmed(askedAt);
    }
    // A busy server reads acknowledgements late. They still show that it had its replicas that long ago.
    const lag = lags.at(this.loss.replicas - 1);
    if (lag !== undefined) this.events.confirmed(Math.min(measuredAt - (lag - 1) * 1000, askedAt));
    if (!this.dialling) this.dial(this.run);
    // A connection that fails is tried again every RETRY_LATER.
    else if (turnedAway) this.events.confirmed(askedAt - RETRY_LATER);
  }

  /** Why the new connection has not been answered, while there is one. */
  problem(): Error | undefined {
    const cause = this.dialling?.problem();
    return cause && new Error('a new connection fails, as when a proxy finds no primary', { cause });
  }

  close(): void {
    this.hangUp();
  }

  /**
   * The local time at which the server measured its replicas' lag. On a busy server that is long after `askedAt`, and
   * the lag has grown meanwhile, so counting back from `askedAt` would cost holders their locks.
   *
   * Too late a time would vouch for a former primary. So it is the time in the INFO itself, since the heartbeat's script
   * may run much later, and `localTime` errs towards earlier. Only a server's clock that gains can make it late, and by
   * no more than a reply's travel time, after which the result lies in the future and the clock is set anew.
   */
  private dateOf(info: Info | undefined, askedAt: number): number {
    // Before Redis 6.2 there is only the safe guess.
    if (!info?.server_time_usec) return askedAt;
    const serverTime = Number(info.server_time_usec) / 1000;
    if (info.run_id !== this.run || this.clock.localTime(serverTime) > now())
      this.clock.set(askedAt, serverTime);
    else this.clock.refine(askedAt, serverTime);
    return this.clock.localTime(serverTime);
  }

  /**
   * A server at `maxclients` answers no new connection. But it counts those that it rejects, so if that count grows
   * while ours keep failing, the address still leads there.
   */
  private wasTurnedAway(info: Info | undefined): boolean {
    const before = this.counts;
    this.counts = { rejected: Number(info?.rejected_connections), failures: this.dialling?.failures ?? 0 };
    return this.counts.rejected > before.rejected && this.counts.failures > before.failures;
  }

  private dial(run: string): void {
    const askedAt = now();
    const answered = (info: Info | undefined): void => {
      if (this.dialling !== connection) return;
      if (!info?.run_id) return connection.drop(new Error('Redis refused a new connection'));
      this.hangUp();
      if (info.run_id === run) this.events.confirmed(askedAt);
      else this.events.moved();
    };
    const connection: Connection = new Connection(this.endpoint, {
      // A connection that breaks is made again, and asks again.
      up: () => void readInfo(connection, 'server').then(answered, (error: Error) => connection.drop(error)),
    });
    this.dialling = connection;
  }

  private hangUp(): void {
    this.dialling?.close();
    this.dialling = undefined;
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

/** The seconds since each online replica last acknowledged, least first. */
function replicaLags(info: Info = {}): number[] {
  const lags = Object.values(info).flatMap((line) => /state=online,.*lag=(\d+)/.exec(line!)?.[1] ?? []);
  return lags.map(Number).sort((one, other) => one - other);
}

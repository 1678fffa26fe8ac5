import { Alarm, now } from '../../../core/time/clock.js';
import { REPLICA_WAIT, WITNESS_EVERY } from '../../../core/time/time-limits.js';
import type { Connection, Endpoint } from '../connection/connection.js';
import type { Context } from '../batching/operation.js';
import { readInfo } from '../connection/probe.js';
import { attachedReplicas } from '../features/replica-check.js';
import { Server } from '../server.js';
import { setupError } from '../setup-error.js';
import { type Placement, wholeKeyspace } from './placement.js';
import { askSentinel, isAmong, liveReplicas, type SentinelView, staleEntries } from './sentinel-view.js';
import { type Address, nameOf, type Topology } from './topology.js';
import { confirmedAt, Witness } from './witness.js';

export interface SentinelPlacement extends Placement {
  /** The entries that the Sentinels have for servers that are down. */
  staleEntries(): ReturnType<typeof staleEntries>;
  /** The replicas that the Sentinels can reach, by the addresses that they announce. */
  listedReplicas(): Address[];
}

/**
 * Follows the primary that the Sentinels name. A deposed primary goes on taking writes, so it is believed only
 * while at least half of the Sentinels, or else every one of its replicas, have recently confirmed it.
 */
export class SentinelTopology implements Topology {
  private readonly sentinels = new Map<string, Witness<SentinelView>>();
  private readonly seeds: Set<string>;
  private readonly placement: SentinelPlacement = {
    ...wholeKeyspace(),
    witnesses: {
      ask: () => [...this.sentinels.values(), this.replicas].forEach((witness) => witness?.poll()),
      replicas: () => liveReplicas(this.view!),
      hint: () => this.hint(),
    },
    staleEntries: () => staleEntries(this.latestViews(), this.options.name!),
    listedReplicas: () => this.view!.replicas.filter(({ down }) => !down),
  };
  private readonly alarm = new Alarm(() => this.fallBack());
  private server: Server | undefined;
  /** The view that `server` came from. */
  private view: SentinelView | undefined;
  /** When the Sentinels that last confirmed the primary were asked. */
  private confirmed = -Infinity;
  /** Asks the primary for its replicas' word, while that of the Sentinels is missing. */
  private replicas: Witness<boolean> | undefined;

  constructor(
    private readonly context: Context,
    private readonly options: Endpoint,
  ) {
    for (const { host = 'localhost', port = 26379 } of options.sentinels!) this.watch({ host, port });
    this.seeds = new Set(this.sentinels.keys());
    this.alarm.in(WITNESS_EVERY);
  }

  route(): Server | undefined {
    return this.server;
  }

  servers(): Server[] {
    return this.server ? [this.server] : [];
  }

  gap(): Error | undefined {
    if (this.server) return undefined;
    const causes = [...this.sentinels.values()].map(({ cause }) => cause);
    const faults = causes.map(setupError);
    return faults.every(Boolean) ? faults[0] : new Error('no Sentinel names a primary', { cause: causes[0] });
  }

  async close(leave: boolean): Promise<void> {
    this.alarm.clear();
    for (const sentinel of this.sentinels.values()) sentinel.close();
    this.replicas?.close();
    await this.server?.close(leave);
  }

  private watch(address: Address): void {
    if (this.sentinels.has(nameOf(address))) return;
    const { sentinelUsername: username, sentinelPassword: password, sentinelTLS: tls } = this.options;
    const { family, connectTimeout } = this.options;
    const options = { ...address, username, password, tls, family, connectTimeout };
    this.sentinels.set(nameOf(address), new Witness(options, this.ask, this.weigh));
  }

  private readonly ask = (connection: Connection): Promise<SentinelView> =>
    askSentinel(connection, this.options);

  /** The Sentinels that have answered lately. Each is there once, although it can have two addresses. */
  private heard(): Witness<SentinelView>[] {
    const recent = [...this.sentinels.values()].filter((each) => each.recent);
    return [...new Map(recent.map((each) => [each.view!.id, each])).values()];
  }

  /** The views of those Sentinels, or if there are none, the last that was followed. */
  private latestViews(): SentinelView[] {
    const views = this.heard().map(({ view }) => view!);
    return views.length > 0 ? views : [this.view!];
  }

  /** Says so if too few Sentinels answer, and entries for servers that have gone may be the reason. */
  private hint(): Error | undefined {
    const stale =
      this.heard().length < confirmationsNeeded(this.latestViews()) && this.placement.staleEntries();
    if (!stale) return undefined;
    return new Error(
      `nobody confirms that ${this.server!.address} is still the primary, and ${stale.text}. ${stale.fix}`,
    );
  }

  private readonly weigh = (): void => {
    const heard = this.heard();
    const views = heard.map(({ view }) => view!);
    if (views.length === 0) return;
    const newest = views.reduce((best, view) => (view.epoch > best.epoch ? view : best));
    const majority = Math.floor(groupSize(views) / 2) + 1;
    // A Sentinel that was cut off still names the old primary. So a view with an earlier epoch than the one that is
    // followed counts only if a majority has answered, as after the whole group was set up anew.
    if (!this.view || newest.epoch >= this.view.epoch || views.length >= majority) this.follow(newest);
    this.discover(views);

    const agreeing = heard.filter(({ view }) => nameOf(view!.primary) === this.server!.address);
    if (agreeing.some(({ view }) => view!.replacing)) return;
    const confirming = agreeing.filter(({ view }) => !view!.doubts);
    this.confirmed = Math.max(this.confirmed, confirmedAt(confirming, confirmationsNeeded(views)));
    this.server!.vouch(this.confirmed);
  };

  private follow(view: SentinelView): void {
    this.view = view;
    if (nameOf(view.primary) === this.server?.address) return;
    void this.server?.close(false);
    this.replicas?.close();
    this.replicas = undefined;
    this.confirmed = -Infinity;
    this.server = new Server(this.context, this.primaryOptions(), this.placement);
  }

  private discover(views: SentinelView[]): void {
    if (this.options.updateSentinels === false) return;
    const others = views.flatMap((view) => view.others);
    const known = new Set(views.map(({ id }) => id));
    for (const { id, host, port } of others) if (!known.has(id)) this.watch({ host, port });
    const listed = new Set(others.map(nameOf));
    for (const [name, sentinel] of this.sentinels) {
      if (this.seeds.has(name) || listed.has(name) || sentinel.recent) continue;
      sentinel.close();
      this.sentinels.delete(name);
    }
  }

  private primaryOptions(): Endpoint {
    const { tls, enableTLSForSentinelMode } = this.options;
    return { ...this.options, ...this.view!.primary, tls: enableTLSForSentinelMode ? tls : undefined };
  }

  /** Without the Sentinels' word, ask the replicas: one that acknowledges a write has not been promoted. */
  private fallBack(): void {
    this.alarm.in(WITNESS_EVERY / 2);
    const server = this.server;
    if (!server || now() - this.confirmed < WITNESS_EVERY * 1.5) {
      this.replicas?.close();
      this.replicas = undefined;
      return;
    }
    this.replicas ??= new Witness(this.primaryOptions(), this.askReplicas, () => {
      if (this.replicas?.view) server.vouch(this.replicas.askedAt);
    });
  }

  /** WAIT counts any replica, so each that the Sentinels know must be attached, and all that are must answer. */
  private readonly askReplicas = async (connection: Connection): Promise<boolean> => {
    const { names, instance } = this.context;
    const before = attachedReplicas(await readInfo(connection, 'replication'));
    const attached = await Promise.all(this.view!.replicas.map((replica) => isAmong(replica, before)));
    if (before.length === 0 || attached.includes(false)) return false;
    const [, acknowledged, info] = await Promise.all([
      connection.call('hset', [names.records(names.leaseRecord(0)).record, 'probe', instance.id]),
      connection.call('wait', [before.length, REPLICA_WAIT], REPLICA_WAIT),
      readInfo(connection, 'replication'),
    ]);
    const unchanged = String(attachedReplicas(info).map(nameOf)) === String(before.map(nameOf));
    return acknowledged === before.length && unchanged;
  };
}

/** How many Sentinels there are, by the one that knows of the most. Those that are down count too. */
function groupSize(views: SentinelView[]): number {
  return Math.max(...views.map(({ others }) => others.length + 1));
}

/** A failover takes the votes of more than half of the Sentinels, so any half includes one that took part in it. */
function confirmationsNeeded(views: SentinelView[]): number {
  return Math.ceil(groupSize(views) / 2);
}

import { Alarm, now } from '../../../core/clock.js';
import { REPLICA_WAIT, WITNESS_EVERY } from '../../../core/time-limits.js';
import type { Connection, Endpoint } from '../connection/connection.js';
import { fieldsOf } from '../recovery/heartbeat.js';
import type { Context } from '../batching/operation.js';
import { wholeKeyspace } from './placement.js';
import { type Info, readInfo } from '../connection/probe.js';
import { Server } from '../server.js';
import { SetupError, setupError } from '../setup-error.js';
import { type Address, nameOf, type Topology, translated } from './topology.js';
import { confirmedAt, Witness } from './witness.js';

/** One Sentinel's view of the primary. */
interface View {
  id: string;
  primary: Address;
  epoch: number;
  /** It thinks that the primary is down. */
  doubts: boolean;
  /** It is about to promote another. */
  replacing: boolean;
  /** The address of each, as the primary's INFO gives it. */
  replicas: string[];
  liveReplicas: number;
  others: (Address & { id: string })[];
}

/**
 * Follows the primary that the Sentinels name. A deposed primary goes on taking writes, so it is believed only
 * while a majority of Sentinels, or else every one of its replicas, has recently confirmed it.
 */
export class SentinelTopology implements Topology {
  private readonly sentinels = new Map<string, Witness<View>>();
  private readonly seeds: Set<string>;
  private readonly placement = {
    ...wholeKeyspace(),
    witnesses: {
      ask: () => [...this.sentinels.values(), this.replicas].forEach((witness) => witness?.poll()),
      replicas: () => this.view!.liveReplicas,
    },
  };
  private readonly alarm = new Alarm(() => this.fallBack());
  private server: Server | undefined;
  /** The view that `server` came from. */
  private view: View | undefined;
  private confirmed = -Infinity;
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

  private readonly ask = async (connection: Connection): Promise<View> => {
    const { name, natMap } = this.options;
    const ask = (...args: string[]): Promise<unknown> => connection.call('sentinel', args);
    const [id, named, master, others, replicas] = await Promise.all([
      // Redis 6.0 has no such command.
      ask('myid').catch(async () => (await readInfo(connection, 'server'))?.run_id),
      ask('get-master-addr-by-name', name!),
      ask('master', name!),
      ask('sentinels', name!),
      ask('replicas', name!),
    ]).catch((error: Error) => {
      if (!error.message.includes('No such master')) throw error;
      throw new SetupError(`the Sentinels know no primary by the \`name\` "${name}"`);
    });
    const [host, port] = named as string[];
    const state = fieldsOf(master);
    const known = (replicas as unknown[]).map(fieldsOf);
    return {
      id: id as string,
      primary: translated({ host, port: Number(port) }, natMap),
      epoch: Number(state['config-epoch']),
      // Once it has promoted a replica it names that one, while its flags still describe the old primary.
      doubts: state.flags.includes('_down') && state.ip === host && state.port === port,
      replacing: state.flags.includes('failover_in_progress') && state.ip === host && state.port === port,
      replicas: known.map((replica) => `${replica.ip}:${replica.port}`),
      liveReplicas: known.filter(({ flags }) => !flags.includes('s_down')).length,
      others: (others as unknown[]).map(fieldsOf).map((other) => ({
        ...translated({ host: other.ip, port: Number(other.port) }, natMap),
        id: other.runid,
      })),
    };
  };

  private readonly weigh = (): void => {
    // By id, since one Sentinel can have two addresses.
    const recent = [...this.sentinels.values()].filter((each) => each.recent);
    const heard = [...new Map(recent.map((each) => [each.view!.id, each])).values()];
    const views = heard.map(({ view }) => view!);
    if (views.length === 0) return;
    const newest = views.reduce((best, view) => (view.epoch > best.epoch ? view : best));
    const majority = Math.floor(Math.max(...views.map(({ others }) => others.length + 1)) / 2) + 1;
    // A Sentinel that was cut off still names the old primary; only a majority can overrule a later epoch.
    if (!this.view || newest.epoch >= this.view.epoch || views.length >= majority) this.follow(newest);
    this.discover(views);

    const agreeing = heard.filter(({ view }) => nameOf(view!.primary) === this.server!.address);
    if (agreeing.some(({ view }) => view!.replacing)) return;
    this.confirmed = Math.max(
      this.confirmed,
      confirmedAt(
        agreeing.filter(({ view }) => !view!.doubts),
        majority,
      ),
    );
    this.server!.vouch(this.confirmed);
  };

  private follow(view: View): void {
    this.view = view;
    if (nameOf(view.primary) === this.server?.address) return;
    void this.server?.close(false);
    this.replicas?.close();
    this.replicas = undefined;
    this.confirmed = -Infinity;
    this.server = new Server(this.context, this.primaryOptions(), this.placement);
  }

  private discover(views: View[]): void {
    if (this.options.updateSentinels === false) return;
    const others = views.flatMap((view) => view.others);
    const known = new Set(views.map(({ id }) => id));
    for (const { id, ...address } of others) if (!known.has(id)) this.watch(address);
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
    if (before.length === 0 || !this.view!.replicas.every((replica) => before.includes(replica)))
      return false;
    const [, acknowledged, info] = await Promise.all([
      connection.call('hset', [names.records(names.legacyRecord(0)).record, 'probe', instance.id]),
      connection.call('wait', [before.length, REPLICA_WAIT], REPLICA_WAIT),
      readInfo(connection, 'replication'),
    ]);
    return acknowledged === before.length && String(attachedReplicas(info)) === String(before);
  };
}

function attachedReplicas(info: Info | undefined): string[] {
  return Object.values(info ?? {}).flatMap(
    (line) => /^ip=(.*),port=(\d+)/.exec(line!)?.slice(1).join(':') ?? [],
  );
}

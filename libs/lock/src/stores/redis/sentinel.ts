import type { RedisOptions } from 'ioredis';
import { Alarm, now } from '../../core/timed.js';
import type { Connection } from './connection.js';
import { type Context, SetupError } from './context.js';
import { type Memory, setupError } from './handshake.js';
import { Server } from './server.js';
import {
  type Address,
  confirmedAt,
  nameOf,
  OVERLAP,
  type Topology,
  translated,
  TRUST,
  Witness,
  WITNESS_EVERY,
} from './topology.js';

/** One Sentinel's view of the primary. */
interface View {
  id: string;
  primary: Address;
  epoch: number;
  /** It thinks that the primary is down. */
  doubts: boolean;
  /** It is about to promote another. */
  replacing: boolean;
  replicas: number;
  others: (Address & { id: string })[];
}

function fields(list: unknown): Record<string, string> {
  const flat = list as string[];
  return Object.fromEntries(flat.flatMap((name, index) => (index % 2 ? [] : [[name, flat[index + 1]]])));
}

/**
 * Follows the primary that the Sentinels name. A deposed primary goes on taking writes, so it is believed only
 * while a majority of Sentinels, or else every one of its replicas, has recently confirmed it.
 */
export class SentinelTopology implements Topology {
  private readonly sentinels = new Map<string, Witness<View>>();
  private readonly seeds: Set<string>;
  private readonly memory: Memory = { returning: false, longest: 0, overlap: OVERLAP };
  private readonly alarm = new Alarm(() => this.fallBack());
  private server: Server | undefined;
  /** The view that `server` came from. */
  private view: View | undefined;
  private confirmed = -Infinity;
  private replicas: Witness<boolean> | undefined;

  constructor(
    private readonly context: Context,
    private readonly options: RedisOptions,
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

  close(): void {
    this.alarm.sleep();
    for (const sentinel of this.sentinels.values()) sentinel.close();
    this.replicas?.close();
    this.server?.close();
  }

  private watch(address: Address): void {
    if (this.sentinels.has(nameOf(address))) return;
    const { sentinelUsername: username, sentinelPassword: password, sentinelTLS: tls, family } = this.options;
    const options = { ...address, username, password, tls, family };
    this.sentinels.set(nameOf(address), new Witness(options, this.ask, this.weigh));
  }

  private readonly ask = async (connection: Connection): Promise<View> => {
    const { name, natMap } = this.options;
    const ask = (...args: string[]): Promise<unknown> => connection.call('sentinel', args);
    const [id, named, master, others] = await Promise.all([
      ask('myid'),
      ask('get-master-addr-by-name', name!),
      ask('master', name!),
      ask('sentinels', name!),
    ]).catch((error: Error) => {
      if (!error.message.includes('No such master')) throw error;
      throw new SetupError(`nestjs-locked: the Sentinels know no primary by the \`name\` "${name}"`);
    });
    const [host, port] = named as string[];
    const state = fields(master);
    return {
      id: id as string,
      primary: translated({ host, port: Number(port) }, natMap),
      epoch: Number(state['config-epoch']),
      // Once it has promoted a replica it names that one, while its flags still describe the old primary.
      doubts: state.flags.includes('_down') && state.ip === host && state.port === port,
      replacing: state.flags.includes('failover_in_progress') && state.ip === host && state.port === port,
      replicas: Number(state['num-slaves']),
      others: (others as unknown[]).map(fields).map((other) => ({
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
    this.server!.trust(this.confirmed + TRUST);
  };

  private follow(view: View): void {
    this.view = view;
    if (nameOf(view.primary) === this.server?.address) return;
    this.server?.close();
    this.replicas?.close();
    this.replicas = undefined;
    this.confirmed = -Infinity;
    const placement = { memory: this.memory, recordKey: () => this.context.names.server() };
    this.server = new Server(this.context, this.primaryOptions(), placement);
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

  private primaryOptions(): RedisOptions {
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
    let needed = 1;
    const ask = async (connection: Connection): Promise<boolean> => {
      // WAIT counts any replica, so one that came after the Sentinels' last word could stand in for one that left.
      const info = server.replid && ((await connection.call('info', ['replication'])) as string);
      const attached = Number(/connected_slaves:(\d+)/.exec(info)?.[1] ?? 0);
      needed = Math.max(needed, this.view!.replicas, attached);
      await connection.call('hset', [this.context.names.server(), 'probe', this.context.host.client]);
      return ((await connection.call('wait', [needed, WITNESS_EVERY])) as number) >= needed;
    };
    this.replicas ??= new Witness(this.primaryOptions(), ask, () => {
      if (this.replicas?.view) server.trust(this.replicas.askedAt + TRUST);
    });
  }
}

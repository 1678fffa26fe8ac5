import calculateSlot from 'cluster-key-slot';
import type { RedisOptions } from 'ioredis';
import { failure } from '../../core/store.js';
import { Alarm, now } from '../../core/timed.js';
import type { Connection } from './connection.js';
import { type Context, type Operation, SetupError } from './context.js';
import { setupError } from './handshake.js';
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

const SLOTS = 16384;
/** A move that was abandoned leaves a server that never gets a slot. */
const NEWCOMER_FOR = 30_000;

export interface ClusterTarget {
  seeds: RedisOptions[];
  options: RedisOptions;
  natMap: RedisOptions['natMap'];
}

/** One node's view of the cluster. */
interface View {
  ranges: [first: number, last: number, primary: string][];
  primaries: Set<string>;
  nodes: Map<string, Address>;
}

type SlotsReply = [first: number, last: number, ...nodes: [host: string | null, port: number][]][];

/**
 * Sends each key to its shard. A primary that is cut off or frozen can take writes for a while after it has been
 * replaced, so it is believed only while so many primaries list it that the rest could not have elected another.
 */
export class ClusterTopology implements Topology {
  private readonly witnesses = new Map<string, Witness<View>>();
  private readonly primaries = new Map<string, Server>();
  /** Servers that are being given their first slot, and when we were last sent there. Nothing can replace them. */
  private readonly newcomers = new Map<string, number>();
  private readonly recordKeys = new Map<string, string | undefined>();
  private readonly owners = new Array<Server | undefined>(SLOTS).fill(undefined);
  private readonly alarm = new Alarm(() => this.weigh());
  private view: View | undefined;
  private mapped = '';

  constructor(
    private readonly context: Context,
    private readonly target: ClusterTarget,
  ) {
    this.weigh();
  }

  route(key: string): Server | undefined {
    return this.owners[calculateSlot(key)];
  }

  servers(): Server[] {
    return [...this.primaries.values()];
  }

  gap(): Error | undefined {
    if (this.view)
      return this.owners.includes(undefined) ? new Error('some Cluster slots have no primary') : undefined;
    const causes = [...this.witnesses.values()].map(({ cause }) => cause);
    return causes.map(setupError).find(Boolean) ?? new Error('no Cluster node answers', { cause: causes[0] });
  }

  close(): void {
    this.alarm.sleep();
    for (const witness of this.witnesses.values()) witness.close();
    for (const server of this.primaries.values()) server.close();
  }

  private weigh(): void {
    this.alarm.in(WITNESS_EVERY);
    for (const [name, at] of this.newcomers) {
      if (now() - at > NEWCOMER_FOR && this.newcomers.delete(name)) this.mapped = '';
    }
    const recent = [...this.witnesses].filter(
      ([, witness]) => witness.recent && witness.view!.ranges.length > 0,
    );
    const confirmed = (view: View, primary: string): number => {
      const voters = recent.filter(
        ([name, each]) => view.primaries.has(name) && each.view!.primaries.has(primary),
      );
      return confirmedAt(
        voters.map(([, witness]) => witness),
        Math.ceil(view.primaries.size / 2),
      );
    };
    // Views differ while news spreads. Take the latest of those with the fewest unconfirmed primaries.
    let best: { view: View; doubtful: number } | undefined;
    const judged = new Set<string>();
    for (const [, { view }] of recent.toSorted(([, one], [, other]) => other.askedAt - one.askedAt)) {
      if (judged.size === judged.add(view!.ranges.join()).size) continue;
      const doubtful = [...view!.primaries].filter(
        (primary) => confirmed(view!, primary) === -Infinity,
      ).length;
      if (!best || doubtful < best.doubtful) best = { view: view!, doubtful };
    }
    if (best) {
      this.adopt(best.view);
      for (const name of best.view.primaries)
        this.primaries.get(name)!.trust(confirmed(best.view, name) + TRUST);
      for (const name of this.newcomers.keys()) this.primaries.get(name)!.trust(recent[0][1].askedAt + TRUST);
    }
    this.chooseWitnesses(recent.some(([name]) => this.view?.primaries.has(name)));
  }

  private adopt(view: View): void {
    this.view = view;
    if (view.ranges.join() === this.mapped) return;
    this.mapped = view.ranges.join();
    this.recordKeys.clear();
    this.owners.fill(undefined);
    for (const [first, last, name] of view.ranges)
      this.owners.fill(this.serverAt(view.nodes.get(name)!), first, last + 1);
    for (const [name, server] of this.primaries) {
      if (view.nodes.has(name)) this.newcomers.delete(name);
      if (view.primaries.has(name) || this.newcomers.has(name)) continue;
      server.close();
      this.primaries.delete(name);
    }
  }

  /** The primaries; and while none of them answers, every other node that is known. */
  private chooseWitnesses(answering: boolean): void {
    const wanted = new Map<string, RedisOptions>();
    for (const [name, address] of this.view?.nodes ?? []) {
      if (!answering || this.view!.primaries.has(name)) wanted.set(name, this.optionsFor(address));
    }
    if (!answering) for (const seed of this.target.seeds) wanted.set(nameOf(seed as Address), seed);
    for (const [name, witness] of this.witnesses) {
      if (wanted.has(name)) continue;
      witness.close();
      this.witnesses.delete(name);
    }
    for (const [name, options] of wanted) {
      if (this.witnesses.has(name)) continue;
      const ask = (connection: Connection): Promise<View> => this.ask(connection, options.host!);
      this.witnesses.set(name, new Witness(options, ask, () => this.weigh()));
    }
  }

  private async ask(connection: Connection, ownHost: string): Promise<View> {
    const reply = (await connection.call('cluster', ['slots']).catch((error: Error) => {
      if (!error.message.includes('cluster support disabled')) throw error;
      throw new SetupError('nestjs-locked: `redis` is a `Cluster`, but the server is not part of one');
    })) as SlotsReply;
    const view: View = { ranges: [], primaries: new Set(), nodes: new Map() };
    for (const [first, last, ...nodes] of reply.toSorted(([one], [other]) => one - other)) {
      const addresses = nodes.map(([host, port]) =>
        translated({ host: host || ownHost, port }, this.target.natMap),
      );
      for (const address of addresses) view.nodes.set(nameOf(address), address);
      view.primaries.add(nameOf(addresses[0]));
      view.ranges.push([first, last, nameOf(addresses[0])]);
    }
    return view;
  }

  private optionsFor(address: Address): RedisOptions {
    const seed = this.target.seeds.find((each) => nameOf(each as Address) === nameOf(address));
    return seed ?? { ...this.target.options, ...address };
  }

  private serverAt(address: Address): Server {
    const name = nameOf(address);
    let server = this.primaries.get(name);
    if (server) return server;
    // A primary that appears later may stand in for one that had our locks.
    const memories = this.servers().map((each) => each.placement.memory);
    const memory = {
      returning: memories.some(({ returning }) => returning),
      longest: Math.max(0, ...memories.map(({ longest }) => longest)),
      overlap: OVERLAP,
    };
    const placement = { memory, redirect: this.redirect, recordKey: () => this.recordKey(name) };
    server = new Server(this.context, this.optionsFor(address), placement);
    this.primaries.set(name, server);
    return server;
  }

  /** The first of a series of names that falls on this shard; every client finds the same one. */
  private recordKey(name: string): string | undefined {
    if (!this.recordKeys.has(name)) {
      const names = Array.from({ length: 2000 }, (_, number) => this.context.names.server(number));
      this.recordKeys.set(
        name,
        names.find((key) => this.route(key)?.address === name),
      );
    }
    return this.recordKeys.get(name);
  }

  private readonly redirect = (operation: Operation, error: Error): void => {
    const [, kind, slot, host, port] = /^(\w+) (\d+) (.*):(\d+)$/.exec(error.message)!;
    const sameHost = this.view!.nodes.get(this.owners[Number(slot)]?.address ?? '')?.host;
    const address = translated({ host: host || sameHost!, port: Number(port) }, this.target.natMap);
    if (kind === 'ASK' && !this.view!.nodes.has(nameOf(address))) {
      this.newcomers.set(nameOf(address), now());
      this.serverAt(address);
    }
    const server = this.primaries.get(nameOf(address));
    if (!server) for (const witness of this.witnesses.values()) witness.poll();
    if (!server || ++operation.redirects > 5) return operation.fail(failure(error, false));
    if (kind === 'MOVED') {
      this.owners[Number(slot)] = server;
      this.mapped = '';
    }
    operation.asking = operation.alone = kind === 'ASK';
    server.submit(operation);
  };
}

import type { RedisOptions } from 'ioredis';
import { failure } from '../../../core/contract/store.js';
import { Alarm, now } from '../../../core/time/clock.js';
import { OVERLAP, WITNESS_EVERY } from '../../../core/time/time-limits.js';
import type { Connection, Endpoint } from '../connection/connection.js';
import { type Context, type Pending, REFUSALS_MAX } from '../batching/operation.js';
import type { Placement } from './placement.js';
import { Idleness } from '../recovery/idleness.js';
import { Roster } from '../recovery/roster.js';
import { Server } from '../server.js';
import { SetupError, setupError } from '../setup-error.js';
import { SlotMap } from './slot-map.js';
import { type Address, nameOf, type Topology, translated } from './topology.js';
import { confirmedAt, Witness } from './witness.js';

/** A server that was being given its first slot is forgotten after this, in case the move was abandoned. */
const NEWCOMER_FOR = 30_000;

export interface ClusterTarget {
  seeds: Endpoint[];
  options: Endpoint;
  natMap: RedisOptions['natMap'];
}

/** One node's view of the cluster. */
interface View {
  ranges: [first: number, last: number, primary: string][];
  /** How many replicas each has. */
  primaries: Map<string, number>;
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
  /** Servers that are being given their first slot, and when an ASK last led there. They need no witnesses. */
  private readonly newcomers = new Map<string, number>();
  /** Former primaries, and when they were given up. Views that still list one are ignored as out of date. */
  private readonly deposed = new Map<string, number>();
  private readonly slots = new SlotMap();
  private readonly idleness = new Idleness(() => this.rosters());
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
    return this.slots.route(key);
  }

  servers(): Server[] {
    return [...this.primaries.values()];
  }

  gap(): Error | undefined {
    if (this.view) return this.slots.complete ? undefined : new Error('some Cluster slots have no primary');
    const causes = [...this.witnesses.values()].map(({ cause }) => cause);
    return causes.map(setupError).find(Boolean) ?? new Error('no Cluster node answers', { cause: causes[0] });
  }

  async close(leave: boolean): Promise<void> {
    this.alarm.clear();
    for (const witness of this.witnesses.values()) witness.close();
    await Promise.all(this.servers().map((server) => server.close(leave)));
  }

  private rosters(): Roster[] {
    return this.servers().map(({ placement }) => placement.roster);
  }

  private weigh(): void {
    this.alarm.in(WITNESS_EVERY);
    for (const [name, at] of this.newcomers) {
      if (now() - at > NEWCOMER_FOR && this.newcomers.delete(name)) this.mapped = '';
    }
    for (const [name, at] of this.deposed) if (now() - at > OVERLAP) this.deposed.delete(name);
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
      const ranges = view!.ranges.join();
      if (judged.has(ranges) || [...this.deposed.keys()].some((name) => view!.primaries.has(name))) continue;
      judged.add(ranges);
      const doubtful = [...view!.primaries.keys()].filter(
        (primary) => confirmed(view!, primary) === -Infinity,
      ).length;
      if (!best || doubtful < best.doubtful) best = { view: view!, doubtful };
    }
    if (best) {
      this.adopt(best.view);
      for (const name of best.view.primaries.keys())
        this.primaries.get(name)!.vouch(confirmed(best.view, name));
      for (const name of this.newcomers.keys()) this.primaries.get(name)!.vouch(recent[0][1].askedAt);
    }
    this.chooseWitnesses(recent.some(([name]) => this.view?.primaries.has(name)));
  }

  private adopt(view: View): void {
    this.view = view;
    if (view.ranges.join() === this.mapped) return;
    this.mapped = view.ranges.join();
    this.slots.assign(
      view.ranges.map(([first, last, name]) => [first, last, this.serverAt(view.nodes.get(name)!, first)]),
    );
    for (const [name, server] of this.primaries) {
      if (view.nodes.has(name)) this.newcomers.delete(name);
      if (view.primaries.has(name) || this.newcomers.has(name)) continue;
      void server.close(false);
      this.deposed.set(name, now());
      this.primaries.delete(name);
    }
  }

  /** The primaries; and while none of them answers, every other node that is known. */
  private chooseWitnesses(answering: boolean): void {
    const wanted = new Map<string, Endpoint>();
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
      throw new SetupError('`redis` is a `Cluster`, but the server is not part of one');
    })) as SlotsReply;
    const view: View = { ranges: [], primaries: new Map(), nodes: new Map() };
    for (const [first, last, ...nodes] of reply.toSorted(([one], [other]) => one - other)) {
      const addresses = nodes.map(([host, port]) =>
        translated({ host: host || ownHost, port }, this.target.natMap),
      );
      for (const address of addresses) view.nodes.set(nameOf(address), address);
      view.primaries.set(nameOf(addresses[0]), addresses.length - 1);
      view.ranges.push([first, last, nameOf(addresses[0])]);
    }
    return view;
  }

  private optionsFor(address: Address): Endpoint {
    const seed = this.target.seeds.find((each) => nameOf(each as Address) === nameOf(address));
    return seed ?? { ...this.target.options, ...address };
  }

  /** `slot` is the server's first, or the one that it is being given. */
  private serverAt(address: Address, slot: number): Server {
    const name = nameOf(address);
    const known = this.primaries.get(name);
    if (known) return known;
    const placement: Placement = {
      // A primary that appears later may stand in for one that had our locks.
      roster: Roster.union(this.rosters()),
      idleness: this.idleness,
      shard: slot,
      localName: (series) => this.slots.localName(server, series),
      witnesses: { ask: () => this.askWitnesses(), replicas: () => this.view!.primaries.get(name) ?? 0 },
      cluster: {
        redirect: (pending, error) => this.redirect(pending, error),
        moving: (key) => this.slots.avoid(key),
        slots: () => this.slots.digest(server),
      },
    };
    const server: Server = new Server(this.context, this.optionsFor(address), placement);
    this.primaries.set(name, server);
    return server;
  }

  private askWitnesses(): void {
    for (const witness of this.witnesses.values()) witness.poll();
  }

  private redirect(pending: Pending, error: Error): void {
    const [, kind, slot, host, port] = /^(\w+) (\d+) (.*):(\d+)$/.exec(error.message)!;
    const sameHost = this.view!.nodes.get(this.slots.owner(Number(slot))?.address ?? '')?.host;
    const address = translated({ host: host || sameHost!, port: Number(port) }, this.target.natMap);
    if (kind === 'ASK' && !this.view!.nodes.has(nameOf(address))) {
      this.newcomers.set(nameOf(address), now());
      this.serverAt(address, Number(slot));
    }
    const server = this.primaries.get(nameOf(address));
    if (!server) this.askWitnesses();
    if (!server || ++pending.refusals > REFUSALS_MAX) return pending.resolve(failure(error, false));
    if (kind === 'MOVED') {
      this.slots.move(Number(slot), server);
      this.mapped = '';
    }
    pending.asking = pending.alone = kind === 'ASK';
    server.submit(pending);
  }
}

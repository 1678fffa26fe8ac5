import { createHash } from 'node:crypto';
import calculateSlot from 'cluster-key-slot';
import type { Server } from '../server.js';

const SLOTS = 16384;
/** Enough names of a series for every slot to have one. */
const SERIES_MAX = 250_000;

/** Which server has each slot of a Cluster. */
export class SlotMap {
  private owners = new Array<Server | undefined>(SLOTS).fill(undefined);
  /** What has been worked out from the present owners. */
  private readonly derived = new Map<string, string | undefined>();
  /** Slots that are on their way to another shard, and so no place for a record. */
  private readonly leaving = new Set<number>();
  /** For each server, how many of its gains are still being checked, and its digest from before them. */
  private readonly checking = new Map<Server, { count: number; digest: string }>();

  owner(slot: number): Server | undefined {
    return this.owners[slot];
  }

  route(key: string): Server | undefined {
    return this.owners[calculateSlot(key)];
  }

  get complete(): boolean {
    return !this.owners.includes(undefined);
  }

  assign(ranges: [first: number, last: number, server: Server][]): void {
    const owners = new Array<Server | undefined>(SLOTS).fill(undefined);
    for (const [first, last, server] of ranges) owners.fill(server, first, last + 1);
    this.change(owners);
    this.leaving.clear();
  }

  move(slot: number, server: Server): void {
    if (this.owners[slot] !== server) this.change(this.owners.with(slot, server));
  }

  avoid(key: string): void {
    this.leaving.add(calculateSlot(key));
    this.derived.clear();
  }

  /** The first name of a series that falls on `server`. Every instance finds the same one. */
  localName(server: Server, series: (number: number) => string): string | undefined {
    return this.derive(`${server.address} ${series(0)}`, () => {
      const isHere = (slot: number): boolean => this.owners[slot] === server && !this.leaving.has(slot);
      if (!this.owners.some((_, slot) => isHere(slot))) return undefined;
      // A hash tag in the prefix puts the whole series in one slot.
      const tagged = calculateSlot(series(0)) === calculateSlot(series(1));
      const most = tagged ? 1 : SERIES_MAX;
      for (let number = 0; number < most; number++)
        if (isHere(calculateSlot(series(number)))) return series(number);
      return undefined;
    });
  }

  /** A digest of the slots of `server`. A gained slot counts only once `checkGain` has finished with it. */
  digest(server: Server): string {
    const compute = (): string =>
      createHash('sha1')
        .update(Uint8Array.from(this.owners, (owner) => Number(owner === server)))
        .digest('base64url');
    return this.checking.get(server)?.digest ?? this.derive(server.address, compute)!;
  }

  private derive(name: string, compute: () => string | undefined): string | undefined {
    if (!this.derived.has(name)) this.derived.set(name, compute());
    return this.derived.get(name);
  }

  private change(owners: (Server | undefined)[]): void {
    const sources = new Map<Server, Set<Server | undefined>>();
    // A server that had no slot begins with a quiet period anyway.
    const established = new Set(this.owners);
    for (const [slot, server] of owners.entries()) {
      if (!server || server === this.owners[slot] || !established.has(server)) continue;
      sources.set(server, (sources.get(server) ?? new Set()).add(this.owners[slot]));
    }
    for (const [server, from] of sources) server.hold(this.checkGain(server, [...from]));
    this.owners = owners;
    this.derived.clear();
  }

  /** A slot that left a shard which has just lost data may have come without its locks. */
  private async checkGain(server: Server, sources: (Server | undefined)[]): Promise<void> {
    const check = this.checking.get(server) ?? { count: 0, digest: this.digest(server) };
    this.checking.set(server, check);
    check.count++;
    const intact = await Promise.all(sources.map((source) => source?.membership.isGranting()));
    if (!intact.every(Boolean)) server.membership.beginEpoch();
    if (--check.count === 0) this.checking.delete(server);
  }
}

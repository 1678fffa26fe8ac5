export interface Indexed {
  readonly id: string;
  /** Set by the index: the claim's position in `recent`, or -1. */
  place: number;
}

/**
 * Claims by id. Most end before any is looked up, so they enter the map only then: a `Map` that is filled and
 * emptied at this rate keeps every claim alive until a full garbage collection.
 */
export class ClaimIndex<T extends Indexed> {
  private readonly recent: T[] = [];
  private readonly byId = new Map<string, T>();

  get size(): number {
    return this.recent.length + this.byId.size;
  }

  get(id: string): T | undefined {
    for (const claim of this.recent.splice(0)) {
      claim.place = -1;
      this.byId.set(claim.id, claim);
    }
    return this.byId.get(id);
  }

  add(claim: T): void {
    claim.place = this.recent.push(claim) - 1;
  }

  delete(claim: T): void {
    if (claim.place < 0) return void this.byId.delete(claim.id);
    const last = this.recent.pop()!;
    if (last !== claim) (this.recent[claim.place] = last).place = claim.place;
    claim.place = -1;
  }

  values(): T[] {
    return [...this.byId.values(), ...this.recent];
  }
}

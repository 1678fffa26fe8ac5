export interface Registered {
  readonly id: string;
  /** Its index among the registry's recent items, or -1. */
  place: number;
}

/**
 * Claims by id. Most end before any is looked up, so they enter the map only then: a `Map` that is filled and
 * emptied at this rate chains its discarded tables, and keeps every claim alive until a full garbage collection.
 */
export class Registry<T extends Registered> {
  private readonly recent: T[] = [];
  private readonly byId = new Map<string, T>();

  get size(): number {
    return this.recent.length + this.byId.size;
  }

  get(id: string): T | undefined {
    for (let item = this.recent.pop(); item; item = this.recent.pop()) {
      item.place = -1;
      this.byId.set(item.id, item);
    }
    return this.byId.get(id);
  }

  add(item: T): void {
    item.place = this.recent.push(item) - 1;
  }

  delete(item: T): void {
    if (item.place < 0) return void this.byId.delete(item.id);
    const last = this.recent.pop()!;
    if (last !== item) (this.recent[item.place] = last).place = item.place;
    item.place = -1;
  }

  values(): T[] {
    return [...this.byId.values(), ...this.recent];
  }
}

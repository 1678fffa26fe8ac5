/**
 * Claims by id. Not a `Map`: one that is filled and emptied this fast chains its discarded tables together,
 * which keeps every claim alive until a full garbage collection.
 */
export class Registry<T extends { readonly id: string }> {
  size = 0;
  private readonly items = Object.create(null) as Record<string, T | undefined>;

  get(id: string): T | undefined {
    return this.items[id];
  }

  add(item: T): void {
    this.items[item.id] = item;
    this.size++;
  }

  delete({ id }: T): void {
    if (this.items[id] === undefined) return;
    delete this.items[id];
    this.size--;
  }

  values(): T[] {
    return Object.values(this.items) as T[];
  }
}

const OWN = '~locked:';

/** The names of keys and channels in Redis. `prefix` includes ioredis's `keyPrefix`. */
export class Names {
  private readonly own: string;

  constructor(readonly prefix: string) {
    this.own = prefix + OWN;
  }

  /** A key that begins like one of ours is moved aside, so that any string can be locked. */
  lock(key: string): string {
    return key.startsWith(OWN) ? `${this.own}key:${key}` : this.prefix + key;
  }

  /** The key that `name` locks, if it is a lock's. */
  keyOf(name: string): string | undefined {
    if (!name.startsWith(this.own)) return name.slice(this.prefix.length) || undefined;
    return name.startsWith(`${this.own}key:`) ? name.slice(this.own.length + 4) : undefined;
  }

  /** Limits with different windows count apart. */
  rate(key: string, per: number): string {
    return `${this.own}rate:${per}:${key}`;
  }

  once(key: string): string {
    return `${this.own}once:${key}`;
  }

  /** The window of a rate limit's key, 0 for a run-once key, and nothing for any other. */
  windowOf(name: string): number | undefined {
    const match = name.startsWith(this.own) && /^(?:rate:(\d+)|once):/.exec(name.slice(this.own.length));
    return match ? Number(match[1] ?? 0) : undefined;
  }

  /** On Cluster, `number` picks a name that falls on a given shard. */
  server(number = 0): string {
    return `${this.own}server:${number}`;
  }

  channel(listener: string): string {
    return this.own + listener;
  }

  /** A SCAN pattern for the names that begin with the prefix and then `text`, taken literally. */
  pattern(text: string): string {
    const start = OWN.startsWith(text) || text.startsWith(OWN) ? this.prefix : this.prefix + text;
    return `${start.replace(/[\\*?[\]]/g, '\\$&')}*`;
  }
}

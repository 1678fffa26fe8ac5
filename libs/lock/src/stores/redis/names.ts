import calculateSlot from 'cluster-key-slot';
import { JOBS } from './scripts/jobs.js';
import { RATES } from './scripts/rates.js';
import { RESULTS } from './scripts/results.js';
import type { Script } from './scripts/script.js';

const OWN = '~locked:';

/** The two keys that a heartbeat keeps on a server. They share a slot, since one script writes both. */
export interface Records {
  readonly record: string;
  /** Holds the longest lease in the fleet. */
  readonly leaseRecord: string;
}

/** The names of keys and channels in Redis. `prefix` includes ioredis's `keyPrefix`. */
export class Names {
  /** Where a write to a lease record is announced, for release 0.2.0. */
  readonly leaseChannel: string;
  /** Where a result that has been forgotten is announced. */
  readonly forgottenChannel: string;
  private readonly own: string;
  private readonly slotMates = new Map<string, string>();

  constructor(readonly prefix: string) {
    this.own = prefix + OWN;
    this.leaseChannel = `${this.own}server:`;
    this.forgottenChannel = `${this.own}forgotten`;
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

  /** The key and window that `name` counts, if it is a rate limit's. */
  rateOf(name: string): { key: string; per: number } | undefined {
    const parts = name.startsWith(this.own) ? /^rate:(\d+):(.*)/s.exec(name.slice(this.own.length)) : null;
    return parts ? { key: parts[2], per: Number(parts[1]) } : undefined;
  }

  once(key: string): string {
    return `${this.own}once:${key}`;
  }

  result(key: string): string {
    return `${this.own}result:${key}`;
  }

  /** The recipes' action that deletes this key once it has ended. Locks have none. */
  expiryAction(name: string): { script: Script; action: string } | undefined {
    if (name.startsWith(this.result(''))) return { script: RESULTS, action: 'expire' };
    if (name.startsWith(this.once(''))) return { script: JOBS, action: 'expire' };
    const per = this.rateOf(name)?.per;
    return per ? { script: RATES, action: `expire ${per}` } : undefined;
  }

  /** Whether it is a record, a seal or the index, which clean-up must leave. */
  isPermanent(name: string): boolean {
    return !this.keyOf(name) && !this.expiryAction(name);
  }

  /** On Cluster, `number` picks a name that falls on a given shard. */
  readonly leaseRecord = (number: number): string => `${this.own}server:${number}`;

  /** The record's name derives from the lease record's, and has the same slot. */
  records(leaseRecord: string): Records {
    if (!/[{}]/.test(this.prefix)) return { record: `${this.own}record:{${leaseRecord}}`, leaseRecord };
    // A second hash tag would not count, or would count in place of the first, depending on the server.
    let name = this.slotMates.get(leaseRecord);
    for (let number = 0; !name || calculateSlot(name) !== calculateSlot(leaseRecord); number++)
      name = `${this.own}record:${binary(number)}`;
    this.slotMates.set(leaseRecord, name);
    return { record: name, leaseRecord };
  }

  /** A slot's seal. */
  seal(number: number): string {
    return `${this.own}seal:${binary(number)}`;
  }

  /** A name on which start-up tries the lock script. */
  readonly probe = (number: number): string => `${this.own}probe:${number}`;

  /** The index of keys that have no expiry. */
  index(): string {
    return `${this.own}index`;
  }

  channel(name: string): string {
    return this.own + name;
  }

  /** A SCAN pattern for the names that begin with the prefix and then `text`, taken literally. */
  pattern(text: string): string {
    const start = OWN.startsWith(text) || text.startsWith(OWN) ? this.prefix : this.prefix + text;
    return startingWith(start);
  }

  /** Likewise for the jobs whose key begins with `text`. */
  oncePattern(text: string): string {
    return startingWith(this.once(text));
  }

  /** Likewise for the windows of rate limits whose key has `text` in it. */
  ratePattern(text: string): string {
    return startingWith(`${this.own}rate:`) + startingWith(text);
  }

  resultPattern(text: string): string {
    return startingWith(this.result(text));
  }
}

/** Written like this, the first 16,384 numbers give a name in every slot. */
function binary(number: number): string {
  return number.toString(2).padStart(14, '0');
}

function startingWith(text: string): string {
  return `${text.replace(/[\\*?[\]]/g, '\\$&')}*`;
}

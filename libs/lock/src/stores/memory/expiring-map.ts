import { now } from '../../core/time/clock.js';

const SWEEP_LEAST = 64;

/** Forgets what has ended each time it has doubled, so that it needs no timer. */
export class ExpiringMap<T extends { readonly end: number }> {
  private readonly values = new Map<string, T>();
  private sweepAt = SWEEP_LEAST;

  get(key: string): T | undefined {
    const value = this.values.get(key);
    return value && value.end > now() ? value : undefined;
  }

  set(key: string, value: T): void {
    this.values.set(key, value);
    if (this.values.size < this.sweepAt) return;
    for (const each of this.values.keys()) if (!this.get(each)) this.values.delete(each);
    this.sweepAt = Math.max(2 * this.values.size, SWEEP_LEAST);
  }

  delete(key: string): void {
    this.values.delete(key);
  }

  keys(): string[] {
    return [...this.values.keys()];
  }
}

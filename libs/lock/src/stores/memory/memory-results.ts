import { now } from '../../core/clock.js';
import type { ResultStore, Saved, StoredResult } from '../../core/result-store.js';
import { type Answer, answer, type Reply } from '../../core/store.js';

const SWEEP_LEAST = 64;

interface Entry {
  readonly result: StoredResult;
  readonly until: number;
  provisional: boolean;
}

/** Remembered results in this process's memory. */
export class MemoryResults implements ResultStore {
  private readonly results = new Map<string, Entry>();
  private sweepAt = SWEEP_LEAST;

  async read(key: string, beforeRun: boolean): Reply<Answer<StoredResult | undefined>> {
    const entry = this.find(key);
    if (entry && beforeRun) entry.provisional = false;
    return answer(entry?.provisional ? undefined : entry?.result);
  }

  async save(key: string, result: StoredResult, keep: number, stale = false): Reply<Answer<Saved>> {
    let entry = this.find(key);
    if (!entry || (entry.provisional && !stale))
      this.results.set(key, (entry = { result, until: now() + keep, provisional: stale }));
    // Each time they have doubled, so that it needs no timer.
    if (this.results.size >= this.sweepAt) {
      for (const each of this.results.keys()) if (!this.find(each)) this.results.delete(each);
      this.sweepAt = Math.max(2 * this.results.size, SWEEP_LEAST);
    }
    return answer({ result: entry.result, replicated: true });
  }

  private find(key: string): Entry | undefined {
    const entry = this.results.get(key);
    return entry && entry.until > now() ? entry : undefined;
  }
}

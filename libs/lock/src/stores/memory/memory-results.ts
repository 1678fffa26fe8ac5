import { now } from '../../core/time/clock.js';
import type { ResultInfo, ResultStore, Saved, StoredResult } from '../../core/contract/result-store.js';
import { type Answer, answer, type Reply } from '../../core/contract/store.js';
import { ExpiringMap } from './expiring-map.js';

interface Entry {
  readonly result: StoredResult;
  readonly end: number;
  provisional: boolean;
}

/** Remembered results in this process's memory. */
export class MemoryResults implements ResultStore {
  private readonly results = new ExpiringMap<Entry>();

  async read(key: string, beforeRun: boolean): Reply<Answer<StoredResult | undefined>> {
    const entry = this.results.get(key);
    if (entry && beforeRun) entry.provisional = false;
    return answer(entry?.provisional ? undefined : entry?.result);
  }

  async save(key: string, result: StoredResult, keep: number, stale = false): Reply<Answer<Saved>> {
    const earlier = this.results.get(key);
    if (earlier && (stale || !earlier.provisional))
      return answer({ result: earlier.result, replicated: true });
    this.results.set(key, { result, end: now() + keep, provisional: stale });
    return answer({ result, replicated: true });
  }

  async inspect(key: string): Reply<Answer<ResultInfo | undefined>> {
    const entry = this.results.get(key);
    if (!entry) return answer(undefined);
    const { id, fingerprint, body } = entry.result;
    const size = `${id} ${fingerprint} ${body}`.length;
    return answer({ fingerprint, size, expiresIn: Math.ceil(entry.end - now()) });
  }

  async forget(key: string): Reply<Answer<boolean>> {
    const found = this.results.get(key) !== undefined;
    this.results.delete(key);
    return answer(found);
  }

  keys(prefix: string): string[] {
    return this.results.keys().filter((key) => key.startsWith(prefix));
  }
}

// A primary that is being replaced goes on taking writes for some seconds, and its other replicas go on confirming
// them. The promoted replica has none of those results, so their work would run again unless they are put back.
import { Alarm, now } from '../../../core/time/clock.js';

/** What bounds the memory that they take. The oldest are dropped first. */
const [RESULTS_MAX, BYTES_MAX] = [10_000, 32 * 1024 * 1024];

export interface RecentResult {
  readonly key: string;
  /** The id of its run. */
  readonly id: string;
  /** As it is stored. */
  readonly text: string;
  readonly keep: number;
  /** The local time of its first save. */
  readonly savedAt: number;
}

/** The results that this instance has saved within the last `span` milliseconds. */
export class RecentResults {
  private readonly byKey = new Map<string, RecentResult>();
  private readonly alarm = new Alarm(() => this.prune(), false);
  private bytes = 0;

  constructor(private readonly span: number) {}

  get(key: string): RecentResult | undefined {
    return this.byKey.get(key);
  }

  has(key: string, id: string): boolean {
    return this.get(key)?.id === id;
  }

  /** A result that is saved again keeps the time of its first save. */
  add(result: RecentResult): void {
    if (this.has(result.key, result.id)) return;
    this.delete(result.key);
    this.byKey.set(result.key, result);
    this.bytes += result.text.length;
    this.prune();
  }

  delete(key: string): void {
    this.bytes -= this.byKey.get(key)?.text.length ?? 0;
    this.byKey.delete(key);
  }

  clear(): void {
    this.byKey.clear();
    this.bytes = 0;
  }

  newestFirst(): RecentResult[] {
    return [...this.byKey.values()].reverse();
  }

  private prune(): void {
    for (const { key, savedAt } of this.byKey.values()) {
      const fits = this.byKey.size <= RESULTS_MAX && this.bytes <= BYTES_MAX;
      if (fits && now() < savedAt + this.span) return this.alarm.by(savedAt + this.span);
      this.delete(key);
    }
  }
}

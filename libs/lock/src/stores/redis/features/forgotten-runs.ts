// A loss of data can bring back a result that was forgotten. It would be replayed, or keep the next run's result out.
import { now } from '../../../core/time/clock.js';
import { answer, type Reply } from '../../../core/contract/store.js';
import type { Context, Operation } from '../batching/operation.js';
import { putBack } from '../recovery/put-back.js';
import { RESULTS, Saver, TRACE_KEPT } from '../scripts/results.js';
import { RecentResults } from './recent-results.js';

type Lane = Pick<Operation, 'expiresAt' | 'bulk'>;

/** How many runs of one key are remembered. All of them are sent ahead of each call on that key. */
const RUNS_MAX = 16;

/** For each key, the last runs whose results this instance knows to have been forgotten lately. */
export class ForgottenRuns {
  /** A key's `text` has the ids of its runs, newest first, with spaces between. */
  private readonly runs = new RecentResults(TRACE_KEPT);

  constructor(private readonly context: Context) {}

  has(key: string, id: string): boolean {
    return this.idsOf(key).includes(id);
  }

  add(key: string, id: string): void {
    if (this.has(key, id)) return;
    const text = [id, ...this.idsOf(key)].slice(0, RUNS_MAX).join(' ');
    this.runs.add({ key, id, text, keep: 0, savedAt: now() });
  }

  clear(): void {
    this.runs.clear();
  }

  /** Call it just before an operation on the key is submitted, with what decides that operation's lane. */
  eraseAhead(key: string, lane: Lane, saver?: number): void {
    const ids = this.runs.get(key)?.text;
    // A trace keeps out all that is put back, so a sender whose own run came later deletes that too.
    if (ids) void this.erase(key, ids, lane, saver === Saver.PutBack ? 'makeWay' : 'forgetAgain');
  }

  eraseAll(wanted: () => boolean): void {
    for (const { key, id, text } of this.runs.newestFirst()) {
      void putBack(
        () => wanted() && this.has(key, id),
        () => this.erase(key, text, { bulk: true }, 'forgetAgain'),
      );
    }
  }

  private idsOf(key: string): string[] {
    return this.runs.get(key)?.text.split(' ') ?? [];
  }

  private erase(key: string, ids: string, lane: Lane, action: string): Reply<{ status: 'ok' }> {
    const name = this.context.names.result(key);
    const operation = {
      script: RESULTS,
      key: name,
      action,
      id: ids,
      keepFor: TRACE_KEPT,
      bytes: 0,
      decode: answer,
    };
    return this.context.submit({ ...operation, ...lane });
  }
}

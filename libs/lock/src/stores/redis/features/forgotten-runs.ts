// A loss of data can bring back a result that was forgotten. It would be replayed, or keep the next run's result out.
import { now } from '../../../core/time/clock.js';
import { answer, type Reply } from '../../../core/contract/store.js';
import type { Context, Operation } from '../batching/operation.js';
import { putBack } from '../recovery/put-back.js';
import { RESULTS, Saver, TRACE_KEPT } from '../scripts/results.js';
import { RecentResults } from './recent-results.js';

type Lane = Pick<Operation, 'expiresAt' | 'bulk'>;

/** For each key, the last run whose result this instance knows to have been forgotten lately. */
export class ForgottenRuns {
  private readonly runs = new RecentResults();

  constructor(private readonly context: Context) {}

  has(key: string, id: string): boolean {
    return this.runs.has(key, id);
  }

  add(key: string, id: string): void {
    this.runs.add({ key, id, text: '', keep: 0, savedAt: now() });
  }

  clear(): void {
    this.runs.clear();
  }

  /** Call it just before a read or a save of the key is submitted, with what decides that operation's lane. */
  eraseAhead(key: string, lane: Lane, saver?: number): void {
    const id = this.runs.runOf(key);
    // A trace keeps out all that is put back, so a sender whose own run came later deletes that too.
    if (id) void this.erase(key, id, lane, saver === Saver.PutBack ? 'makeWay' : 'forgetAgain');
  }

  eraseAll(wanted: () => boolean): void {
    for (const { key, id } of this.runs.newestFirst()) {
      void putBack(
        () => wanted() && this.has(key, id),
        () => this.erase(key, id, { bulk: true }, 'forgetAgain'),
      );
    }
  }

  private erase(key: string, id: string, lane: Lane, action: string): Reply<{ status: 'ok' }> {
    const name = this.context.names.result(key);
    const operation = {
      script: RESULTS,
      key: name,
      action,
      id,
      keepFor: TRACE_KEPT,
      bytes: 0,
      decode: answer,
    };
    return this.context.submit({ ...operation, ...lane });
  }
}

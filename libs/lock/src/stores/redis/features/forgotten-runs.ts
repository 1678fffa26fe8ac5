// A loss of data can bring back a result that was forgotten. It would be replayed, or keep the next run's result out.
import { now } from '../../../core/time/clock.js';
import type { Reply } from '../../../core/contract/store.js';
import type { Context, Operation } from '../batching/operation.js';
import type { PutRecordBack } from '../recovery/put-back.js';
import { Saver, TRACE_KEPT } from '../scripts/results.js';
import { resultOperation } from './result-operations.js';

type Lane = Pick<Operation, 'expiresAt' | 'bulk'>;

/** How many keys are remembered, and how many runs of each. */
const [KEYS_MAX, RUNS_MAX] = [10_000, 16];
/** How long a key is remembered at least. By default, Redis's last snapshot is never older than that. */
const REMEMBERED_FOR = 3_600_000;

interface Runs {
  /** Newest first. */
  readonly ids: readonly string[];
  readonly forgottenAt: number;
}

/** For each key, the last runs whose results this instance knows to have been forgotten. */
export class ForgottenRuns {
  /** Oldest first. Only a new entry drops old ones, so none is dropped while Redis is down. */
  private readonly byKey = new Map<string, Runs>();

  constructor(private readonly context: Context) {}

  has(key: string, id: string): boolean {
    return this.byKey.get(key)?.ids.includes(id) === true;
  }

  add(key: string, id: string): void {
    if (this.has(key, id)) return;
    const ids = [id, ...(this.byKey.get(key)?.ids ?? [])].slice(0, RUNS_MAX);
    this.byKey.delete(key);
    this.byKey.set(key, { ids, forgottenAt: now() });
    for (const [oldest, { forgottenAt }] of this.byKey) {
      if (this.byKey.size <= KEYS_MAX && now() < forgottenAt + REMEMBERED_FOR) break;
      this.byKey.delete(oldest);
    }
  }

  /** Call it just before an operation on the key is submitted, with what decides that operation's lane. */
  eraseAhead(key: string, lane: Lane, saver?: number): void {
    // A trace keeps out all that is put back, so a sender whose own run came later deletes that too.
    if (this.byKey.has(key)) void this.erase(key, lane, saver === Saver.PutBack ? 'makeWay' : 'forgetAgain');
  }

  eraseAll(putBack: PutRecordBack): Promise<unknown>[] {
    return [...this.byKey.keys()].reverse().map((key) =>
      putBack(
        this.context.names.result(key),
        () => this.byKey.has(key),
        () => this.erase(key, { bulk: true }, 'forgetAgain'),
      ),
    );
  }

  private erase(key: string, lane: Lane, action: string): Reply<{ status: 'ok' }> {
    const id = this.byKey.get(key)!.ids.join(' ');
    const part = { action, id, keepFor: TRACE_KEPT, bytes: 0, ...lane };
    return this.context.submit(resultOperation(this.context.names, key, part));
  }
}

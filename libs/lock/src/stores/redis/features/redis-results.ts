import { now } from '../../../core/time/clock.js';
import type { ResultInfo, ResultStore, Saved, StoredResult } from '../../../core/contract/result-store.js';
import type { Answer, Claim, LastWrite, Reply } from '../../../core/contract/store.js';
import { answer } from '../../../core/contract/store.js';
import { RESAVE_FOR } from '../../../core/time/time-limits.js';
import type { Context, Outcome } from '../batching/operation.js';
import type { PutRecordBack } from '../recovery/put-back.js';
import { Saver, SHORT_READ, TRACE_KEPT } from '../scripts/results.js';
import { Code } from '../scripts/script.js';
import { onlyIfHeld } from './beside-lock.js';
import { ForgottenRuns } from './forgotten-runs.js';
import { type RecentResult, RecentResults } from './recent-results.js';
import type { ReplicaCheck } from './replica-check.js';
import { type Beginning, parse, type Part, resultOperation, runOf, textOf } from './result-operations.js';
import { PIECE, ResultTransfers } from './result-transfers.js';

/** A read does not know its result's size. While no more than this many are under way, it asks for a whole piece. */
const LONG_READS_MAX = 4;

/** Enough of a result's text for its run's id and its fingerprint. */
const HEAD_BYTES = 256;

/** Remembered results in Redis. */
export class RedisResults implements ResultStore {
  private readonly recent = new RecentResults(RESAVE_FOR);
  private readonly forgotten: ForgottenRuns;
  private readonly transfers: ResultTransfers;
  private reading = 0;

  constructor(
    private readonly context: Context,
    private readonly replicaCheckOf: (name: string) => ReplicaCheck | undefined,
    private readonly scan: (pattern: string) => AsyncIterable<string>,
  ) {
    this.forgotten = new ForgottenRuns(context);
    this.transfers = new ResultTransfers(context, this.forgotten);
  }

  async read(
    key: string,
    beforeRun: boolean,
    expiresAt: number,
    ifHeld?: Claim,
  ): Reply<Answer<StoredResult | undefined>> {
    const bytes = this.reading < LONG_READS_MAX && !this.transfers.has(key) ? PIECE : SHORT_READ;
    const action = `${beforeRun ? 'readBeforeRun' : 'read'} ${bytes}`;
    const operation = resultOperation(this.context.names, key, { action, id: '', expiresAt, bytes });
    if (beforeRun) this.forgotten.eraseAhead(key, { expiresAt });
    this.reading++;
    const found = await this.context.submit(onlyIfHeld(operation, this.context.names, ifHeld));
    this.reading--;
    if (found.status !== 'ok') return found;
    if (found.value === Code.Gone) return answer(undefined);
    const beginning = found.value as Beginning | [forgottenRun: string];
    if (beginning.length === 2) {
      // An instance that comes back after the quiet period may read before it has erased.
      const isForgotten = !beforeRun && this.forgotten.has(key, runOf(beginning[0]));
      return isForgotten ? answer(undefined) : this.transfers.complete(key, beginning);
    }
    this.noteForgotten(key, beginning[0]);
    return answer(undefined);
  }

  async save(
    key: string,
    given: StoredResult,
    keep: number,
    stale = false,
    releases?: Claim,
  ): Reply<LastWrite<Saved>> {
    // No replica needs a result that has been forgotten since an earlier save.
    const unneeded = { result: given, replicated: true };
    if (this.forgotten.has(key, given.id)) return answer(unneeded);
    const text = textOf(given);
    const name = this.context.names.result(key);
    // Before it is sent, since the failover may be noticed before the old primary's answer is read.
    if (!stale && this.replicaCheckOf(name)?.mayFailOver)
      this.recent.add({ key, id: given.id, text, keep, savedAt: now() });
    const saved = await this.transfers.write(
      key,
      text,
      { keep, saver: stale ? Saver.Stale : Saver.Holder },
      releases,
    );
    if (saved.status !== 'ok') return saved;
    if (saved.value === Code.Gone) {
      this.recent.delete(key);
      return { ...saved, value: unneeded };
    }
    const earlier = saved.value === Code.Ok ? undefined : (saved.value as Beginning);
    const kept =
      earlier && runOf(earlier[0]) !== given.id ? await this.transfers.complete(key, earlier) : answer(given);
    if (kept.status !== 'ok') return { ...kept, sent: true };
    if (kept.value.id !== given.id) this.recent.delete(key);
    const replicated = (await this.replicaCheckOf(name)?.confirm(name, kept.value.id)) === true;
    return { ...saved, value: { result: kept.value, replicated } };
  }

  /** After a loss of data, erases the forgotten results again, and saves the recent ones that are missing. */
  async restore(flushed: boolean, putBack: PutRecordBack): Promise<void> {
    // Test suites flush Redis in order to run their work again.
    if (flushed) this.recent.clear();
    const erasures = this.forgotten.eraseAll(putBack);
    const saves = this.recent.newestFirst().map((result) =>
      putBack(
        this.context.names.result(result.key),
        () => this.recent.has(result.key, result.id),
        () => this.saveIfMissing(result),
      ),
    );
    await Promise.all([...erasures, ...saves]);
  }

  /** Takes an announcement from the channel of forgotten results. */
  hearForgotten(message: string): void {
    const id = runOf(message);
    this.noteForgotten(message.slice(`${id} ${this.context.names.result('')}`.length), id);
  }

  savesAtOnce(key: string, result: StoredResult): boolean {
    const replicaCheck = this.replicaCheckOf(this.context.names.result(key));
    return replicaCheck?.needed === false && result.body.length + HEAD_BYTES <= PIECE;
  }

  async inspect(key: string): Reply<Answer<ResultInfo | undefined>> {
    const found = await this.submit(key, { action: `inspect ${HEAD_BYTES}`, id: '' });
    if (found.status !== 'ok') return found;
    if (found.value === Code.Gone) return answer(undefined);
    const [head, size, expiresIn] = found.value as [string, number, number];
    return answer({ fingerprint: parse(head).fingerprint, size, expiresIn });
  }

  async forget(key: string, expiresAt: number): Reply<Answer<boolean>> {
    this.recent.delete(key);
    const channel = this.context.names.forgottenChannel;
    this.forgotten.eraseAhead(key, { expiresAt });
    const part = { action: 'forget', id: channel, expiresAt, keepFor: TRACE_KEPT, bytes: 0 };
    const found = await this.submit(key, part);
    if (found.status !== 'ok') return found;
    // Without channels, nobody else hears of it.
    if (found.value !== Code.Gone) this.noteForgotten(key, (found.value as [string])[0]);
    return answer(found.value !== Code.Gone);
  }

  async *keys(prefix: string): AsyncIterable<string> {
    const { names } = this.context;
    for await (const name of this.scan(names.resultPattern(prefix)))
      yield name.slice(names.result('').length);
  }

  progressAt(key: string): number {
    return this.transfers.progressAt(key);
  }

  private noteForgotten(key: string, id: string): void {
    if (this.recent.has(key, id)) this.recent.delete(key);
    this.forgotten.add(key, id);
  }

  /** Asks first, since a promoted replica has nearly all, and the quiet period lasts until the rest have arrived. */
  private async saveIfMissing({ key, id, text, keep, savedAt }: RecentResult): Reply<Answer<Outcome>> {
    const found = await this.submit(key, { action: `inspect ${id.length + 1}`, id: '', bytes: 0 });
    if (found.status !== 'ok') return found;
    const isThere = found.value !== Code.Gone && runOf((found.value as Beginning)[0]) === id;
    const timeLeft = Math.ceil(savedAt + keep - now());
    if (isThere || timeLeft <= 0 || !this.recent.has(key, id)) return found;
    return this.transfers.write(key, text, { keep: timeLeft, saver: Saver.PutBack });
  }

  private submit(key: string, part: Part): Reply<Answer<Outcome>> {
    return this.context.submit(resultOperation(this.context.names, key, part));
  }
}

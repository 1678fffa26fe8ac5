import { now } from '../../../core/time/clock.js';
import type { ResultInfo, ResultStore, Saved, StoredResult } from '../../../core/contract/result-store.js';
import type { Answer, Claim, Failure, LastWrite, Reply } from '../../../core/contract/store.js';
import { answer, failure } from '../../../core/contract/store.js';
import { OUT_OF_TOUCH, RESAVE_FOR } from '../../../core/time/time-limits.js';
import { BATCH_BYTES } from '../batching/lanes.js';
import type { Context, Operation, Outcome } from '../batching/operation.js';
import type { PutRecordBack } from '../recovery/put-back.js';
import { RESULTS, Saver, SHORT_READ, TRACE_KEPT } from '../scripts/results.js';
import { Code } from '../scripts/script.js';
import { onlyIfHeld, thenRelease } from './beside-lock.js';
import { ForgottenRuns } from './forgotten-runs.js';
import { type RecentResult, RecentResults } from './recent-results.js';
import type { ReplicaCheck } from './replica-check.js';

/** A larger result travels in pieces of this size, between which renewals and other calls can pass. */
const PIECE = BATCH_BYTES;
/** A read does not know its result's size. While no more than this many are under way, it asks for a whole piece. */
const LONG_READS_MAX = 4;

/** Enough of a result's text for its run's id and its fingerprint. */
const HEAD_BYTES = 256;

const CHANGED = failure(new Error('the result changed while it was on its way'), true);

/** The start of a result's text, and the length of all of it. */
type Beginning = [text: string, length: number];

/** Remembered results in Redis. */
export class RedisResults implements ResultStore {
  private readonly recent = new RecentResults(RESAVE_FOR);
  private readonly forgotten: ForgottenRuns;
  private reading = 0;
  /** The large results that are being fetched, by run and key. */
  private readonly downloads = new Map<string, Reply<Answer<StoredResult>>>();
  /** By key, how many large results are on their way in either direction, and when a piece of any last arrived. */
  private readonly transfers = new Map<string, number>();
  private pieceArrivedAt = -Infinity;

  constructor(
    private readonly context: Context,
    private readonly replicaCheckOf: (name: string) => ReplicaCheck | undefined,
    private readonly scan: (pattern: string) => AsyncIterable<string>,
  ) {
    this.forgotten = new ForgottenRuns(context);
  }

  async read(
    key: string,
    beforeRun: boolean,
    expiresAt: number,
    ifHeld?: Claim,
  ): Reply<Answer<StoredResult | undefined>> {
    const bytes = this.reading < LONG_READS_MAX && !this.transfers.has(key) ? PIECE : SHORT_READ;
    const action = `${beforeRun ? 'readBeforeRun' : 'read'} ${bytes}`;
    const operation = this.operation(key, { action, id: '', expiresAt, bytes });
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
      return isForgotten ? answer(undefined) : this.complete(key, beginning);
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
    const saved = await this.write(key, text, { keep, saver: stale ? Saver.Stale : Saver.Holder }, releases);
    if (saved.status !== 'ok') return saved;
    if (saved.value === Code.Gone) {
      this.recent.delete(key);
      return { ...saved, value: unneeded };
    }
    const earlier = saved.value === Code.Ok ? undefined : (saved.value as Beginning);
    const kept =
      earlier && runOf(earlier[0]) !== given.id ? await this.complete(key, earlier) : answer(given);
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

  /** When the large results that a call on this key is waiting for, or is queued behind, last made progress. */
  progressAt(key: string): number {
    return this.transfers.has(key) ? this.pieceArrivedAt : -Infinity;
  }

  private noteForgotten(key: string, id: string): void {
    if (this.recent.has(key, id)) this.recent.delete(key);
    this.forgotten.add(key, id);
  }

  /**
   * Fetches the rest of a result. Each caller has found out with a read of its own which run's result is there now.
   * A run's result never changes, so all callers that found the same one can share its download.
   */
  private complete(
    key: string,
    [start, length]: Beginning,
  ): Answer<StoredResult> | Reply<Answer<StoredResult>> {
    if (start.length === length) return answer(parse(start));
    const name = `${runOf(start)} ${key}`;
    let download = this.downloads.get(name);
    if (!download) {
      download = this.transfer(key, () => this.download(key, start, length));
      this.downloads.set(name, download);
      void download.then(() => this.downloads.delete(name));
    }
    return download;
  }

  private async download(key: string, start: string, length: number): Reply<Answer<StoredResult>> {
    const id = runOf(start);
    // By then its callers have given up.
    const expiresAt = now() + OUT_OF_TOUCH;
    const pieces = await this.submitPieces(key, start.length, length, (offset, bytes) => ({
      action: `readPiece ${offset} ${bytes}`,
      id,
      expiresAt,
    }));
    return pieces.status === 'ok' ? answer(parse(start + pieces.value.flat().join(''))) : pieces;
  }

  /** Asks first, since a promoted replica has nearly all, and the quiet period lasts until the rest have arrived. */
  private async saveIfMissing({ key, id, text, keep, savedAt }: RecentResult): Reply<Answer<Outcome>> {
    const found = await this.submit(key, { action: `inspect ${id.length + 1}`, id: '', bytes: 0 });
    if (found.status !== 'ok') return found;
    const isThere = found.value !== Code.Gone && runOf((found.value as Beginning)[0]) === id;
    const timeLeft = Math.ceil(savedAt + keep - now());
    if (isThere || timeLeft <= 0 || !this.recent.has(key, id)) return found;
    return this.write(key, text, { keep: timeLeft, saver: Saver.PutBack });
  }

  /** Gives what `saveWhole` gives. */
  private write(key: string, text: string, terms: SaveTerms, releases?: Claim): Reply<LastWrite<Outcome>> {
    if (text.length <= PIECE) return this.saveWhole(key, text, terms, releases);
    return this.transfer(key, () => this.upload(key, text, terms));
  }

  private async upload(key: string, text: string, terms: SaveTerms): Reply<Answer<Outcome>> {
    const piece = (offset: number, bytes: number): Part => ({
      action: `savePiece ${terms.keep} ${terms.saver} ${offset} ${text.length}`,
      id: `${runOf(text)} ${text.slice(offset, offset + bytes)}`,
      keepFor: offset + bytes < text.length ? OUT_OF_TOUCH : terms.keep,
    });
    this.forgotten.eraseAhead(key, {}, terms.saver);
    // The first piece goes alone, since it may find that the rest is not needed.
    const first = await this.submit(key, { ...piece(0, PIECE), bytes: PIECE });
    if (first.status !== 'ok') return first;
    this.pieceArrivedAt = now();
    if (first.value === Code.Contended) return this.saveWhole(key, text, terms);
    if (first.value !== Code.Ok) return first;
    const rest = await this.submitPieces(key, PIECE, text.length, piece);
    return rest.status === 'ok' ? answer(Code.Ok) : rest;
  }

  /** Gives `Code.Ok`, `Code.Gone` if it has been forgotten, or the beginning of the earlier result that stays. */
  private saveWhole(
    key: string,
    text: string,
    { keep, saver }: SaveTerms,
    releases?: Claim,
  ): Reply<LastWrite<Outcome>> {
    const action = `save ${keep} ${saver}`;
    // No caller waits for a result that is put back, so it goes behind everything else.
    const bulk = saver === Saver.PutBack || text.length > PIECE;
    this.forgotten.eraseAhead(key, { bulk }, saver);
    const operation = this.operation(key, { action, id: text, keepFor: keep, bytes: text.length, bulk });
    return this.context.submit(thenRelease(operation, this.context.names, releases));
  }

  /** Queues all pieces at once, so that results are finished one after another and few are half done in memory. */
  private async submitPieces(
    key: string,
    from: number,
    length: number,
    piece: (offset: number, bytes: number) => Part,
  ): Reply<Answer<Outcome[]>> {
    const replies: Reply<Answer<Outcome>>[] = [];
    for (let offset = from; offset < length; offset += PIECE) {
      const bytes = Math.min(PIECE, length - offset);
      replies.push(this.submit(key, { ...piece(offset, bytes), bytes, bulk: true }));
    }
    const outcomes: Outcome[] = [];
    for (const pending of replies) {
      const reply = await pending;
      if (reply.status !== 'ok') return reply;
      if (reply.value === Code.Gone) return CHANGED;
      this.pieceArrivedAt = now();
      outcomes.push(reply.value);
    }
    return answer(outcomes);
  }

  private async transfer<T>(key: string, move: () => Promise<T | Failure>): Promise<T | Failure> {
    this.transfers.set(key, (this.transfers.get(key) ?? 0) + 1);
    const reply = await move();
    const others = this.transfers.get(key)! - 1;
    if (others > 0) this.transfers.set(key, others);
    else this.transfers.delete(key);
    return reply;
  }

  private submit(key: string, part: Part): Reply<Answer<Outcome>> {
    return this.context.submit(this.operation(key, part));
  }

  private operation(key: string, part: Part): Operation<Answer<Outcome>> {
    return { script: RESULTS, key: this.context.names.result(key), decode: answer, ...part };
  }
}

type Part = Omit<Operation, 'script' | 'key' | 'decode'>;

interface SaveTerms {
  readonly keep: number;
  /** One of `Saver`. */
  readonly saver: number;
}

function runOf(text: string): string {
  return text.slice(0, text.indexOf(' '));
}

function textOf({ id, fingerprint, body }: StoredResult): string {
  return `${id} ${fingerprint} ${body}`;
}

function parse(text: string): StoredResult {
  const [id, fingerprint, body] = text.split(' ');
  return { id, fingerprint, body };
}

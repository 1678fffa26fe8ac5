import { now } from '../../../core/time/clock.js';
import type { StoredResult } from '../../../core/contract/result-store.js';
import type { Answer, Claim, Failure, LastWrite, Reply } from '../../../core/contract/store.js';
import { answer, failure } from '../../../core/contract/store.js';
import { OUT_OF_TOUCH } from '../../../core/time/time-limits.js';
import { BATCH_BYTES } from '../batching/lanes.js';
import type { Context, Outcome } from '../batching/operation.js';
import { Saver } from '../scripts/results.js';
import { Code } from '../scripts/script.js';
import { thenRelease } from './beside-lock.js';
import type { ForgottenRuns } from './forgotten-runs.js';
import { type Beginning, parse, type Part, resultOperation, runOf } from './result-operations.js';

/** A larger result travels in pieces of this size, between which renewals and other calls can pass. */
export const PIECE = BATCH_BYTES;

const CHANGED = failure(new Error('the result changed while it was on its way'), true);

interface SaveTerms {
  readonly keep: number;
  /** One of `Saver`. */
  readonly saver: number;
}

/** Moves the text of results to and from Redis, whole or in pieces. */
export class ResultTransfers {
  /** The large results that are being fetched, by run and key. */
  private readonly downloads = new Map<string, Reply<Answer<StoredResult>>>();
  /** By key, how many large results are on their way in either direction, and when a piece of any last arrived. */
  private readonly counts = new Map<string, number>();
  private pieceArrivedAt = -Infinity;

  constructor(
    private readonly context: Context,
    private readonly forgotten: ForgottenRuns,
  ) {}

  has(key: string): boolean {
    return this.counts.has(key);
  }

  /** When the large results that a call on this key is waiting for, or is queued behind, last made progress. */
  progressAt(key: string): number {
    return this.has(key) ? this.pieceArrivedAt : -Infinity;
  }

  /**
   * Fetches the rest of a result. Each caller has found out with a read of its own which run's result is there now.
   * A run's result never changes, so all callers that found the same one can share its download.
   */
  complete(key: string, [start, length]: Beginning): Answer<StoredResult> | Reply<Answer<StoredResult>> {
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

  /** Gives what `saveWhole` gives. */
  write(key: string, text: string, terms: SaveTerms, releases?: Claim): Reply<LastWrite<Outcome>> {
    if (text.length <= PIECE) return this.saveWhole(key, text, terms, releases);
    return this.transfer(key, () => this.upload(key, text, terms));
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
    const operation = resultOperation(this.context.names, key, {
      action,
      id: text,
      keepFor: keep,
      bytes: text.length,
      bulk,
    });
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
    this.counts.set(key, (this.counts.get(key) ?? 0) + 1);
    const reply = await move();
    const others = this.counts.get(key)! - 1;
    if (others > 0) this.counts.set(key, others);
    else this.counts.delete(key);
    return reply;
  }

  private submit(key: string, part: Part): Reply<Answer<Outcome>> {
    return this.context.submit(resultOperation(this.context.names, key, part));
  }
}

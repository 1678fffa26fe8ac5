// Under a volatile-* policy our keys have no expiry, so that Redis cannot evict them. This deletes them instead.
import { now, pollUntil, Sleeper } from '../../../core/time/clock.js';
import { type Answer, answer, type Reply } from '../../../core/contract/store.js';
import { DEFAULT_WAIT, GRACE, RETRY_LATER, RETRY_SOON } from '../../../core/time/time-limits.js';
import { tidy } from '../features/lock-operations.js';
import type { Context, Operation } from '../batching/operation.js';
import { SWEEP } from '../scripts/sweep.js';

/** One step of clean-up. The next begins only when it is done, so a request never waits behind more than that. */
const NAMES_AT_ONCE = 256;
/** Indexing takes larger steps once it is this many behind, so that it keeps up with a very busy instance. */
const STEPS_BEHIND_MAX = 64;
/** The scan waits while this many names are unindexed, which leaves room for the names that calls are writing. */
const SCANNED_MAX = 5000;
/** With this many names unindexed, the index is out of reach. Further names are dropped, to bound the memory. */
const UNINDEXED_MAX = 250_000;
/** If the instance that took a name dies, another gets it after this long. */
const TAKEN_FOR = 30_000;
/** An idle instance looks at the index this often. */
const LOOK_EVERY = 5000;

/** Keeps an index of names by the time at which they may end, and deletes them then. Any instance may do either. */
export class Sweeper {
  /** Names that the index has not confirmed yet, and when each may end. */
  private readonly unindexed = new Map<string, number>();
  private readonly gathering = new Sleeper();
  private indexing = false;
  private readonly pause = new Sleeper();
  private wakeAt = Infinity;
  private closing = false;
  private closed = false;

  /** `needed`: whether keys are being written without an expiry. */
  constructor(
    private readonly context: Context,
    private readonly needed: () => boolean,
  ) {}

  /** Gives whether it could take the name. The scan's names have a `span` of 0. */
  note(name: string, span: number): boolean {
    if (this.closed || this.unindexed.size >= (span > 0 ? UNINDEXED_MAX : SCANNED_MAX)) return false;
    this.unindexed.set(name, now() + span);
    if (!this.indexing) void this.keepIndexing();
    return true;
  }

  async run(): Promise<void> {
    // The first look does not depend on `needed`, since the index may be left over from another policy.
    for (let left = true; !this.closing;) {
      let rest = LOOK_EVERY;
      if (left || this.needed()) {
        const next = await this.sweep();
        left = next !== Infinity;
        rest = Math.min(next, rest);
      }
      if (rest > 0 && !this.closing)
        await this.pause.until((this.wakeAt = now() + Math.max(rest, RETRY_LATER)));
    }
  }

  /** Gives whether every name reached the index. */
  async close(): Promise<boolean> {
    this.closing = true;
    this.pause.wake();
    this.gathering.wake();
    await pollUntil(() => this.unindexed.size === 0, GRACE / 2);
    this.closed = true;
    this.gathering.wake();
    return this.unindexed.size === 0;
  }

  private async keepIndexing(): Promise<void> {
    this.indexing = true;
    while (this.unindexed.size > 0 && !this.closed) {
      await this.gathering.until(now() + (this.closing ? RETRY_SOON : RETRY_LATER));
      const names = [...this.unindexed.keys()];
      const step = Math.max(NAMES_AT_ONCE, Math.ceil(names.length / STEPS_BEHIND_MAX));
      for (let from = 0; from < names.length && !this.closed; from += step) {
        await Promise.all(names.slice(from, from + step).map((name) => this.index(name)));
      }
    }
    this.indexing = false;
  }

  private async index(name: string): Promise<void> {
    const end = this.unindexed.get(name)!;
    // In whole seconds, so that names of about the same age share one action.
    const span = Math.max(Math.ceil((end - now()) / 1000), 0) * 1000;
    const { status } = await this.ask(this.context.names.index(), `note ${span}`, name);
    if (status !== 'ok') return;
    if (this.unindexed.get(name) === end) this.unindexed.delete(name);
    if (end < this.wakeAt - GRACE) this.pause.wake();
  }

  /** Deals with some of the names that are due, and gives the time until the next is. */
  private async sweep(): Promise<number> {
    const index = this.context.names.index();
    const taken = await this.ask<[number, number, string[]]>(index, `take ${NAMES_AT_ONCE} ${TAKEN_FOR}`);
    if (taken.status !== 'ok') return DEFAULT_WAIT;
    const [next, mark, names] = taken.value;
    await Promise.all(
      names.map(async (name) => {
        const left = await this.expire(name);
        if (left.status === 'ok') await this.ask(index, `finish ${mark} ${left.value}`, name);
      }),
    );
    if (names.length > 0) return 0;
    return next < 0 ? Infinity : next;
  }

  /** Deletes the key if it has ended, and gives how long it is still needed. */
  private expire(name: string): Reply<Answer<number>> {
    const { names } = this.context;
    const expiry = names.expiryAction(name);
    if (expiry) return this.ask(name, expiry.action, '', expiry.script);
    return names.keyOf(name) ? this.submit(tidy(name)) : Promise.resolve(answer(0));
  }

  private ask<T>(key: string, action: string, id = '', script = SWEEP): Reply<Answer<T>> {
    return this.submit({ script, key, action, id, decode: (outcome) => answer(outcome as T) });
  }

  /** With an expiry it counts as a request, and so queues behind renewals, releases and the requests before it. */
  private submit<T>(operation: Operation<T>): Reply<T> {
    return this.context.submit({ ...operation, expiresAt: now() + DEFAULT_WAIT });
  }
}

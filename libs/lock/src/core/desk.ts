import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { LockUnavailableError } from './errors.js';
import type { Log } from './log.js';
import { type Registered, Registry } from './registry.js';
import type { Answer, Claim, Failure, LockStore, Reply, Standing, StoreHost, StoreSession } from './store.js';
import { Alarm, now } from './timed.js';

/** How long past its wait a call gives the store to answer. */
export const GRACE = 1200;

export const NO_ANSWER = new Error('Redis did not answer in time');

export interface Waiter extends Claim, Registered {
  ask(): void;
  handedOver(token: number, after: number | undefined): void;
  refuse(cause: Error): void;
}

export interface Holder extends Claim, Registered {
  /** Whether shutdown waits for it. */
  readonly drains: boolean;
  reassert(): void;
  revoke(why: string): void;
  abandon(): void;
}

/** Keeps track of this process's claims, and brings them the store's news. */
export class Desk implements StoreHost {
  readonly client = randomBytes(9).toString('hex');
  readonly owner = `${hostname().replace(/\s/g, '_')}:${process.pid}`;
  readonly waiters = new Registry<Waiter>();
  readonly holders = new Registry<Holder>();
  readonly lines = new Map<string, { wakeBy(due: number): void }>();
  readonly store: StoreSession;
  /** Releases whose callers still wait for the store. */
  releasing = 0;
  /** Shutdown has begun: no new claims. */
  refusing = false;
  closed = false;
  private serial = 0;
  private longest = 0;
  private longestUntil = 0;

  constructor(
    store: LockStore,
    readonly log: Log,
    private readonly defaultTtl: number,
  ) {
    this.store = store.connect(this);
  }

  newId(): string {
    return `${this.client}.${++this.serial}`;
  }

  noteLease(ttl: number): void {
    if (ttl <= this.defaultTtl || (ttl < this.longest && now() < this.longestUntil)) return;
    this.longest = ttl;
    this.longestUntil = now() + ttl;
  }

  longestLease(): number {
    return now() < this.longestUntil ? this.longest : this.defaultTtl;
  }

  granted(key: string, id: string, token: number, after: number | undefined): void {
    const waiter = this.waiters.get(id);
    if (waiter) waiter.handedOver(token, after);
    // Its withdrawal never arrived, and others would wait out its lease.
    else if (!this.holders.get(id)) this.release({ key, id, limit: 1, ttl: 0, fixed: false, active: false });
  }

  revoked(id: string): void {
    this.holders.get(id)?.revoke('it was released by force');
    this.waiters.get(id)?.ask();
  }

  poll(): void {
    for (const line of this.lines.values()) line.wakeBy(now());
  }

  reassert(): void {
    for (const holder of this.holders.values()) holder.reassert();
    this.poll();
  }

  /**
   * Ends a claim, and goes on trying in the background until it would have expired.
   * `done` gets `false` only if the store certainly did not have it.
   */
  release(claim: Claim, done?: (found: boolean) => void): void {
    const start = now();
    let answered = false;
    let inDoubt = false;
    const hear: Reply<Standing> = (reply) => {
      const failed = reply.status === 'unavailable';
      const spent = failed ? now() - start : 0;
      if (failed) inDoubt ||= reply.sent;
      if (!answered && (!failed || spent > GRACE / 2 || this.closed)) {
        answered = true;
        this.releasing--;
        done?.(inDoubt || reply.status !== 'gone');
      }
      if (!failed || this.closed || spent > claim.ttl + GRACE) return;
      new Alarm(() => this.store.release(claim, hear)).in(answered ? 250 : 25);
    };
    if (this.closed) return done?.(true);
    this.releasing++;
    this.store.release(claim, hear);
  }

  /** Asks until the store answers or the grace has passed. */
  ask<T>(key: string, send: (reply: Reply<Answer<T>>) => void, idempotent = true): Promise<T> {
    return new Promise((resolve, reject) => {
      let last: Failure | undefined;
      const fail = (): void => {
        limit.sleep();
        retry.sleep();
        reject(new LockUnavailableError(key, last?.cause ?? NO_ANSWER, Math.max(last?.retryIn ?? 0, 1000)));
      };
      const limit = new Alarm(() => setImmediate(fail)).in(GRACE);
      const retry = new Alarm(() =>
        send((reply) => {
          if (reply.status === 'ok') {
            limit.sleep();
            return resolve(reply.value);
          }
          last = reply;
          const hopeless = limit.slot < 0 || now() + reply.retryIn >= limit.due || this.closed;
          if (hopeless || (reply.sent && !idempotent)) fail();
          else retry.in(reply.retryIn);
        }),
      );
      retry.wake();
    });
  }
}

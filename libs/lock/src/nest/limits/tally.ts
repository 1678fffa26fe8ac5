// What one call has counted against its limits, and what becomes of those counts.
import { finished } from 'node:stream';
import { Alarm } from '../../core/time/clock.js';
import { RateLimitError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { ATTEMPT_MAX, Count, countTogether, type Rate } from '../../recipes/limits/count.js';
import type { HttpCall } from '../request/http-call.js';

/** What one call owes one limit. */
export interface Charge extends Rate {
  readonly key: string;
}

/** The limits that one call meets at one point of its way. They count all together or not at all. */
export class Tally {
  private counts: Count[] = [];
  /** Those of the counts that are given back if the call succeeds. */
  private attempts: Count[] = [];
  /** Whether the call has succeeded so far. On a route, its status has the last word. */
  private succeeded = false;
  private turnedAway: Alarm | undefined;

  constructor(
    private readonly manager: LockManager,
    private readonly http: HttpCall | undefined,
  ) {}

  /** Throws `RateLimitError` if a limit refuses. `earlier` is what the call has counted on its way here. */
  async count(charges: readonly (Charge | undefined)[], earlier: readonly Tally[] = []): Promise<this> {
    const id = this.manager.newId();
    const before = earlier.flatMap(({ counts }) => counts);
    const all = merged(charges).map((charge) => {
      // A window that has counted this call only checks the new limit, or adds what the new cost is greater by.
      const { request } = before.find((each) => sameWindow(each.request, charge)) ?? {};
      const repeats = request !== undefined && request.cost >= charge.cost;
      const cost = repeats ? request.cost : charge.cost - (request?.cost ?? 0);
      const count = new Count(this.manager, charge.key, { ...charge, cost }, repeats ? request.id : id);
      if (!repeats) this.counts.push(count);
      if (!repeats && charge.onlyFailures) this.attempts.push(count);
      return count;
    });
    let refusing: Count | undefined;
    try {
      refusing = await countTogether(all);
    } finally {
      for (const { rate, result } of refusing ? [refusing] : all)
        if (result) this.http?.setRateHeaders(rate.limit, result);
    }
    if (!refusing) return this;
    refusing.publish('limited');
    throw new RateLimitError(refusing.request.key, refusing.result!.retryAfter);
  }

  /** For a call that a later limit or lock has refused. */
  takeBack(): void {
    for (const count of this.counts) count.takeBack();
    [this.counts, this.attempts] = [[], []];
  }

  get countsFailures(): boolean {
    return this.attempts.length > 0;
  }

  /** Whether it needs to hear how the call ends. */
  get pending(): boolean {
    return this.countsFailures || this.counts.some(({ awaitsKeeping }) => awaitsKeeping);
  }

  /**
   * For limits that count outside the method's wrapper. Without `awaitsMethod`, the status alone says whether the
   * request succeeded.
   */
  endWithRequest(awaitsMethod: boolean): void {
    if (!this.pending) return;
    this.succeeded = !awaitsMethod;
    if (this.http) this.endWithResponse(this.http);
    // GraphQL gives no sign when a guard has turned a call away.
    else this.turnedAway = new Alarm(() => this.end(), false).in(ATTEMPT_MAX);
  }

  /** Follows the method's call. A filter may turn its error into a redirect, so a route's status is not enough. */
  async follow(next: () => unknown): Promise<unknown> {
    this.turnedAway?.clear();
    this.succeeded = false;
    try {
      const value = await next();
      this.succeeded = true;
      return value;
    } finally {
      if (this.http) this.endWithResponse(this.http);
      // A refusal is undone only once this has thrown.
      else setImmediate(() => this.end());
    }
  }

  private endWithResponse({ raw }: HttpCall): void {
    // A client that leaves may have read the verdict from the time that it took, so its attempt stays counted.
    finished(raw, (cut) => this.end(!cut && raw.statusCode < 400, raw.statusCode >= 500));
  }

  /** An attempt that met the server's own error stays counted, but an outage must not get its users blocked. */
  private end(answered = true, serverError = false): void {
    for (const attempt of this.attempts.splice(0)) {
      if (this.succeeded && answered) attempt.takeBack();
      else void attempt.fail(!serverError);
    }
    for (const count of this.counts) count.keep();
  }
}

function sameWindow(one: { key: string; per: number }, other: Charge): boolean {
  return one.per === other.per && one.key === other.key;
}

/** Limits with the same key and `per` share a window, in which a call counts once, on the strictest of their terms. */
function merged(charges: readonly (Charge | undefined)[]): Charge[] {
  const all: Charge[] = [];
  for (const charge of charges) {
    if (!charge) continue;
    const at = all.findIndex((each) => sameWindow(each, charge));
    if (at < 0) all.push(charge);
    else all[at] = strictest(all[at], charge);
  }
  return all;
}

function strictest(one: Charge, other: Charge): Charge {
  return {
    ...(one.limit <= other.limit ? one : other),
    cost: Math.max(one.cost, other.cost),
    blockFor: Math.max(one.blockFor ?? 0, other.blockFor ?? 0),
    failsOpen: one.failsOpen && other.failsOpen,
    onlyFailures: one.onlyFailures && other.onlyFailures,
  };
}

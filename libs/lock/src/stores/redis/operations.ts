import type {
  Admission,
  Answer,
  Claim,
  Failure,
  LockState,
  RateLimitResult,
  Reply,
  Standing,
} from '../../core/store.js';
import { failure } from '../../core/store.js';
import type { Operation, Outcome, ServerState } from './context.js';
import { LOCKS } from './scripts/locks.js';
import { Code, type Script, Wait } from './scripts/script.js';

/** How often a waiter asks when nothing will wake it. */
const POLL = 50;

export const QUIET = new Error(
  'Redis started or failed over just now, and grants nothing until earlier leases are accounted for',
);
const OVERLAP = new Error('the former primary may still be granting locks');
const UNFINISHED = failure(new Error('Redis is still working through the queue'), true, 0);

type Decode<T> = (outcome: Outcome, server: ServerState) => T | Failure;

/** An operation, with the reading of its outcome. */
export class Request<T> implements Operation {
  alone = false;
  plain = false;
  asking = false;
  redirects = 0;

  constructor(
    readonly script: Script,
    readonly key: string,
    readonly what: string,
    readonly id: string,
    private readonly decode: Decode<T>,
    private readonly reply: Reply<T>,
    readonly takes = false,
    readonly claim: Claim | undefined = undefined,
  ) {}

  succeed(outcome: Outcome, server: ServerState): void {
    this.reply(
      outcome === Code.Quiet ? failure(QUIET, true, server.quietFor()) : this.decode(outcome, server),
    );
  }

  fail(failed: Failure): void {
    this.reply(failed);
  }
}

/** Carries on what an operation left undone, and deletes the key if nobody is left on it. */
export function settling(key: string, done: () => void = () => undefined): Operation {
  return new Request(LOCKS, key, 'settle', '', standing, done);
}

export function terms({ limit, fixed }: Claim, ttl: number): string {
  return `${ttl} ${limit === Infinity ? 0 : limit} ${fixed ? 1 : 0}`;
}

export function admission(outcome: Outcome, server: ServerState): Admission | Failure {
  if (typeof outcome === 'number') {
    if (outcome > 0) return { status: 'granted', token: outcome };
    return outcome === Code.Forced ? { status: 'forced' } : UNFINISHED;
  }
  const [kind, left] = outcome as number[];
  if (kind === Code.Foreign) {
    return { status: 'busy', retryAfter: left > 0 ? left : 1000, retryIn: POLL * (0.5 + Math.random()) };
  }
  const retryIn = server.listening ? left : Math.min(left, POLL);
  if (kind === Wait.Busy) return { status: 'busy', retryAfter: left, retryIn };
  return { status: 'queued', fresh: kind === Wait.Fresh, retryIn };
}

const OK: Standing = { status: 'ok' };
const CONTENDED: Standing = { status: 'ok', contended: true };

export function standing(outcome: Outcome): Standing {
  if (outcome === Code.Ok) return OK;
  if (outcome === Code.Contended) return CONTENDED;
  return { status: outcome === Code.Forced ? 'forced' : 'gone' };
}

/** While the former primary may still grant, only the lease that it knows keeps others out. */
export function renewal(outcome: Outcome, server: ServerState): Standing | Failure {
  const overlap = outcome === Code.Ok ? server.overlapFor() : 0;
  return overlap > 0 ? failure(OVERLAP, true, overlap) : standing(outcome);
}

export function found(outcome: Outcome): Answer<boolean> {
  return { status: 'ok', value: outcome === Code.Ok };
}

/** Some of a lock's holders, under their claim ids. `next` is where the rest begin. */
export interface Page extends LockState {
  readonly status: 'ok';
  readonly next: string;
}

export function page(outcome: Outcome): Page | Failure {
  if (outcome === Code.Again) return UNFINISHED;
  const [waiting, next, ...rest] = outcome as [number, unknown, ...[string, string, number, number][]];
  if (waiting === Code.Foreign) {
    const expiresIn = (next as number) < 0 ? Infinity : (next as number);
    const holders = [{ id: '', owner: 'another program', token: 0, since: 0, expiresIn }];
    return { status: 'ok', holders, waiting: 0, next: '' };
  }
  const holders = rest.map(([id, owner, token, expiresIn]) => ({
    id,
    owner,
    token,
    since: Math.floor(token / 1000),
    expiresIn,
  }));
  return { status: 'ok', holders, waiting, next: next as string };
}

export function rateVerdict(outcome: Outcome): Answer<RateLimitResult> {
  const [allowed, remaining, retryAfter] = outcome as number[];
  return { status: 'ok', value: { allowed: allowed === 1, remaining, retryAfter } };
}

export function turnVerdict(outcome: Outcome): Answer<boolean> {
  return { status: 'ok', value: (outcome as number[])[0] === 1 };
}

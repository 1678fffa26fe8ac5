// Each lock operation: what is sent for it, and what its outcome means.
import type {
  Admission,
  Answer,
  Claim,
  Failure,
  Grant,
  Granted,
  LockHolder,
  LockState,
  LockWaiter,
  ClaimStatus,
} from '../../../core/contract/store.js';
import { answer, failure } from '../../../core/contract/store.js';
import type { LockMeta, Note } from '../../../core/note.js';
import { POLL } from '../../../core/time/time-limits.js';
import type { Operation, Outcome, ServerStatus } from '../batching/operation.js';
import { LOCKS } from '../scripts/locks.js';
import { Code, Kind } from '../scripts/script.js';

const OVERLAP = new Error('the former primary may still be granting locks');
const UNFINISHED = failure(new Error('Redis is still working through the queue'), true, 1);

/** Some of a lock's holders, under their claim ids. `next` is where the rest begin. */
export interface Page extends LockState {
  readonly status: 'ok';
  readonly next: string;
}

export function acquire(key: string, claim: Claim, queue: boolean, expiresAt: number): Operation<Admission> {
  const action = acquireAction(claim, queue);
  const keepFor = claim.fixed ? claim.ttl : undefined;
  return {
    script: LOCKS,
    key,
    action,
    id: claim.id,
    claim,
    expiresAt,
    keepFor,
    lease: claim.ttl,
    decode: admission,
  };
}

export function adopt(
  key: string,
  claim: Claim,
  fixedId: string,
  expiresAt: number,
): Operation<Granted | { status: 'gone' }> {
  const decode = (outcome: Outcome): Granted | { status: 'gone' } => {
    if (typeof outcome === 'number') return { status: 'gone' };
    const [, token, limit] = outcome as number[];
    return { status: 'granted', token, limit: limit || Infinity };
  };
  return {
    script: LOCKS,
    key,
    action: `adopt ${terms(claim, claim.ttl)} 0 ${noteText(claim.note)} ${fixedId}`,
    id: claim.id,
    claim,
    expiresAt,
    lease: claim.ttl,
    decode,
  };
}

export function renew(key: string, grant: Grant, span: number, exact: boolean): Operation<ClaimStatus> {
  const action = `${exact ? 'extend' : 'renew'} ${terms(grant, span)} ${grant.token} ${noteText(grant.note)}`;
  return {
    script: LOCKS,
    key,
    action,
    id: grant.id,
    claim: grant,
    lease: exact ? span : grant.ttl,
    keepFor: grant.fixed ? span : undefined,
    decode: renewal,
  };
}

/** Puts a lease back as it was. That adds no time to it, so it counts whatever a former primary does. */
export function restore(key: string, grant: Grant): Operation<ClaimStatus> {
  return { ...renew(key, grant, grant.timeLeft(), false), lease: 0, decode: claimStatus };
}

export function release(key: string, claim: Claim | Grant): Operation<ClaimStatus> {
  const beforeWork = claim.adopts ? 'unadopt' : 'withdraw';
  const action = 'token' in claim ? 'release' : beforeWork;
  return {
    script: LOCKS,
    key,
    action,
    id: claim.id,
    plain: claim.unopposed && action !== 'unadopt',
    decode: claimStatus,
  };
}

export function evict(key: string, id: string): Operation<Answer<boolean>> {
  return { script: LOCKS, key, action: 'evict', id, decode: found };
}

export function force(key: string): Operation<Answer<boolean>> {
  return { script: LOCKS, key, action: 'force', id: '', decode: found };
}

export function inspect(key: string, from: string): Operation<Page> {
  return { script: LOCKS, key, action: 'inspect', id: from, decode: page };
}

/** Carries on what an operation left undone, and deletes the key if nobody is on it. Gives how long it may last. */
export function tidy(key: string): Operation<Answer<number>> {
  return {
    script: LOCKS,
    key,
    action: 'tidy',
    id: '',
    decode: (left) => answer(Math.max(left as number, 0)),
  };
}

let last:
  { claim: Pick<Claim, 'ttl' | 'limit' | 'fixed' | 'note'>; queue: boolean; action: string } | undefined;

/** Most claims are like the one before, and a batch finds equal actions fastest when they are one string. */
function acquireAction({ ttl, limit, fixed, note }: Claim, queue: boolean): string {
  if (
    last?.queue === queue &&
    last.claim.ttl === ttl &&
    last.claim.limit === limit &&
    last.claim.fixed === fixed
  ) {
    if (last.claim.note?.label === note?.label && last.claim.note?.meta === note?.meta) return last.action;
  }
  const claim = { ttl, limit, fixed, note };
  last = { claim, queue, action: `acquire ${terms(claim, ttl)} ${queue ? 1 : 0} ${noteText(note)}` };
  return last.action;
}

/** One word of JSON, since spaces separate what is stored. */
function noteText(note: Note | undefined): string {
  return note
    ? JSON.stringify(note.meta ? [note.label, note.meta] : [note.label]).replaceAll(' ', '\\u0020')
    : '';
}

function terms({ limit, fixed }: Pick<Claim, 'limit' | 'fixed'>, ttl: number): string {
  return `${ttl} ${limit === Infinity ? 0 : limit} ${fixed ? 1 : 0}`;
}

function admission(outcome: Outcome, server: ServerStatus): Admission | Failure {
  if (typeof outcome === 'number') {
    if (outcome > 0) return { status: 'granted', token: outcome };
    return outcome === Code.Forced ? { status: 'forced' } : UNFINISHED;
  }
  const [kind, left] = outcome as number[];
  if (kind === Kind.Foreign) {
    return { status: 'busy', retryAfter: left > 0 ? left : 1000, retryIn: POLL * (0.5 + Math.random()) };
  }
  const retryIn = server.listening ? left : Math.min(left, POLL);
  if (kind === Kind.Busy) return { status: 'busy', retryAfter: left, retryIn };
  return { status: 'queued', justJoined: kind === Kind.Joined, retryIn };
}

function claimStatus(outcome: Outcome): ClaimStatus {
  if (outcome === Code.Ok) return { status: 'ok' };
  if (outcome === Code.Contended) return { status: 'ok', contended: true };
  return { status: outcome === Code.Forced ? 'forced' : 'gone' };
}

/** A former primary that may still be granting has not seen this renewal, so the lease must not count as longer yet. */
function renewal(outcome: Outcome, server: ServerStatus): ClaimStatus | Failure {
  const overlap = outcome === Code.Ok ? server.overlapFor() : 0;
  return overlap > 0 ? failure(OVERLAP, true, Math.min(overlap, POLL)) : claimStatus(outcome);
}

function found(outcome: Outcome): Answer<boolean> {
  return answer(outcome === Code.Ok);
}

type StoredWaiter = [id: string, owner: string, note: string];
type StoredHolder = [...StoredWaiter, token: number, expiresIn: number, forced: number];

function page(outcome: Outcome): Page | Failure {
  if (outcome === Code.Again) return UNFINISHED;
  if ((outcome as number[])[0] === Kind.Foreign) {
    const [, left] = outcome as number[];
    const holders = [holder(['', 'another program', '', 0, left < 0 ? Infinity : left, 0])];
    return { status: 'ok', holders, waiting: 0, waiters: [], next: '' };
  }
  const [waiting, next, holders, waiters] = outcome as [number, string, StoredHolder[], StoredWaiter[]];
  return { status: 'ok', holders: holders.map(holder), waiting, waiters: waiters.map(waiter), next };
}

function waiter([id, owner, note]: StoredWaiter): LockWaiter {
  // A claim of format 1 has no note.
  const [label = '', meta = {}] = JSON.parse(note || '[]') as [string?, LockMeta?];
  return { id, owner, label, meta };
}

function holder([id, owner, note, token, expiresIn, forced]: StoredHolder): LockHolder {
  return {
    ...waiter([id, owner, note]),
    token,
    since: Math.floor(token / 1000),
    expiresIn,
    forced: forced === 1,
  };
}

// Operations on a result or a job that use its lock in the same script call. RUN_ACTIONS does their part in Redis.
import type { Answer, Claim, Failure, LastWrite } from '../../../core/contract/store.js';
import type { Operation, Outcome, ServerStatus } from '../batching/operation.js';
import type { Names } from '../names.js';
import { LockUse } from '../scripts/script.js';

/** The operation fails, and does nothing, unless `claim` holds its lock. */
export function onlyIfHeld<T>(operation: Operation<T>, names: Names, claim: Claim | undefined): Operation<T> {
  return claim ? withLock(operation, names, claim, LockUse.IfHeld) : operation;
}

/** Once the operation has succeeded, the lock of `claim` is released, unless another claim has asked for it. */
export function thenRelease<T>(
  operation: Operation<Answer<T>>,
  names: Names,
  claim: Claim | undefined,
): Operation<LastWrite<T>> {
  if (!claim) return operation;
  const decode = (both: Outcome, server: ServerStatus): LastWrite<T> | Failure => {
    const [outcome, removed] = both as [Outcome, number];
    const reply = operation.decode(outcome, server);
    return reply.status === 'ok' ? { ...reply, released: removed === 1 } : reply;
  };
  return { ...withLock(operation, names, claim, LockUse.ThenRelease), decode };
}

function withLock<T>(operation: Operation<T>, names: Names, { key, id }: Claim, use: string): Operation<T> {
  return { ...operation, action: `${operation.action} +${use}`, lock: { key: names.lock(key), id } };
}

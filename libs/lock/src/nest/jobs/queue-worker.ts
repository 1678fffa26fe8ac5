// BullMQ's side of a refusal. It is known by its shape, so that it need not be installed.
import { RateLimitError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import { REQUEUE_MAX, REQUEUE_STEP } from '../../core/time-limits.js';
import type { HostedMethod } from '../decorators/policy.js';
import { isQueueProcessor } from '../nest-metadata.js';

interface QueueJob {
  readonly id?: string;
  readonly token?: string;
  readonly attemptsStarted?: number;
  moveToDelayed(time: number, token: string): Promise<void>;
}

/** By this name, BullMQ's worker knows to leave the job alone. */
class JobPutBack extends Error {
  override readonly name = 'DelayedError';
}

export function isQueueWorker({ host, name }: HostedMethod): boolean {
  return name === 'process' && isQueueProcessor(host);
}

/** Puts a refused job back in its queue, which uses up none of its attempts, and throws what the worker must get. */
export async function putJobBack(
  manager: LockManager,
  { label }: HostedMethod,
  given: unknown,
  refusal: Error,
): Promise<void> {
  const job = given as QueueJob | undefined;
  // Only a job that a worker has taken has a token.
  if (!job?.token) return;
  await job.moveToDelayed(Date.now() + delayOf(job, refusal), job.token).catch((cause: unknown) => {
    const message = `${label} could not put job ${job.id} back, and leaves it to the check for stalled jobs`;
    manager.log.write('warn', 'requeue', `${message}: ${describe(cause)}`);
  });
  throw new JobPutBack('bullmq:movedToDelayed', { cause: refusal });
}

/** Random, so that jobs which were refused together do not come back together. */
function delayOf({ attemptsStarted = 1 }: QueueJob, error: Error): number {
  const most = Math.min(REQUEUE_STEP * attemptsStarted, REQUEUE_MAX);
  return (
    Math.ceil((most * (1 + Math.random())) / 2) + (error instanceof RateLimitError ? error.retryAfter : 0)
  );
}

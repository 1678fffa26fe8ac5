// BullMQ's side of a refusal. It is known by its shape, so that it need not be installed.
import { sleep } from '../../core/time/clock.js';
import { RateLimitError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import { REQUEUE_MAX, REQUEUE_STEP } from '../../core/time/time-limits.js';
import type { HostedMethod } from '../decorators/policy.js';
import { isQueueProcessor } from '../nest-metadata.js';

interface QueueJob {
  readonly id?: string;
  readonly token?: string;
  readonly attemptsStarted?: number;
  readonly repeatJobKey?: string;
  readonly opts?: { readonly deduplication?: { readonly keepLastIfActive?: boolean } };
  /** The worker that has taken it. */
  readonly queue?: { readonly closing?: unknown; readonly opts?: { readonly limiter?: unknown } };
  moveToDelayed(time: number, token: string): Promise<void>;
}

/** Each return of a job uses up some of its worker's `limiter`, so there the returns become rare. */
const LIMITED_REQUEUE_MAX = 30_000;

/** By this name, BullMQ's worker knows to leave the job alone. */
class JobPutBack extends Error {
  override readonly name = 'DelayedError';
}

export function isQueueWorker({ host, name }: HostedMethod): boolean {
  return name === 'process' && isQueueProcessor(host);
}

/**
 * Puts a refused job back in its queue, which uses up none of its attempts, and throws what the worker must get.
 * Gives `true` after a pause if the job must stay active and try again, and `false` if no worker made the call.
 */
export async function putJobOff(
  manager: LockManager,
  { label }: HostedMethod,
  given: unknown,
  refusal: Error,
): Promise<boolean> {
  const job = given as QueueJob | undefined;
  // Only a job that a worker has taken has a token.
  if (!job?.token) return false;
  if (mustStayActive(job) && !manager.stopping && !job.queue?.closing) {
    await sleep(Math.min(delayOf(job, refusal), REQUEUE_MAX));
    return true;
  }
  await job.moveToDelayed(Date.now() + delayOf(job, refusal), job.token).catch((cause: unknown) => {
    const message = `${label} could not put job ${job.id} back, and leaves it to the check for stalled jobs`;
    manager.log.write('warn', 'requeue', `${message}: ${describe(cause)}`);
  });
  throw new JobPutBack('bullmq:movedToDelayed', { cause: refusal });
}

/**
 * A scheduler adds its next job whenever a worker takes one, so jobs that went back would pile up without end.
 * With `keepLastIfActive`, BullMQ keeps a newer job only while this one is active, and otherwise drops it.
 */
function mustStayActive({ repeatJobKey, opts }: QueueJob): boolean {
  return Boolean(repeatJobKey || opts?.deduplication?.keepLastIfActive);
}

/** Random, so that jobs which were refused together do not come back together. */
function delayOf({ attemptsStarted = 1, queue }: QueueJob, error: Error): number {
  const most = queue?.opts?.limiter
    ? Math.min(REQUEUE_STEP * 4 ** attemptsStarted, LIMITED_REQUEUE_MAX)
    : Math.min(REQUEUE_STEP * attemptsStarted, REQUEUE_MAX);
  return (
    Math.ceil((most * (1 + Math.random())) / 2) + (error instanceof RateLimitError ? error.retryAfter : 0)
  );
}

// BullMQ's side of a refusal. It is known by its shape, so that it need not be installed.
import { LockBusyError, LockUnavailableError, RateLimitError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { describe } from '../../core/log.js';
import { REQUEUE_MAX, REQUEUE_STEP } from '../../core/time-limits.js';
import { JobPutBack, type Wrapper } from '../decorators/decorate.js';
import { isQueueProcessor } from '../nest-metadata.js';
import type { HostedMethod } from '../decorators/rules.js';

interface QueueJob {
  readonly id?: string;
  readonly token?: string;
  readonly attemptsStarted?: number;
  moveToDelayed(time: number, token: string): Promise<void>;
}

export function isQueueWorker({ host, name }: HostedMethod): boolean {
  return name === 'process' && isQueueProcessor(host);
}

/** On a queue worker, puts a job that `wrapper` refuses back in its queue. That uses up none of its attempts. */
export function requeuing(
  manager: LockManager,
  method: HostedMethod,
  wrapper: Wrapper,
  whenBusy = true,
): Wrapper {
  if (!isQueueWorker(method)) return wrapper;
  return async (call) => {
    let started = false;
    try {
      return await wrapper({ ...call, proceed: () => ((started = true), call.proceed()) });
    } catch (error) {
      const job = call.args[0] as QueueJob | undefined;
      const refused =
        error instanceof LockUnavailableError ||
        error instanceof RateLimitError ||
        (whenBusy && error instanceof LockBusyError);
      // Only a job that a worker has taken has a token.
      if (started || !refused || !job?.token) throw error;
      await job.moveToDelayed(Date.now() + delayOf(job, error), job.token).catch((cause: unknown) => {
        const message = `${method.label} could not put job ${job.id} back, and leaves it to the check for stalled jobs`;
        manager.log.write('warn', 'requeue', `${message}: ${describe(cause)}`);
      });
      throw new JobPutBack('bullmq:movedToDelayed', { cause: error });
    }
  };
}

/** Random, so that jobs which were refused together do not come back together. */
function delayOf({ attemptsStarted = 1 }: QueueJob, error: Error): number {
  const most = Math.min(REQUEUE_STEP * attemptsStarted, REQUEUE_MAX);
  return (
    Math.ceil((most * (1 + Math.random())) / 2) + (error instanceof RateLimitError ? error.retryAfter : 0)
  );
}

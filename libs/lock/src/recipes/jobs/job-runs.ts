// The record of each job's last run.
import { catchError, concatWith, defer, finalize, ignoreElements, isObservable } from 'rxjs';
import { now } from '../../core/time/clock.js';
import { inspected } from '../../core/listing.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockedWork } from '../../core/lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import type { JobState, JobStore, RunOutcome, RunReport } from '../../core/contract/recipe-store.js';
import type { Claim } from '../../core/contract/store.js';
import { isStream, type Stream } from '../../core/holding/streams.js';

/** The lock that keeps the runs of a job apart. */
export function runLock(key: string): string {
  return `run-once:${key}`;
}

type RunTerms = Pick<RunReport, 'key' | 'nextIn' | 'keepFor'>;

/** Records how a run ended. Only its first call counts. With `releases`, the lock is not needed afterwards. */
type EndRun = (succeeded: boolean, releases?: boolean) => Promise<void>;

/** Runs `work`, and records its start and its outcome. A record that cannot be written fails nothing. */
export async function recorded<T>(
  manager: LockManager,
  terms: RunTerms,
  lock: HeldLock,
  work: LockedWork<T>,
): Promise<T> {
  const end = beginRun(manager, terms, lock);
  try {
    const result = await work(lock);
    if (isStream(result)) {
      return recordedStream(result, () => {
        // A stream that is read late, or again, has taken the lock anew.
        const [held] = manager.heldLocks();
        return held === lock ? end : beginRun(manager, { ...terms, nextIn: 0 }, held);
      }) as T;
    }
    await end(true, true);
    return result;
  } catch (error) {
    await end(false, true);
    throw error;
  }
}

function beginRun(manager: LockManager, terms: RunTerms, lock: HeldLock): EndRun {
  const { jobs } = manager.recipes('runOnce');
  const start = now();
  const record = (outcome: RunOutcome, claim?: Claim): ReturnType<JobStore['record']> =>
    jobs.record({ ...terms, id: lock.id, outcome, age: Math.floor(now() - start) }, claim);
  void record('running');
  let ended: Promise<void> | undefined;
  return (succeeded, releases) => {
    const outcome = succeeded && !lock.loss ? 'succeeded' : 'failed';
    if (!ended && outcome === 'succeeded') lock.publish('succeeded', { key: terms.key, keys: [terms.key] });
    const write = (claim?: Claim): ReturnType<JobStore['record']> => record(outcome, claim);
    return (ended ??= manager
      .ask(terms.key, () => (releases ? lock.lastWrite(write) : write()))
      .catch(() => undefined));
  };
}

/** The same stream. A reader that leaves early has had what it wanted, so that is a success. */
function recordedStream(source: Stream, begin: () => EndRun): Stream {
  if (!isObservable(source)) return recordedGenerator(source, begin);
  return defer(() => {
    const end = begin();
    return source.pipe(
      catchError((error: unknown) => end(false).then(() => Promise.reject(error))),
      concatWith(defer(() => end(true)).pipe(ignoreElements())),
      finalize(() => void end(true)),
    );
  });
}

async function* recordedGenerator(source: AsyncGenerator, begin: () => EndRun): AsyncGenerator {
  const end = begin();
  try {
    return yield* source;
  } catch (error) {
    await end(false);
    throw error;
  } finally {
    await end(true);
  }
}

export async function inspectJob(manager: LockManager, key: string): Promise<JobState | undefined> {
  const { jobs } = manager.recipes('inspectJob');
  const read = (): Promise<JobState | undefined> => manager.ask(key, () => jobs.inspect(key));
  const first = await read();
  if (first?.outcome !== 'running') return first;
  const { holders } = await manager.inspect(runLock(key));
  if (holders.some(({ id }) => id === first.id)) return first;
  // It may have ended just now.
  const second = await read();
  return second?.id === first.id && second.outcome === 'running' ? { ...second, outcome: 'unknown' } : second;
}

export async function* listJobs(manager: LockManager, prefix: string): AsyncIterable<JobState> {
  const { jobs } = manager.recipes('listJobs');
  yield* inspected(manager.scan(prefix, jobs), (key) => inspectJob(manager, key));
}

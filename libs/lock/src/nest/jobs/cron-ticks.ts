// Works out which tick a cron job is firing for. @nestjs/schedule and cron are not imported, but known by their shape.
import { now } from '../../core/time/clock.js';
import type { LockManager } from '../../core/lock-manager.js';
import type { Tick } from './firing.js';

/** The least time for which a tick is remembered past the next one, for instances whose clocks are behind. */
const SKEW = 60_000;
/** How long a job that fires only once, at a date, waits out an outage. */
const ONLY_TICK = 86_400_000;

const SCHEDULERS = 'nestjs-locked:schedulers';

interface DateTime {
  toMillis(): number;
  plus(milliseconds: number): DateTime;
}

interface CronJob {
  readonly cronTime: { readonly source: string | DateTime; getNextDateFrom(start: DateTime): DateTime };
  lastDate(): Date | null | undefined;
  nextDate(): DateTime;
}

interface SchedulerRegistry {
  getCronJobs(): Map<string, CronJob>;
}

/** The `lastDate()` of each job that has already been taken for a tick. */
const handled = new WeakMap<CronJob, unknown>();

/** Each import of `ScheduleModule.forRoot()` makes a scheduler of its own, and each of them fires every job. */
export function findSchedulers(manager: LockManager, instances: object[]): void {
  // Not by reading the instance, which may be a proxy that has every property.
  const registries = instances.filter(
    (instance) => 'getCronJobs' in (Object.getPrototypeOf(instance) ?? {}) && 'getIntervals' in instance,
  );
  Reflect.defineMetadata(SCHEDULERS, registries, manager);
}

/** The jobs of every scheduler whose names pass `isOwn`. */
export function cronJobs(manager: LockManager, isOwn: (name: string) => boolean): CronJob[] {
  const registries = (Reflect.getMetadata(SCHEDULERS, manager) as SchedulerRegistry[] | undefined) ?? [];
  return registries.flatMap((registry) =>
    [...registry.getCronJobs()].flatMap(([name, job]) => (isOwn(name) ? job : [])),
  );
}

/**
 * Gives `call` the tick of whichever of a method's jobs is firing. A job's timer sets a new `lastDate()` just before it
 * fires. `fireOnTick()` alone does not, so that is a call by hand, and has no tick.
 */
export async function fireCron(jobs: CronJob[], call: (tick: Tick | undefined) => unknown): Promise<unknown> {
  const job = jobs.find((each) => each.lastDate() && each.lastDate() !== handled.get(each));
  const markHandled = (): void => jobs.forEach((each) => handled.set(each, each.lastDate()));
  // Marked a microtask later, since a job that is behind fires twice on one date, and both calls are ticks.
  void Promise.resolve().then(markHandled);
  try {
    return await call(job && cronTick(job, job.lastDate()!.getTime()));
  } finally {
    // With `waitForCompletion`, the timer sets a new date for each tick that it skips during a run.
    markHandled();
  }
}

/** A tick is named by its scheduled time, on which instances agree even where their clocks do not. */
function cronTick(job: CronJob, firedAt: number): Tick {
  const { source } = job.cronTime;
  if (typeof source !== 'string') {
    return { turn: { tick: source.toMillis(), per: SKEW, slack: ONLY_TICK }, nextAt: now() + ONLY_TICK };
  }
  // This date is in the job's zone, and so is any that is counted from it.
  const zoned = job.nextDate();
  const next = (after: number): number =>
    job.cronTime.getNextDateFrom(zoned.plus(after - zoned.toMillis())).toMillis();
  const tick = latest(next, firedAt);
  const per = next(tick) - tick;
  return {
    turn: { tick, per, slack: Math.max(per, Math.min(per * 4, SKEW)) },
    nextAt: now() + tick + per - Date.now(),
  };
}

/** The last tick at or before `time`. The job only looks forward, so search for where to look from. */
function latest(next: (after: number) => number, time: number): number {
  let back = 1000;
  while (next(time - back) > time) back *= 2;
  let [from, tooLate] = [time - back, time - back / 2];
  while (tooLate - from > 500) {
    const middle = Math.floor((from + tooLate) / 2);
    if (next(middle) <= time) from = middle;
    else tooLate = middle;
  }
  return next(from);
}

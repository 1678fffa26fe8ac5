// Tells a scheduler's call from one made by hand. A job's schedule is moved from its method to a second method beside it,
// called its entry. Only the scheduler knows of the entry, so a call that comes through it is the scheduler's.
import { randomUUID } from 'node:crypto';
import { now } from '../../core/clock.js';
import { periodicTurn } from '../../recipes/jobs/run-once.js';
import { managerOf } from '../binding.js';
import { cronJobs, fireCron } from './cron-ticks.js';
import { byHand, fire, type Tick } from './firing.js';
import { cronOptions, intervalPeriod, moveSchedule, scheduleMovedTo } from '../nest-metadata.js';
import { declarer, type HostedMethod, type Method } from '../decorators/rules.js';
import { standIn } from '../decorators/stand-in.js';

/** On a prototype, the names of its methods that have `@RunOnce`, inherited ones included. */
const JOBS = 'nestjs-locked:jobs';
/** How early an interval's call may be, as a share of its period. */
const INTERVAL_JITTER = 0.25;

export function isScheduled(handler: object): boolean {
  return cronOptions(handler) !== undefined || intervalPeriod(handler) !== undefined;
}

/** A class that a factory makes is seen too late to give its override an entry. */
export function refuseUnseenOverride({ host, prototype, name, label }: HostedMethod): void {
  const handler = Reflect.get((host as { prototype: object }).prototype, name) as object;
  if (handler !== Reflect.get(prototype, name) && isScheduled(handler) && !scheduleMovedTo(handler))
    throw new TypeError(
      `nestjs-locked: ${label} cannot see the ticks of its override. Put @RunOnce on the override too`,
    );
}

/** Moves the method's schedule, if it has one, to an entry. Call it once every decorator has been applied. */
export function addEntry(prototype: object, name: string | symbol): void {
  const entryName = `${String(name)} (tick)`;
  if (Object.hasOwn(prototype, entryName)) return;
  Reflect.defineMetadata(JOBS, new Set([...jobsOf(prototype), name]), prototype);
  const handler = Reflect.get(prototype, name) as Method;
  const { entry, newJobName } = makeEntry(prototype, name, handler);
  if (isScheduled(handler)) {
    moveSchedule(handler, entry, newJobName);
    const marked = standIn(handler, function (...args) {
      return byHand(this, name, args, () => handler.apply(this, args));
    });
    Reflect.defineProperty(prototype, name, { value: marked, configurable: true, writable: true });
  }
  // An override with no schedule gets an entry too, which hides the scheduled one that it would inherit.
  if (isScheduled(handler) || entryName in prototype)
    Object.defineProperty(prototype, entryName, { value: entry, configurable: true, writable: true });
}

/** `newJobName` names a cron job that has no name, so that the entry can find it in the scheduler. */
function makeEntry(
  prototype: object,
  name: string | symbol,
  handler: Method,
): { entry: Method; newJobName: () => string } {
  const label = `${prototype.constructor.name}.${String(name)}`;
  const cron = cronOptions(handler);
  const period = intervalPeriod(handler);
  const prefix = `${label} ${randomUUID()} `;
  const isOwn = (jobName: string): boolean =>
    cron?.name ? jobName === cron.name : jobName.startsWith(prefix);

  /** A class that a factory makes has no entry to hide this one. A wrapper, as tracing adds, is no override. */
  function isOverriddenIn(instance: object): boolean {
    const nearest = declarer(Object.getPrototypeOf(instance) as object, name);
    return nearest !== prototype && scheduleMovedTo(Reflect.get(nearest, name) as object) !== entry;
  }

  async function entry(this: object, ...args: unknown[]): Promise<unknown> {
    if (isOverriddenIn(this)) return undefined;
    const call = (tick: Tick | undefined): Promise<unknown> =>
      fire({ instance: this, name, args, tick }, () => (Reflect.get(this, name) as Method).apply(this, args));
    if (!cron) return call({ turn: periodicTurn(period, INTERVAL_JITTER), nextAt: now() + period! });

    const find = (): ReturnType<typeof cronJobs> => cronJobs(managerOf(this, { label }), isOwn);
    // A job that is made just as a tick is due fires before the scheduler has registered it.
    const jobs = find().length > 0 ? find() : await Promise.resolve().then(find);
    if (jobs.length > 0) return fireCron(jobs, call);
    throw new Error(`nestjs-locked: the job of ${label} is no longer in SchedulerRegistry under its name`);
  }

  // Each provider that has the method needs a name of its own, or the scheduler keeps only the last.
  return { entry, newJobName: () => prefix + randomUUID() };
}

/** A subclass that overrides a job has its own schedule or none, and may reach `@RunOnce` through `super`. */
export function addOverrideEntries({ prototype }: { prototype?: object }): void {
  if (prototype) for (const name of jobsOf(prototype)) addEntry(declarer(prototype, name), name);
}

function jobsOf(prototype: object): Iterable<string | symbol> {
  return (Reflect.getMetadata(JOBS, prototype) as Set<string | symbol> | undefined) ?? [];
}

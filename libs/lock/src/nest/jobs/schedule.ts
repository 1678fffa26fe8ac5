// Tells a scheduler's call from one made by hand. A job's schedule is moved from its method to a second method beside it,
// its tick entry. Only the scheduler knows of that, so a call that comes through it is the scheduler's.
import { randomUUID } from 'node:crypto';
import { now } from '../../core/time/clock.js';
import { periodicTurn } from '../../recipes/jobs/run-once.js';
import { findManager, noManager } from '../binding.js';
import { cronJobs, fireCron } from './cron-ticks.js';
import { fire, type Tick } from './firing.js';
import { cronOptions, intervalPeriod, moveSchedule, scheduleMovedTo } from '../nest-metadata.js';
import { declarer, type HostedMethod, type Method, methodOf } from '../decorators/policy.js';
import { defineMethod, standIn } from '../decorators/wrapper.js';

/** On a prototype, the names of its methods that have `@RunOnce`, inherited ones included. */
const JOBS = 'nestjs-locked:jobs';
/** How early an interval's call may be, as a share of its period. */
const INTERVAL_JITTER = 0.25;

export function isScheduled(handler: object): boolean {
  return cronOptions(handler) !== undefined || intervalPeriod(handler) !== undefined;
}

/** Whether every call of the method, on this class, comes through `fire`. */
export function hasTickEntry({ host, name }: HostedMethod): boolean {
  const handler = methodOf((host as { prototype: object }).prototype, name);
  return handler !== undefined && scheduleMovedTo(handler) !== undefined;
}

/** Start-up does not see a subclass that a factory makes, so the ticks of its override would pass for calls by hand. */
export function refuseUnseenOverride({ host, prototype, name, label }: HostedMethod): void {
  const handler = methodOf((host as { prototype: object }).prototype, name);
  if (handler && handler !== methodOf(prototype, name) && isScheduled(handler) && !scheduleMovedTo(handler))
    throw new TypeError(
      `nestjs-locked: ${label} cannot see the ticks of its override. Put @RunOnce on the override too`,
    );
}

/** Moves the method's schedule, if it has one, to an entry. Call it once every decorator has been applied. */
export function addTickEntry(prototype: object, name: string | symbol): void {
  const entryName = `${String(name)} (tick)`;
  if (Object.hasOwn(prototype, entryName)) return;
  Reflect.defineMetadata(JOBS, new Set([...jobsOf(prototype), name]), prototype);
  const handler = methodOf(prototype, name);
  // The scheduler passes over a method that has been made a getter.
  if (!handler) return;
  const { entry, newJobName } = makeEntry(prototype, name, handler);
  if (isScheduled(handler)) {
    moveSchedule(handler, entry, newJobName);
    const byHand: Method = function (...args) {
      return fire(this, name, undefined, () => handler.apply(this, args));
    };
    defineMethod(prototype, name, standIn(handler, byHand));
  }
  // An override with no schedule gets an entry too, which hides the scheduled one that it would inherit.
  if (isScheduled(handler) || entryName in prototype) defineMethod(prototype, entryName, entry);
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

  /** Start-up does not see a subclass that a factory makes, so its override is found here. A tracer's wrapper is none. */
  function isOverriddenIn(instance: object): boolean {
    const nearest = declarer(Object.getPrototypeOf(instance) as object, name);
    return nearest !== prototype && scheduleMovedTo(methodOf(nearest, name) ?? {}) !== entry;
  }

  async function entry(this: object, ...args: unknown[]): Promise<unknown> {
    if (isOverriddenIn(this)) return undefined;
    const call = (tick: Tick | undefined): unknown =>
      fire(this, name, tick, () => (Reflect.get(this, name) as Method).apply(this, args));
    if (!cron) return call({ turn: periodicTurn(period, INTERVAL_JITTER), nextAt: now() + period! });

    const manager = findManager(this);
    if (!manager) throw noManager(this, label);
    const find = (): ReturnType<typeof cronJobs> => cronJobs(manager, isOwn);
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
  if (prototype) for (const name of jobsOf(prototype)) addTickEntry(declarer(prototype, name), name);
}

function jobsOf(prototype: object): Iterable<string | symbol> {
  return (Reflect.getMetadata(JOBS, prototype) as Set<string | symbol> | undefined) ?? [];
}

// Tells @RunOnce whether its call is a scheduler's tick or a call by hand. That travels in the async context, since
// a decorator around a scheduled method may well drop its arguments.
import { AsyncLocalStorage } from 'node:async_hooks';
import { isObservable, Observable } from 'rxjs';
import type { Turn } from '../../core/contract/recipe-store.js';
import type { DecoratedMethod } from '../decorators/policy.js';

export interface Tick {
  readonly turn: Turn;
  /** The local time of the next one. */
  readonly nextAt: number;
}

const context = new AsyncLocalStorage<Firing | undefined>();

/** One call of a scheduled method, from outside its outermost decorator. */
class Firing {
  ended = false;
  private readonly ran = new Set<string>();

  constructor(
    readonly instance: object,
    readonly name: string | symbol,
    private readonly tick: Tick | undefined,
  ) {}

  /** A retry of work that has run needs no turn, since its first try has spent the tick's. */
  tickFor(key: string): Tick | undefined {
    return this.ran.has(key) ? undefined : this.tick;
  }

  /** Whatever a job's own work calls, it calls by hand. */
  start<T>(key: string, work: () => T): T {
    this.ran.add(key);
    return context.run(undefined, work);
  }
}

/** Makes a call of a scheduled method. Without a `tick` it is by hand, unless it is part of a call under way. */
export function fire(
  instance: object,
  name: string | symbol,
  tick: Tick | undefined,
  call: () => unknown,
): unknown {
  if (!tick && firingOf(instance, name)) return call();
  const firing = new Firing(instance, name, tick);
  const result = context.run(firing, call);
  // A stream reaches @RunOnce only when it is subscribed to.
  if (isObservable(result))
    return new Observable((subscriber) => context.run(firing, () => result.subscribe(subscriber)));
  const end = (): boolean => (firing.ended = true);
  // A promise of our own, or the handler that ends the firing would hide a rejection that nobody handles.
  if (result instanceof Promise) return Object.assign(result.finally(end), result);
  end();
  return result;
}

/** Throws where it cannot be known, since a tick that is taken for a call by hand runs on every instance. */
export function currentFiring(instance: object, { name, label }: DecoratedMethod): Firing {
  const firing = firingOf(instance, name);
  if (firing) return firing;
  throw new TypeError(
    `nestjs-locked: @RunOnce on ${label} cannot tell a tick from a call by hand, since a decorator above it ` +
      'has queued or put off the call. Move that decorator below @RunOnce',
  );
}

function firingOf(instance: object, name: string | symbol): Firing | undefined {
  const firing = context.getStore();
  return firing?.instance === instance && firing.name === name && !firing.ended ? firing : undefined;
}

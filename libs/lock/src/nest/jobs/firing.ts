// How a call of a scheduled method gets through other people's decorators to @RunOnce, as a tick or a call by hand.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { Turn } from '../../core/recipe-store.js';

export interface Tick {
  readonly turn: Turn;
  /** The local time of the next one. */
  readonly nextAt: number;
}

/** One call of a scheduled method, from outside its outermost decorator. */
interface Call {
  readonly instance: object;
  readonly name: string | symbol;
  readonly args: readonly unknown[];
  /** None for a call by hand. */
  readonly tick: Tick | undefined;
}

interface Firing extends Call {
  /** The keys with which it has reached @RunOnce. None while it is on its way there. */
  readonly reached: Set<string>;
  /** The keys for which its work has started. */
  readonly ran: Set<string>;
}

const current = new AsyncLocalStorage<Firing | undefined>();
/** By instance, the calls that may still be on their way to @RunOnce, oldest first. */
const underWay = new WeakMap<object, Set<Firing>>();

/** Makes the scheduler's call. */
export function fire(call: Call, proceed: () => unknown): Promise<unknown> {
  return begin(call, async () => proceed());
}

/** Marks a call as made by hand, unless it is the scheduler's on its way in. */
export function byHand(
  instance: object,
  name: string | symbol,
  args: unknown[],
  proceed: () => unknown,
): unknown {
  return ownFiring(instance, name) ? proceed() : begin({ instance, name, args, tick: undefined }, proceed);
}

/** The tick for which the method is being called, if any, and how to run its work. */
export function arrive(
  instance: object,
  name: string | symbol,
  args: unknown[],
  key: string,
): { tick?: Tick; start<T>(work: () => T): T } {
  const firing = arriving(instance, name, args, key);
  firing?.reached.add(key);
  return {
    // A decorator may call the method for several keys, each with the tick. A retry of work that ran needs none.
    tick: firing?.ran.has(key) ? undefined : firing?.tick,
    start(work) {
      firing?.ran.add(key);
      // Whatever a job's own work calls, it calls by hand.
      return current.run(undefined, work);
    },
  };
}

function begin<T>(call: Call, proceed: () => T): T {
  const { instance } = call;
  const firing = { ...call, reached: new Set<string>(), ran: new Set<string>() };
  const all = underWay.get(instance) ?? new Set();
  underWay.set(instance, all.add(firing));
  let heldBack = false;
  try {
    const result = current.run(firing, proceed);
    if (firing.reached.size > 0 || !(result instanceof Promise)) return result;
    heldBack = true;
    // It may have the methods of a stream too.
    return Object.assign(
      result.finally(() => all.delete(firing)),
      result,
    );
  } finally {
    if (!heldBack) all.delete(firing);
  }
}

/** Which call has reached @RunOnce. A decorator that queues calls can start one in the context of another, or of none. */
function arriving(instance: object, name: string | symbol, args: unknown[], key: string): Firing | undefined {
  const own = ownFiring(instance, name);
  if (own?.reached.size === 0) return own;
  const queued = [...(underWay.get(instance) ?? [])].filter(
    (each) => each.name === name && each.reached.size === 0,
  );
  const sameArguments = (each: Firing): boolean =>
    each.args.length > 0 && each.args.every((one, at) => one === args[at]);
  // A tick that is taken for a call by hand runs twice, so that needs a sign: the context's call has had this key.
  const mayBeByHand = own?.reached.has(key);
  return queued.find(sameArguments) ?? queued.find((each) => each.tick || mayBeByHand) ?? own;
}

/** The call of this method in whose async context the code is running. */
function ownFiring(instance: object, name: string | symbol): Firing | undefined {
  const firing = current.getStore();
  return firing?.instance === instance && firing.name === name ? firing : undefined;
}

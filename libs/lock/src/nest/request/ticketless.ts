// Where no rule reads the request, someone else's decorator sees only the method's own arguments, and so no ticket.
// Below it, a call is recognized by its arguments and its async context. If that leaves a doubt, the call is astray.
import { AsyncLocalStorage } from 'node:async_hooks';
import { catchError, finalize, isObservable, Observable } from 'rxjs';
import type { Incoming } from './incoming.js';
import { type Method, methodRules, type Rule } from '../decorators/rules.js';

/** A call that has gone into someone else's wrapper. */
interface Passage {
  /** The first of our rules below that wrapper. */
  readonly rule: Rule;
  readonly args: unknown[];
  /** Dropped when the call ends, since work that outlives it keeps its context. */
  incoming: Incoming | undefined;
  /** A call has come out in its async context. That may have been another with the same arguments. */
  seen: boolean;
}

const context = new AsyncLocalStorage<Passage | undefined>();

/** For each rule, the calls that may not have reached it yet. */
const underWay = new WeakMap<Rule, Set<Passage>>();

export function callWithoutTicket(
  wrapper: Method,
  instance: object,
  args: unknown[],
  incoming: Incoming,
): unknown {
  // A call by hand, which must not pass for the request that makes it.
  if (!incoming.http && !incoming.request) return context.run(undefined, () => wrapper.apply(instance, args));
  const [rule] = methodRules(wrapper);
  const passages = underWay.get(rule) ?? new Set();
  const passage: Passage = { rule, args, incoming, seen: false };
  underWay.set(rule, passages.add(passage));

  const end = (): void => {
    passage.incoming = undefined;
    // If it came out in another's context, then that one only seemed to.
    if (passages.delete(passage) && !passage.seen) for (const other of passages) other.seen = false;
  };
  const fail = (error: unknown): never => {
    incoming.http?.setRetryAfter(error);
    end();
    throw error;
  };
  const follow = (result: unknown): unknown => {
    if (typeof (result as PromiseLike<unknown> | undefined)?.then === 'function')
      return Promise.resolve(result).then(follow, fail);
    if (!isObservable(result)) return (end(), result);
    // A stream may call our wrapper only when Nest subscribes to it.
    return new Observable((subscriber) => context.run(passage, () => result.subscribe(subscriber))).pipe(
      catchError(fail),
      finalize(end),
    );
  };
  try {
    return follow(context.run(passage, () => wrapper.apply(instance, args)));
  } catch (error) {
    return fail(error);
  }
}

/** Gives nothing for a call by hand. */
export function recognizeCall(rule: Rule, args: unknown[]): Incoming | undefined {
  const passages = underWay.get(rule);
  if (!passages) return undefined;
  const fits = (passage: Passage): boolean =>
    passage.rule === rule && passage.args.every((each) => each === undefined || args.includes(each));
  const current = context.getStore();
  const own = current?.incoming && fits(current) ? current : undefined;
  const candidates = [...passages].filter(fits);

  if (own) own.seen = true;
  // As many have come out as went in.
  if (candidates.every(({ seen }) => seen)) for (const each of candidates) passages.delete(each);
  if (candidates.length === 1 && candidates[0] === own) return own.incoming;
  if (!own && candidates.length === 0) {
    // A decorator that copies the arguments leaves only the context.
    if (current?.rule !== rule || current.seen) return undefined;
    current.seen = true;
    return { counted: current.incoming?.counted, astray: true };
  }

  // Calls with the same arguments have the same keys, so one's count is as good as another's.
  const counted = [own, ...candidates].map((each) => each?.incoming?.counted).find((each) => each?.length);
  return { http: own?.incoming?.http, counted, astray: true };
}

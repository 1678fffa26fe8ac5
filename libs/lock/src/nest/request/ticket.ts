// How a request gets past someone else's decorator to our wrapper below it. It travels in a ticket: one more argument,
// which that wrapper takes out again. The async context would not do, since a decorator that queues calls starts one in
// the context of another, and one user would get another's lock or result.
import type { Transaction } from '../../core/transactions/transaction.js';
import type { Incoming } from './incoming.js';

/** One call, as a wrapper received it. */
export interface Arrival {
  /** Without the ticket. */
  readonly args: unknown[];
  /** Set for every call of a route or a resolver, unless a decorator has dropped its ticket. */
  readonly incoming?: Incoming;
  /** From a ticket: the interceptors and decorators that the request has entered, any of which may commit. */
  readonly outerCode?: readonly Transaction[];
}

/** Runs in a method's outermost wrapper. It finds the request that Nest has sent with `args`, if any. */
export type FindRequest = (args: unknown[], proceed: (arrival: Arrival) => unknown) => unknown;

export const REQUEST_HIDDEN =
  'a decorator above this one, or an override that calls `super`, hides the request. ' +
  'Have it pass on all of its arguments unchanged, or move it below. With an override, move this decorator there';

/** The wrappers of one method may come from different builds of this package. */
const TICKET = Symbol.for('nestjs-locked.ticket');

interface Ticket {
  readonly [TICKET]: Omit<Arrival, 'args'> & { readonly padded: boolean };
}

export function withTicket({ args, incoming, outerCode }: Arrival): unknown[] {
  if (!incoming) return args;
  // A ticket is never first, where a decorator that caches by the first argument would keep every one.
  const padded = args.length === 0;
  // It looks empty to a decorator that logs the arguments, or makes a cache key of them.
  const ticket = Object.defineProperty({}, TICKET, { value: { incoming, outerCode, padded } });
  return padded ? [undefined, ticket] : [...args, ticket];
}

export function takeTicket(all: unknown[]): Arrival | undefined {
  const at = all.findIndex(isTicket);
  if (at < 0) return undefined;
  const { incoming, outerCode, padded } = (all[at] as Ticket)[TICKET];
  // A decorator may have put arguments of its own before the padding, or one in its place.
  const from = padded && at > 0 && all[at - 1] === undefined ? at - 1 : at;
  return { args: [...all.slice(0, from), ...all.slice(at + 1)], incoming, outerCode };
}

function isTicket(value: unknown): boolean {
  return typeof value === 'object' && value !== null && Object.hasOwn(value, TICKET);
}

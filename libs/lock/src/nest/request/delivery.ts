// How a request reaches our wrappers around a method, which are given nothing but the method's arguments.
//
// Each of our functions is a `receiver`, and calls the function below it with `passOn`. The request travels in a
// ticket: one more argument, which the next receiver takes out again. The async context would not do, since
// someone else's decorator may start one call in the context of another. It serves in only two places:
// from the interceptor to the handler, and where a ticket must not be seen (see ticketless.ts).
import { AsyncLocalStorage } from 'node:async_hooks';
import type { Incoming } from './incoming.js';
import { type Method, methodRules, needsRequest } from '../decorators/rules.js';
import { callWithoutTicket } from './ticketless.js';

/** One call of a method, as one of our functions received it. */
export interface Call {
  readonly instance: object;
  /** Without the ticket. */
  readonly args: unknown[];
  /** Not set if nothing came with the call. */
  readonly incoming: Incoming | undefined;
}

/** The wrappers of one method may come from different builds of this package. */
const TICKET = Symbol.for('nestjs-locked.ticket');
const RECEIVER = Symbol.for('nestjs-locked.receiver');

interface Ticket {
  readonly [TICKET]: {
    readonly incoming: Incoming;
    /** Arguments that were added before it. */
    readonly padding: number;
  };
}

const intercepted = new AsyncLocalStorage<{ handler: object; incoming: Incoming } | undefined>();

/** Makes a function that can stand for a method, and that gives `handle` each call with its request. */
export function receiver(handle: (call: Call) => unknown): Method {
  const self: Method = function (...all) {
    const ticket = all.find(isTicket);
    const args = ticket ? all.filter((each) => each !== ticket).slice(ticket[TICKET].padding) : all;
    const call = { instance: this, args, incoming: ticket?.[TICKET].incoming ?? fromInterceptor(self) };
    // A call that the method makes is not the request's, and work that outlives it must not keep the request.
    return intercepted.getStore() ? intercepted.run(undefined, handle, call) : handle(call);
  };
  // It points to itself, so that a proxy or a copy of its properties does not pass for it.
  return Object.defineProperty(self, RECEIVER, { value: self });
}

export function isReceiver(method: object): boolean {
  return Reflect.get(method, RECEIVER) === method;
}

/** Calls `next`, which is a receiver, someone else's wrapper, or the method itself. */
export function passOn(next: Method, { instance, args, incoming }: Call): unknown {
  if (!incoming || methodRules(next).length === 0) return next.apply(instance, args);
  if (!isReceiver(next) && !needsRequest(next)) return callWithoutTicket(next, instance, args, incoming);
  // Never first, where a decorator that caches by the first argument would keep every ticket.
  const padding = args.length === 0 ? [undefined] : [];
  return next.call(instance, ...args, ...padding, ticketFor(incoming, padding.length));
}

/** For the interceptor, which cannot add an argument. Nest calls `handler` in the async context of `proceed`. */
export function passToHandler<T>(handler: object, incoming: Incoming, proceed: () => T): T {
  return intercepted.run({ handler, incoming }, proceed);
}

function fromInterceptor(self: Method): Incoming | undefined {
  const given = intercepted.getStore();
  if (!given || given.handler === self) return given?.incoming;
  // The handler may have been wrapped after start-up, by something that queues calls.
  const below = given.incoming.request && methodRules(given.handler).includes(methodRules(self)[0]);
  return below ? { ...given.incoming, request: undefined, astray: true } : undefined;
}

/** It looks empty to a decorator that logs the arguments, or makes a cache key of them. */
function ticketFor(incoming: Incoming, padding: number): object {
  return Object.defineProperty({}, TICKET, { value: { incoming, padding } });
}

function isTicket(value: unknown): value is Ticket {
  return typeof value === 'object' && value !== null && Object.hasOwn(value, TICKET);
}

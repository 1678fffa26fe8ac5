import { Inject, UseInterceptors } from '@nestjs/common';
import { catchError, isObservable } from 'rxjs';
import type { Cancellation } from '../../core/cancellation.js';
import { LockUnavailableError } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { LOCK_MANAGER, managerOf } from '../binding.js';
import { type Call, isReceiver, passOn, receiver } from '../request/delivery.js';
import type { HttpCall } from '../request/http-call.js';
import type { FrameworkRequest, Incoming } from '../request/incoming.js';
import { isLockInterceptor, LockInterceptor } from '../request/lock.interceptor.js';
import { interceptorsOf, transportOf } from '../nest-metadata.js';
import { deliver, returnsOf, type Returns } from './return-value.js';
import {
  addRule,
  classRules,
  type DecoratedMethod,
  handlerOf,
  type HostedMethod,
  type Method,
  methodRules,
  needsRequest,
  type RequestCounter,
  restoreRules,
  type Rule,
} from './rules.js';
import { encloseDecorators, hasStandIn, meetInterceptor, standIn } from './stand-in.js';
import { recognizeCall } from '../request/ticketless.js';

type Decorator = (prototype: object, name: string | symbol, descriptor?: PropertyDescriptor) => void;

/** One call of a decorated method. */
export interface Invocation {
  readonly instance: object;
  readonly args: unknown[];
  /** Set only for the call that a route or a GraphQL resolver received. */
  readonly request: FrameworkRequest | undefined;
  /** It has a request, which is not known. */
  readonly astray: boolean;
  /** Set only for the call that a route received. It has the framework's `response`. */
  readonly http: HttpCall | undefined;
  /** Whether the limits that count requests have counted it already. */
  readonly counted: boolean;
  /** The client or subscriber, whose leaving ends a wait. */
  readonly cancellation: Cancellation | undefined;
  /** Calls `takeBack` if an outage keeps the method itself from starting, or its job goes back to the queue. */
  onRefusal(takeBack: () => void): void;
  /** Calls the method itself. */
  proceed(): unknown;
}

/** Runs in place of the method. */
export interface Wrapper {
  (invocation: Invocation): Promise<unknown>;
  readonly countRequest?: RequestCounter;
}

/** Makes a method's wrapper for one application and class, and throws what is wrong with the decorator's arguments. */
export type Prepare = (manager: LockManager, method: HostedMethod) => Wrapper;

/** By this name, BullMQ's worker knows to leave the job alone. */
export class JobPutBack extends Error {
  override readonly name = 'DelayedError';
}

interface WrappingRule extends Rule {
  prepare(manager: LockManager, host: object): Wrapper;
}

/** For a refusal that kept a method from starting, the last of that method's rules that its error has passed. */
const refusals = new WeakMap<Error, Rule>();

/** Replaces a method with one that keeps its name and metadata, whichever side other decorators are on. */
export function decorate(
  decorator: string,
  responses: Rule['responses'],
  prepare: Prepare,
  more: Omit<Rule, 'responses' | 'meetInterceptor' | 'encloseDecorators' | 'prepare'> = {},
): Decorator {
  return (prototype, name, descriptor) => {
    if (typeof prototype === 'function' || typeof descriptor?.value !== 'function') {
      throw new TypeError(
        `nestjs-locked: @${decorator} goes on an instance method, which ${String(name)} is not`,
      );
    }
    const original = descriptor.value as Method;
    restoreRules(prototype, name, original);
    const method = { prototype, name, original, label: `${prototype.constructor.name}.${String(name)}` };
    const rule: WrappingRule = {
      ...more,
      responses,
      meetInterceptor,
      encloseDecorators: () => encloseDecorators(method, replacement, more.enclose),
      prepare: oncePerHost(method, prepare),
    };
    const replacement = standIn(original, replace(method, rule));
    descriptor.value = replacement;
    // A subclass's routes are decorated after Nest has looked for the interceptors that it must create.
    const interceptor = more.onlyRequests ? new LockInterceptor() : LockInterceptor;
    if (!interceptorsOf(original).some(isLockInterceptor))
      UseInterceptors(interceptor)(prototype, name, descriptor);
    if (classRules(prototype).length === 0) Inject(LOCK_MANAGER)(prototype, LOCK_MANAGER);
    addRule(prototype, name, replacement, rule);
    // Start-up does not see every service. By then the decorators above this one have been applied.
    if (more.enclose) queueMicrotask(() => transportOf(handlerOf(method)) || rule.encloseDecorators());
  };
}

/** Makes the function that takes the method's place. */
function replace(method: DecoratedMethod, rule: WrappingRule): Method {
  let returns: Returns | undefined;
  const [below] = methodRules(method.original);
  const replacement = receiver(({ instance, args, incoming: brought }) => {
    const known = brought ?? recognizeCall(rule, args) ?? withoutTicket(method, replacement);
    const incoming = !known?.request && cameThroughSuper(method, rule, instance) ? { astray: true } : known;
    const call = { instance, args, incoming };
    if (rule.onlyRequests && !incoming?.request && !incoming?.astray) return passOn(method.original, call);
    returns ??= returnsOf(method);
    return deliver(returns, (subscription) => runWrapper(method, rule, below, call, subscription));
  });
  return replacement;
}

/** The call was made by hand, unless someone else's wrapper was given a ticket for it and has dropped that. */
function withoutTicket(method: DecoratedMethod, replacement: Method): Incoming | undefined {
  const handler = handlerOf(method);
  if (!transportOf(handler) || !isReceiver(handler)) return undefined;
  const belowOthers = handler !== replacement && !hasStandIn(replacement);
  return { astray: belowOthers && needsRequest(replacement) };
}

/** An override that is a route has a request, and passes none to `super`. A class's limit is on the override too. */
function cameThroughSuper({ name }: DecoratedMethod, rule: Rule, instance: object | undefined): boolean {
  if (!rule.needsRequest || rule.onlyRequests || !instance) return false;
  const own = Reflect.get(instance, name) as object | undefined;
  return own !== undefined && transportOf(own) !== undefined && !methodRules(own).includes(rule);
}

async function runWrapper(
  method: DecoratedMethod,
  rule: WrappingRule,
  below: Rule | undefined,
  call: Call,
  subscription: Cancellation | undefined,
): Promise<unknown> {
  const { instance, args, incoming = {} } = call;
  const { request, http, counted = [], astray = false } = incoming;
  const wrapper = rule.prepare(managerOf(instance, method), instance.constructor);
  const takeBacks: (() => void)[] = [];
  let proceeded = false;

  const proceed = (): unknown => {
    proceeded = true;
    // The method itself starts, so the request's counts stay, whatever becomes of a second try.
    if (!below) counted.length = 0;
    return passOn(method.original, call);
  };

  const fail = (error: unknown): never => {
    if (keptFromStarting(error, rule, proceeded, below))
      for (const takeBack of [...takeBacks, ...counted.splice(0)]) takeBack();
    http?.setRetryAfter(error);
    throw error;
  };

  try {
    const result = await wrapper({
      instance,
      args,
      request,
      astray,
      http,
      counted: counted.length > 0,
      // A client that may be another call's must not end this one's wait.
      cancellation: http && !astray ? http : subscription,
      onRefusal: (takeBack) => takeBacks.push(takeBack),
      proceed,
    });
    // A stream from the wrapper below asks for its lock only when it is subscribed to.
    return below && isObservable(result) ? result.pipe(catchError(fail)) : result;
  } catch (error) {
    return fail(error);
  }
}

/** Whether the error is a refusal by this rule or one below it. Notes the answer for the rule above. */
function keptFromStarting(error: unknown, rule: Rule, proceeded: boolean, below: Rule | undefined): boolean {
  if (!(error instanceof LockUnavailableError || error instanceof JobPutBack)) return false;
  // The method can throw this too, from a call of its own, after it has had its effect.
  const refused = !proceeded || (below !== undefined && refusals.get(error) === below);
  if (refused) refusals.set(error, rule);
  else refusals.delete(error);
  return refused;
}

function oncePerHost(method: DecoratedMethod, prepare: Prepare): WrappingRule['prepare'] {
  const byManager = new WeakMap<LockManager, WeakMap<object, Wrapper>>();
  return (manager, host) => {
    let wrappers = byManager.get(manager);
    if (!wrappers) byManager.set(manager, (wrappers = new WeakMap()));
    let wrapper = wrappers.get(host);
    try {
      if (!wrapper) wrappers.set(host, (wrapper = prepare(manager, { ...method, host })));
    } catch (error) {
      throw new TypeError(`${(error as Error).message} (on ${method.label})`, { cause: error });
    }
    return wrapper;
  };
}

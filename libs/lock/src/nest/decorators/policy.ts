// A policy is what one of our decorators adds to a method. The method's wrapper runs its policies in the written order.
import type { IncomingMessage } from 'node:http';
import type { Cancellation } from '../../core/time/cancellation.js';
import type { LockManager } from '../../core/lock-manager.js';
import type { Charge, Tally } from '../limits/tally.js';
import type { RouteArgument } from '../nest-metadata.js';
import type { HttpCall } from '../request/http-call.js';
import type { FrameworkRequest } from '../request/incoming.js';

export type Method = (this: object, ...args: unknown[]) => unknown;

/** A method that has one of our decorators. */
export interface DecoratedMethod {
  readonly prototype: object;
  readonly name: string | symbol;
  /** `Class.method` */
  readonly label: string;
  /** The function with every decorator applied, which has Nest's metadata. Read it late: those above ours are applied after ours. */
  readonly handler: object;
}

/** The same method, as one class has it. */
export interface HostedMethod extends DecoratedMethod {
  /** The class of the instance. It may be a subclass, with decorators of its own. */
  readonly host: object;
}

/** One call of a decorated method, as its policies see it. */
export interface Call {
  readonly instance: object;
  readonly args: unknown[];
  /** Set only for the call that a route or a GraphQL resolver received. */
  readonly request: FrameworkRequest | undefined;
  /** Set only for the call that a route received. It has the framework's `response`. */
  readonly http: HttpCall | undefined;
  /** Set only for a resolver: the name or alias of its field in the client's query. */
  readonly alias: string | undefined;
  /** Whether the limits that count requests have counted it already. */
  readonly counted: boolean;
  /** What it has counted so far, and the limits that it has passed and that the next one will count. */
  readonly tallies: Tally[];
  readonly uncounted: Limit[];
  /** The client or subscriber, whose leaving ends a wait. */
  readonly cancellation: Cancellation | undefined;
  /** Identifies the method in a `LockRequest`, so that only its own outer code keeps the lock. */
  readonly policy: object;
  /** The method itself has started, so its call is no longer refused, whatever it throws. */
  readonly started: boolean;
  /** What the method gave, once it has returned under a lock that was lost. */
  returned: { value: unknown } | undefined;
  /** Set to fail a queue's job, rather than put it back, for the refusal that is about to be thrown. */
  failsJob: boolean;
  /** Calls `undo` if a later policy refuses the call, so that the method never starts. */
  onRefusal(undo: () => void): void;
}

/** A rate limit of a decorator or of the module. */
export interface Limit {
  readonly counting: 'requests' | 'failures' | 'calls';
  /** The parameters that its key and its functions read. */
  readonly routed: RouteArgument[];
  /** Gives nothing for a call that is exempt. */
  charge(call: Pick<Call, 'args' | 'request'>): Promise<Charge | undefined>;
}

/** A policy, made ready for one application and class. */
export interface Step {
  /** `next` runs the policies below this one, and then the method. `following` is the first, if it is adjacent. */
  run(call: Call, next: () => unknown, following?: PolicySpec): Promise<unknown>;
  /** It must not run for a call whose request someone else's code has hidden. */
  readonly needsRequest?: boolean;
  /** A limit that counts a request before any guard has seen it. */
  readonly requestLimit?: Limit;
}

/** What a decorator gives to `decorate`. */
export interface PolicySpec {
  /** The decorator's name, without the `@`. */
  readonly name: string;
  /** Checks the decorator's arguments against the method and the store, and throws what is wrong. */
  prepare(manager: LockManager, method: HostedMethod): Step;
  /** For Swagger: the HTTP statuses that it can answer with, and the request headers that it needs. */
  readonly responses?: Readonly<Record<number, string>>;
  readonly headers?: readonly { name: string; required: boolean }[];
  /** It waits for the handler's interceptors, since one of them may commit. */
  readonly awaitsCommit?: boolean;
  /** It comes from a class's decorator, so a call from the application's own code passes it by. */
  readonly onlyRequests?: boolean;
  /** Sees a route's request before any interceptor has read its body. */
  readonly watchRequest?: (request: IncomingMessage) => void;
}

export interface Policy extends PolicySpec {
  readonly method: DecoratedMethod;
  /** Prepares it the first time. `host` is the class of the instance. */
  stepFor(manager: LockManager, host: object): Step;
}

const POLICIES = 'nestjs-locked:policies';
const CLASS_POLICIES = 'nestjs-locked:class-policies';

/** All of a handler's policies from the top down, also those below other people's decorators. */
export function policiesOf(handler: unknown): readonly Policy[] {
  return (typeof handler === 'function' && (Reflect.getMetadata(POLICIES, handler) as Policy[])) || [];
}

/** The policies of a class's methods, inherited ones included. */
export function classPolicies(prototype: object | null | undefined): readonly Policy[] {
  return (prototype && (Reflect.getMetadata(CLASS_POLICIES, prototype) as Policy[])) || [];
}

/** As `policiesOf`, also where `handler` is someone else's wrapper that has kept none of the method's metadata. */
export function policiesBelow(handler: object, prototype: object, name: string | symbol): readonly Policy[] {
  const own = policiesOf(handler);
  if (own.length > 0) return own;
  return (Reflect.getOwnMetadata(POLICIES, declarer(prototype, name), name) as Policy[] | undefined) ?? [];
}

export function setPolicies(wrapper: Method, policies: readonly Policy[]): void {
  Reflect.defineMetadata(POLICIES, policies, wrapper);
}

/** Notes the newest of a method's `policies`, which is the first, on the method's class. */
export function declarePolicy(policies: readonly Policy[]): void {
  const [policy] = policies;
  const { prototype, name } = policy.method;
  Reflect.defineMetadata(POLICIES, policies, prototype, name);
  Reflect.defineMetadata(CLASS_POLICIES, [...classPolicies(prototype), policy], prototype);
}

/** Gives nothing where a decorator such as `@bind` has made the method a getter, which must not fire on a prototype. */
export function methodOf(prototype: object, name: string | symbol): Method | undefined {
  return Object.getOwnPropertyDescriptor(declarer(prototype, name), name)?.value as Method | undefined;
}

/** The nearest prototype that has the method as its own. */
export function declarer(prototype: object, name: string | symbol): object {
  const parent = Object.getPrototypeOf(prototype) as object | null;
  return !parent || Object.hasOwn(prototype, name) ? prototype : declarer(parent, name);
}

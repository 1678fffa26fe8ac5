// One call, on its way through one wrapper's policies.
import type { Cancellation } from '../../core/time/cancellation.js';
import { isRefusal, LockUnavailableError } from '../../core/errors.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import type { OuterCode, Transaction } from '../../core/transactions/transaction.js';
import { isHarmfullyLost } from '../../recipes/limits/turn.js';
import { findManager, noManager } from '../binding.js';
import { dropEvent, isListener } from '../jobs/listeners.js';
import { isQueueWorker, putJobOff } from '../jobs/queue-worker.js';
import type { Tally } from '../limits/tally.js';
import { transportOf } from '../nest-metadata.js';
import { isSubstituted } from '../replay/substitute-response.js';
import type { HttpCall } from '../request/http-call.js';
import type { FrameworkRequest } from '../request/incoming.js';
import { type Arrival, REQUEST_HIDDEN, withTicket } from '../request/ticket.js';
import { joinOuterCode, runOuterCode, type WatchedCall } from '../transactions/outer-code.js';
import {
  type Call,
  type DecoratedMethod,
  type Limit,
  type Method,
  methodOf,
  policiesOf,
  type Policy,
} from './policy.js';
import { deliver, returnsOf } from './return-value.js';

/** What a call needs to know of its wrapper. */
export interface Layer {
  readonly method: DecoratedMethod;
  /** In the written order. A wrapper that is only an entry has none. */
  readonly policies: readonly Policy[];
  /** The method itself, or someone else's wrapper around it. */
  readonly inner: Method;
  /** The policies of the wrappers that are below someone else's. */
  readonly innerPolicies: readonly Policy[];
  readonly entry?: unknown;
  /** It is the entry of an `@Sse` route. */
  streamsEvents?: boolean;
}

/** Other people's decorators between two wrappers of ours, with the call in the upper one. */
interface Between extends OuterCode {
  readonly caller?: MethodCall;
}

/** Gives what the wrapper returns. */
export function callMethod(layer: Layer, instance: object, arrival: Arrival): unknown {
  const request = arrival.incoming?.request;
  const policies = layer.policies.filter(
    (policy) => !policy.onlyRequests || request || isRequestHidden(layer, policy, instance, arrival),
  );
  const manager = findManager(instance);
  if (policies.length === 0) {
    if (manager && layer.innerPolicies.length > 0)
      return new MethodCall(manager, layer, instance, arrival).pass();
    return layer.inner.apply(instance, arrival.args);
  }
  // Nest awaits a promise before it sends an event stream's headers, so a refusal can still reach the filters.
  const returns = layer.streamsEvents && arrival.incoming?.http ? 'promise' : returnsOf(layer.method);
  return deliver(returns, (subscription) => {
    if (!manager) return Promise.reject(noManager(instance, layer.method.label));
    const run = (): Promise<unknown> =>
      new MethodCall(manager, layer, instance, arrival, subscription).run(policies);
    // A decorator that queues calls may have started this one in another request's async context.
    const { outerCode } = arrival;
    return outerCode?.at(-1)?.open ? manager.transactions.withOuterCode(policies[0], outerCode, run) : run();
  });
}

/** For a call with no request: whether someone else's code has dropped that. Otherwise the call was made by hand. */
function isRequestHidden(layer: Layer, policy: Policy, instance: object, { incoming }: Arrival): boolean {
  const handler = instance && methodOf(instance, layer.method.name);
  if (!handler || !transportOf(handler)) return false;
  // An override passes no request to `super`. It has its class's policies itself, so those are not missed.
  if (!policiesOf(handler).includes(policy)) return !policy.onlyRequests;
  // The entry sends a ticket with every call, so a decorator has dropped this one's.
  return !incoming;
}

class MethodCall implements Call, WatchedCall {
  readonly args: unknown[];
  readonly request: FrameworkRequest | undefined;
  readonly http: HttpCall | undefined;
  readonly alias: string | undefined;
  readonly counted: boolean;
  readonly tallies: Tally[];
  readonly uncounted: Limit[] = [];
  readonly cancellation: Cancellation | undefined;
  readonly policy: Policy;
  started = false;
  returned: Call['returned'];
  failsJob = false;
  answer: Promise<unknown> | undefined;
  private readonly undos: (() => void)[] = [];
  /** The innermost outer code around this wrapper. */
  private readonly around: Transaction | undefined;
  /** The locks that were held before any of the method's policies ran. */
  private readonly callersLocks: readonly HeldLock[];
  /** What a policy in a wrapper below has thrown. A decorator between may wrap that in an error of its own. */
  private refusal: unknown;

  constructor(
    private readonly manager: LockManager,
    private readonly layer: Layer,
    readonly instance: object,
    private readonly arrival: Arrival,
    private readonly subscription?: Cancellation,
  ) {
    const { request, http, alias, counted = [] } = arrival.incoming ?? {};
    this.args = arrival.args;
    this.request = request;
    this.http = http;
    this.alias = alias;
    this.counted = counted.length > 0;
    this.cancellation = http ?? subscription;
    this.policy = layer.policies[0] ?? layer.innerPolicies[0];
    if (layer.entry && this.counted)
      this.onRefusal(() => counted.splice(0).forEach((each) => each.takeBack()));
    this.around = joinOuterCode(manager, this.policy, this);
    this.callersLocks = this.above?.callersLocks ?? manager.heldLocks();
    this.tallies = [...(this.above?.tallies ?? counted)];
  }

  get unstoppable(): boolean {
    return this.started || !this.subscription;
  }

  /** The call in our wrapper above, while someone else's decorator between is still running. */
  private get above(): MethodCall | undefined {
    return this.around?.open ? (this.around.outerCode as Between).caller : undefined;
  }

  onRefusal(undo: () => void): void {
    this.undos.push(undo);
  }

  run(policies: readonly Policy[]): Promise<unknown> {
    return (this.answer = this.runPolicies(policies));
  }

  /** For an entry with no policies, which gives just what the decorator below it gives. */
  pass(): unknown {
    return this.callDecorator((error) => this.fail(error));
  }

  private async runPolicies(policies: readonly Policy[]): Promise<unknown> {
    const runFrom = (index: number): unknown => {
      const policy = policies.at(index);
      if (!policy) return this.layer.innerPolicies.length > 0 ? this.callDecorator() : this.startMethod();
      const step = policy.stepFor(this.manager, this.instance.constructor);
      if (step.needsRequest && !this.request) this.refuseIfHidden(policy);
      return step.run(this, () => runFrom(index + 1), policies.at(index + 1));
    };
    try {
      return await runFrom(0);
    } catch (error) {
      return this.fail(error);
    }
  }

  private refuseIfHidden(policy: Policy): void {
    if (!isRequestHidden(this.layer, policy, this.instance, this.arrival)) return;
    const decorator = `@${policy.name} on ${policy.method.label}`;
    throw new TypeError(`nestjs-locked: ${decorator} needs the request, but ${REQUEST_HIDDEN}`);
  }

  private callDecorator(onError?: (error: unknown) => Promise<unknown>): unknown {
    const { inner, innerPolicies } = this.layer;
    const between: Between = { policies: innerPolicies, caller: this };
    const { manager, args, arrival } = this;
    const call = (): unknown => {
      const outerCode = manager.transactions.outerCodeOf(innerPolicies[0]);
      return inner.apply(this.instance, withTicket({ args, incoming: arrival.incoming, outerCode }));
    };
    return runOuterCode(manager, between, call, onError);
  }

  private startMethod(): unknown {
    // One policy's lock may have been lost while a later policy waited, and the method would run beside the next holder.
    const lost = this.manager
      .heldLocks()
      .find((lock) => !this.callersLocks.includes(lock) && isHarmfullyLost(lock));
    if (lost) throw new LockUnavailableError(lost.key, lost.loss);
    this.markStarted();
    const method = (): unknown => this.layer.inner.apply(this.instance, this.args);
    // What the method calls is no part of the code around it.
    return this.around ? this.manager.transactions.withOuterCode(this.policy, [], method) : method();
  }

  private markStarted(): void {
    this.started = true;
    // The request's counts now stay, whatever becomes of a second try.
    this.arrival.incoming?.counted?.splice(0);
    this.http?.admit();
    this.above?.markStarted();
  }

  /** Undoes the policies that a refusal has passed, and gives the error the form that the caller needs. */
  private async fail(error: unknown): Promise<unknown> {
    const { manager, args, above } = this;
    // A decorator may trip over the stored body, which a replay gives it in place of the method's value.
    if (this.http && isSubstituted(this.http.raw)) return undefined;
    const refusal = this.started ? undefined : (this.refusal ?? error);
    if (isRefusal(refusal)) for (const undo of this.undos.splice(0)) undo();
    this.http?.refuse(error);
    if (above) {
      // The outermost call decides, since a decorator between may try again.
      above.refusal = refusal;
      above.failsJob = this.failsJob;
      throw error;
    }
    const method = { ...this.layer.method, host: this.instance.constructor };
    if (isListener(method)) return dropEvent(manager, method, args[0], error, refusal);
    if (!isQueueWorker(method) || !isRefusal(refusal) || this.failsJob) throw error;
    if (!(await putJobOff(manager, method, args[0], refusal))) throw error;
    return callMethod(this.layer, this.instance, this.arrival);
  }
}

import type { LockManager } from '../../core/lock-manager.js';
import { pace } from '../../recipes/limits/pace.js';
import { type Costs, PACE_WAIT, type PaceOptions, resolvePace } from '../../recipes/limits/pace-terms.js';
import { decorate } from '../decorators/decorate.js';
import type { AsyncMethodDecorator } from '../decorators/locked.decorator.js';
import { type HostedMethod, policiesOf, type Policy, type Step } from '../decorators/policy.js';
import { drained } from '../decorators/return-value.js';
import { defaultWait } from '../jobs/listeners.js';
import { compileKey, type KeySource } from '../keys/key-template.js';
import { answersItself, isEventStream } from '../nest-metadata.js';
import { holdWhileStreaming } from '../request/streamed-response.js';
import { UNAVAILABLE } from '../swagger.js';

/** The options of `@Paced`. */
export interface PacedOptions<Args extends unknown[] = never[]> extends Omit<PaceOptions, 'cost' | 'weight'> {
  /** What a call is expected to use of a limit, or a function of the method's arguments that gives it. */
  cost?: Costs | ((...args: Args) => Costs);
  /** How many places a call takes, or a function of the method's arguments that gives it. Default 1. */
  weight?: number | ((...args: Args) => number);
}

/**
 * Has calls wait, in order across all instances, until the key's limits have room. Keys are as in `@Locked`.
 * Inside the method, `LockService.currentTurn()` gives the turn.
 */
export function Paced<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options: PacedOptions<Args>,
): AsyncMethodDecorator<Args> {
  const prepare = (manager: LockManager, method: HostedMethod): Step => {
    const policies = policiesOf(method.handler);
    if (options?.limits)
      refuseWaits(policies.slice(policies.findIndex((each) => each.prepare === prepare) + 1));
    return pacing(manager, method, key, options as PacedOptions<unknown[]>);
  };
  const responses = { 409: 'The call did not get its turn in time', ...UNAVAILABLE };
  return decorate({ name: 'Paced', prepare, responses });
}

/** Calls that were counted in different windows, and then waited, could reach the provider in one. */
function refuseWaits(below: readonly Policy[]): void {
  const waiting = below.find(({ name }) => name !== 'RateLimited');
  if (!waiting) return;
  const remedy =
    waiting.name === 'Paced'
      ? 'Give `limits` only to the lowest @Paced'
      : `Move @Paced below @${waiting.name}`;
  throw new TypeError(
    `nestjs-locked: @Paced with \`limits\` is above @${waiting.name}, where a call could wait after it has been counted, ` +
      `and so exceed the provider's limit. ${remedy}`,
  );
}

function pacing(
  manager: LockManager,
  method: HostedMethod,
  key: unknown,
  options: PacedOptions<unknown[]>,
): Step {
  // A queue's job waits like any other call, since it would lose its place if it went back.
  const defaults = { label: method.label, wait: defaultWait(method, PACE_WAIT) || PACE_WAIT };
  const { cost, weight } = options ?? {};
  const varies = typeof cost === 'function' || typeof weight === 'function';
  const optionsFor = (args?: unknown[]): PaceOptions => ({
    ...options,
    cost: typeof cost === 'function' ? args && cost(...args) : cost,
    weight: typeof weight === 'function' ? args && weight(...args) : weight,
  });
  const fixed = resolvePace(
    manager,
    options && { ...optionsFor(), ...(typeof weight === 'function' && { weight: 1 }) },
    defaults,
  );
  const template = compileKey(key, method);
  const events = isEventStream(method.handler);
  const ownResponse = answersItself(method.prototype, method.name);

  return {
    run(call, next) {
      const { args, http, cancellation } = call;
      const terms = varies ? resolvePace(manager, optionsFor(args), defaults) : fixed;
      const request = { key: template.fill(call), terms, cancellation, freesOnUnsubscribe: events };
      return pace(manager, request, async (turn) => {
        call.onRefusal(() => turn.takeBack());
        const value = await (http && !events ? drained(next()) : next());
        if (http) holdWhileStreaming(turn.places, http, value, ownResponse);
        return value;
      });
    },
  };
}

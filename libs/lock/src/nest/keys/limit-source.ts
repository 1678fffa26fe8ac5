// A `limit` that differs from call to call, as one that comes from the caller's plan.
import { refuse } from '../../core/values.js';
import type { DecoratedMethod } from '../decorators/policy.js';
import { routeArguments } from '../nest-metadata.js';
import { kindsOfParameters } from './key-template.js';
import { BadKeyException, type KeyInput, placeholder, type PlaceholderKind } from './placeholder.js';

/** A number, a placeholder such as `'{user.plan.perMinute}'`, or a function of the method's arguments. */
export type LimitSource<Args extends unknown[]> =
  number | `{${string}}` | ((...args: Args) => number | PromiseLike<number>);

export interface VaryingLimit {
  /** What it reads, as for a key. */
  readonly kinds: readonly PlaceholderKind[];
  read(input: KeyInput): Promise<number>;
}

/** Gives nothing for a limit that is the same for every call. `check` gives a value as a number, or throws. */
export function varyingLimit(
  source: unknown,
  method: DecoratedMethod,
  check: (value: unknown, name: string) => number,
): VaryingLimit | undefined {
  const routed = routeArguments(method);
  if (typeof source === 'function') {
    return {
      kinds: kindsOfParameters(source.length, routed),
      read: async ({ args }) => check(await source(...args), `limit of ${method.label}`),
    };
  }
  if (typeof source !== 'string' || !source.includes('{')) return undefined;
  const text = source.trim();
  if (!/^\{[^{}|]*\}$/.test(text))
    refuse('limit', source, "one placeholder, such as '{user.plan.perMinute}'");
  const { kind, field, read } = placeholder(text, method, routed);
  return {
    kinds: [kind],
    async read(input) {
      const value = read(input);
      try {
        return check(value, `limit ${text} of ${method.label}`);
      } catch (error) {
        throw field ? new BadKeyException(`${field} is not a valid limit`) : error;
      }
    },
  };
}

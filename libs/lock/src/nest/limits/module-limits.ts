// The module's `rateLimits`, which apply to every HTTP route.
import { All, Body, Param, Query, Req, UseGuards } from '@nestjs/common';
import type { LockManager } from '../../core/lock-manager.js';
import { knownOptions, refuse } from '../../core/values.js';
import { RATE_OPTIONS } from '../../recipes/limits/rate-limit.js';
import type { HostedMethod, Limit } from '../decorators/policy.js';
import { compileLimit, type RateLimitedOptions } from './limit.js';

/** A function of the request. It may declare the request's type as Express's, Fastify's or your own. */
type OfRequest<T> = (request: never) => T;

/** One of the module's `rateLimits`. Its functions get the request. */
export interface ModuleRateLimit extends Omit<RateLimitedOptions<[request: never]>, 'cost'> {
  /** A key, a template such as `'api:{ip}'`, or a function. */
  key: string | OfRequest<string>;
  cost?: number | OfRequest<number>;
  /** Exempts the requests for which it gives `true`. */
  skip?: OfRequest<boolean | PromiseLike<boolean>>;
}

const NAMES = ['key', 'skip', 'counts', ...RATE_OPTIONS];

/**
 * Stands for any route, so that the module's keys and functions are read just as a decorator's are.
 * Any route may have a guard, and a limit that silently counted after it would not stop guessed passwords.
 */
@UseGuards({ canActivate: () => true })
class AnyRoute {
  @All()
  handle(
    @Req() request: unknown,
    @Body() body: unknown,
    @Query() query: unknown,
    @Param() params: unknown,
  ): unknown {
    return [request, body, query, params];
  }
}

export function compileModuleLimits(manager: LockManager, entries: readonly ModuleRateLimit[]): Limit[] {
  if (!Array.isArray(entries as unknown))
    refuse('rateLimits', entries, "an array, such as [{ key: 'api:{ip}', limit: 100, per: '1m' }]");
  return entries.map((entry, index) => {
    const label = `rateLimits[${index}]`;
    try {
      return compileEntry(manager, entry, label);
    } catch (error) {
      throw new TypeError(`${(error as Error).message} (in ${label})`, { cause: error });
    }
  });
}

function compileEntry(manager: LockManager, entry: ModuleRateLimit, label: string): Limit {
  knownOptions(entry, NAMES);
  const { prototype } = AnyRoute;
  const handler = Reflect.get(prototype, 'handle') as object;
  const method: HostedMethod = { prototype, name: 'handle', label, handler, host: AnyRoute };
  const limit = compileLimit(manager, method, entry.key, entry as RateLimitedOptions<unknown[]>, NAMES);
  const { skip } = entry;
  if (skip == null) return limit;
  if (typeof skip !== 'function') refuse('skip', skip, 'a function of the request');
  return {
    ...limit,
    charge: async (input) => ((await skip(input.request as never)) ? undefined : limit.charge(input)),
  };
}

// Whether a limit counts requests or calls, and what a request gives it before guards and pipes have run.
import type { ExecutionContext } from '@nestjs/common';
import { choice } from '../../core/values.js';
import type { FrameworkRequest } from '../request/incoming.js';
import { hasGuards, type RouteArgument, transportOf } from '../nest-metadata.js';
import { type PlaceholderKind, valueAt } from '../keys/placeholder.js';
import type { HostedMethod, Limit } from '../decorators/policy.js';

const COUNTINGS = ['requests', 'failures', 'calls'] as const;

/** `kinds` is what the key and the limit read. */
export function countingOf(
  counts: unknown,
  kinds: ReadonlySet<PlaceholderKind>,
  method: HostedMethod,
): Limit['counting'] {
  const { handler } = method;
  if (counts != null) {
    const chosen = choice('counts', counts, COUNTINGS);
    if (chosen === 'calls') return chosen;
    if (!transportOf(handler))
      fail(`\`counts: '${chosen}'\` works only on an HTTP route or a GraphQL resolver`);
    if (kinds.has('other')) {
      fail(
        `\`counts: '${chosen}'\` comes before custom parameter decorators, @Session() and the like. ` +
          'Use {ip}, {header.x} or {body.x} in the key',
      );
    }
    return chosen;
  }
  if (!transportOf(handler) || kinds.has('user')) return 'calls';
  // Any other argument may be the user, whom only a guard supplies.
  if (kinds.has('ip') && !kinds.has('other') && !kinds.has('request')) return 'requests';
  // What a custom parameter reads cannot be seen from here, so it may be the body or a header.
  const fromClient = [...kinds].some((kind) => kind !== 'param');
  if (fromClient && (hasGuards(handler) || hasGuards(method.host))) {
    fail(
      "this rate limit covers a route that may be behind a guard, so it needs `counts`: 'requests' or 'failures' to count what the guard turns away, " +
        "as on a login, or 'calls' to count only what gets through. A key with {user.x} needs neither",
    );
  }
  return 'calls';
}

/** The method's arguments as the client sent them. Those that do not come straight from the request are left out. */
export function rawArguments(
  routed: RouteArgument[],
  context: ExecutionContext,
  request: FrameworkRequest | undefined,
): unknown[] {
  const sources = {
    request,
    body: context.getType() === 'http' ? request?.body : context.getArgByIndex<unknown>(1),
    query: request?.query,
    param: request?.params,
    header: request?.headers,
    ip: request?.ip,
  };
  const args: unknown[] = [];
  for (const { source, index, data } of routed) {
    const path = typeof data === 'string' && data ? [source === 'header' ? data.toLowerCase() : data] : [];
    args[index] = valueAt(sources, [source, ...path]);
  }
  return args;
}

function fail(message: string): never {
  throw new TypeError(`nestjs-locked: ${message}`);
}

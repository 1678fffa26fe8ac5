// How an HTTP route's outermost wrapper gets its request. Any interceptor costs a request more than its lock does,
// so Nest is asked to pass the request as one more argument, which no pipe sees.
import type { CanActivate, ExecutionContext } from '@nestjs/common';
import { policiesOf, type Policy } from '../decorators/policy.js';
import { addRequestArgument, isEventStream } from '../nest-metadata.js';
import { HeldHead } from './event-stream.js';
import { incomingOfRoute, isRoute } from './incoming.js';
import type { FindRequest } from './ticket.js';

/** The guard and the route's wrapper may come from different builds of this package. */
const CONTEXT = Symbol.for('nestjs-locked.context');

type Noted = { [CONTEXT]?: { context: ExecutionContext; policies: readonly Policy[] } } | undefined;

/** A global guard that leads from a request to its response, as Fastify's own request does not. */
export const noteContext: CanActivate = {
  canActivate(context) {
    const policies = policiesOf(context.getHandler());
    if (policies.length === 0 || !isRoute(context)) return true;
    Object.defineProperty(context.getArgByIndex(0), CONTEXT, {
      value: { context, policies },
      configurable: true,
    });
    const { raw } = incomingOfRoute(context).http;
    for (const policy of policies) policy.watchRequest?.(raw.req);
    if (isEventStream(context.getHandler())) HeldHead.hold(raw);
    return true;
  },
};

/** `policy` is any of the route's. */
export function routeEntry(prototype: object, name: string | symbol, policy: Policy): FindRequest {
  const { index, declared } = addRequestArgument(prototype, name);
  return (args, proceed) => {
    const noted = (args[index] as Noted)?.[CONTEXT];
    // A call by hand may have another route's request in that place.
    if (!noted?.policies.includes(policy)) return proceed({ args, incoming: {} });
    return proceed({ args: args.slice(0, declared), incoming: incomingOfRoute(noted.context) });
  };
}

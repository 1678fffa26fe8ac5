// How an HTTP route's outermost wrapper gets its request. Any interceptor costs a request more than its lock does,
// so Nest is asked to pass the request as one more argument, which no pipe sees.
import type { CanActivate, ExecutionContext } from '@nestjs/common';
import { policiesOf, type Policy } from '../decorators/policy.js';
import { addRequestArgument, isEventStream, transportOf } from '../nest-metadata.js';
import { HeldHead } from './event-stream.js';
import { incomingOfRoute } from './incoming.js';
import type { FindRequest } from './ticket.js';

/** The guard and the route's wrapper may come from different builds of this package. */
const CONTEXT = Symbol.for('nestjs-locked.context');

type Noted = { [CONTEXT]?: { context: ExecutionContext; policies: readonly Policy[] } };

/** What the guard needs of a handler. One that is no HTTP route has no policies here. */
interface Route {
  readonly policies: readonly Policy[];
  readonly streamsEvents: boolean;
}

const routes = new WeakMap<object, Route>();

/** A global guard that leads from a request to its response, as Fastify's own request does not. */
export const noteContext: CanActivate = {
  canActivate(context) {
    const { policies, streamsEvents } = routeOf(context.getHandler());
    if (policies.length === 0 || context.getType() !== 'http') return true;
    context.getArgByIndex<Noted>(0)[CONTEXT] = { context, policies };
    const { raw } = incomingOfRoute(context).http;
    for (const policy of policies) policy.watchRequest?.(raw.req);
    if (streamsEvents) HeldHead.hold(raw);
    return true;
  },
};

function routeOf(handler: object): Route {
  if (!routes.has(handler)) {
    const policies = transportOf(handler) === 'http' ? policiesOf(handler) : [];
    routes.set(handler, { policies, streamsEvents: isEventStream(handler) });
  }
  return routes.get(handler)!;
}

/** `policy` is any of the route's. */
export function routeEntry(prototype: object, name: string | symbol, policy: Policy): FindRequest {
  const { index, declared } = addRequestArgument(prototype, name);
  return (args, proceed) => {
    const noted = (args[index] as Noted | undefined)?.[CONTEXT];
    // A call by hand may have another route's request in that place.
    if (!noted?.policies.includes(policy)) return proceed({ args, incoming: {} });
    return proceed({ args: args.slice(0, declared), incoming: incomingOfRoute(noted.context) });
  };
}

import { AsyncLocalStorage } from 'node:async_hooks';
import { type CallHandler, type ExecutionContext, Injectable, type NestInterceptor } from '@nestjs/common';
import { catchError, type Observable, tap, throwError } from 'rxjs';
import { policiesOf, type Policy } from '../decorators/policy.js';
import { interceptorsOf, setInterceptors, transportOf } from '../nest-metadata.js';
import { type Incoming, incomingOf } from './incoming.js';
import type { FindRequest } from './ticket.js';
import { forTransport } from './transport-error.js';

/** An interceptor cannot add an argument. But ours is the innermost, so Nest calls the handler in its async context. */
const intercepted = new AsyncLocalStorage<{ policies: readonly Policy[]; incoming: Incoming } | undefined>();

/**
 * Adds what only the transport knows: it sends `Retry-After`, and gives RPC, WebSocket and GraphQL callers the error's
 * `code`. Decorated methods need none; on a handler that only calls locked services, bind it with `@UseInterceptors`.
 * It never holds a lock: it runs before the pipes, and an outer interceptor can end it while the method still runs.
 */
@Injectable()
export class LockInterceptor implements NestInterceptor {
  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const incoming = incomingOf(context);
    const policies = policiesOf(context.getHandler());
    const result =
      policies.length > 0 && incoming.request
        ? intercepted.run({ policies, incoming }, () => next.handle())
        : next.handle();
    const { http } = incoming;
    if (http) return result.pipe(tap({ error: (error) => http.refuse(error) }));
    return result.pipe(catchError((error) => throwError(() => forTransport(error, context))));
  }
}

export function isLockInterceptor(interceptor: unknown): boolean {
  return interceptor === LockInterceptor || interceptor instanceof LockInterceptor;
}

/** Gives the interceptor to any handler but a plain HTTP route. A resolver's request comes through it. */
export function interceptorEntry(handler: object): FindRequest {
  const others = interceptorsOf(handler).filter((each) => !isLockInterceptor(each));
  setInterceptors(handler, [...others, new LockInterceptor()]);
  if (!transportOf(handler)) return (args, proceed) => proceed({ args });
  const [policy] = policiesOf(handler);
  return (args, proceed) => {
    const given = intercepted.getStore();
    if (!given?.policies.includes(policy)) return proceed({ args, incoming: {} });
    // A call that the method makes is not the request's, and work that outlives it must not keep the request.
    return intercepted.run(undefined, proceed, { args, incoming: given.incoming });
  };
}

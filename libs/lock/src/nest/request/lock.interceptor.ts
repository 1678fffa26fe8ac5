import { type CallHandler, type ExecutionContext, Injectable, type NestInterceptor } from '@nestjs/common';
import { catchError, type Observable, tap, throwError } from 'rxjs';
import { passToHandler } from './delivery.js';
import { incomingOf } from './incoming.js';
import { methodRules } from '../decorators/rules.js';
import { forTransport } from './transport-error.js';

/**
 * Adds what only the transport knows: it cancels the wait when an HTTP client leaves, sends `Retry-After`, and
 * gives RPC, WebSocket and GraphQL callers the error's `code`. Decorated methods need none; on a handler that only
 * calls locked services, bind it with `@UseInterceptors`. It never holds a lock: it runs before the pipes, and
 * an outer interceptor can end it while the method is still running.
 */
@Injectable()
export class LockInterceptor implements NestInterceptor {
  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const incoming = incomingOf(context);
    const rules = methodRules(context.getHandler());
    const result =
      rules.length > 0 ? passToHandler(context.getHandler(), incoming, () => next.handle()) : next.handle();
    const { http } = incoming;
    if (!http) return result.pipe(catchError((error) => throwError(() => forTransport(error, context))));
    return rules.length > 0 ? result : result.pipe(tap({ error: (error) => http.setRetryAfter(error) }));
  }
}

export function isLockInterceptor(interceptor: unknown): boolean {
  return interceptor === LockInterceptor || interceptor instanceof LockInterceptor;
}

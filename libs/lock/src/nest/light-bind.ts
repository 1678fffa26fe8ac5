import { AsyncResource } from 'node:async_hooks';
import type { CallHandler } from '@nestjs/common';
import { Observable } from 'rxjs';

type Bind = typeof AsyncResource.bind;

let usual: Bind;

/** Puts Node's own back first, so that it serves one call only. */
const lightBind = ((...all: Parameters<Bind>) => {
  Reflect.set(AsyncResource, 'bind', usual);
  const [callback] = all;
  if (all.length > 1 || callback.length > 0) return AsyncResource.bind(...all);
  const resource = new AsyncResource(callback.name || 'bound-anonymous-fn');
  return function (this: unknown, ...args: unknown[]): unknown {
    return resource.runInAsyncScope(callback, this, ...args);
  };
}) as Bind;

function lightly<T>(step: () => T): T {
  if (AsyncResource.bind !== lightBind) usual = AsyncResource.bind;
  Reflect.set(AsyncResource, 'bind', lightBind);
  try {
    return step();
  } finally {
    Reflect.set(AsyncResource, 'bind', usual);
  }
}

/**
 * `next.handle()`, for less. Nest calls `AsyncResource.bind` there and again on subscription, and Node then builds
 * accessors for a deprecated property, which costs more than the whole lock. Those two calls, which are
 * synchronous, get a `bind` that keeps the context in the same way and leaves that property out.
 */
export function proceed(next: CallHandler): Observable<unknown> {
  const rest = lightly(() => next.handle());
  return new Observable((subscriber) => lightly(() => rest.subscribe(subscriber)));
}

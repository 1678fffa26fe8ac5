// At start-up, puts a receiver (see delivery.ts) at the very top of each decorated route and resolver, above other
// people's decorators. That is the last place at which it is certain which request a call belongs to.
import type { CanActivate, ExecutionContext } from '@nestjs/common';
import { MetadataScanner } from '@nestjs/core';
import { passOn, receiver } from './delivery.js';
import { incomingOf, isRoute } from './incoming.js';
import { isLockInterceptor, LockInterceptor } from './lock.interceptor.js';
import {
  addRequestArgument,
  interceptorsOf,
  isOnlyHttpRoute,
  keepOwnArguments,
  setInterceptors,
  transportOf,
} from '../nest-metadata.js';
import { classRules, type Method, methodRules, restoreRules } from '../decorators/rules.js';
import { install } from '../decorators/stand-in.js';

const CONTEXT = Symbol('nestjs-locked.context');

type Noted = { [CONTEXT]?: ExecutionContext } | undefined;

/** Leads from a request to its response, as Fastify's own request does not. */
export const noteContext: CanActivate = {
  canActivate(context) {
    const rules = methodRules(context.getHandler());
    if (rules.length === 0 || !isRoute(context)) return true;
    Object.defineProperty(context.getArgByIndex(0), CONTEXT, { value: context, configurable: true });
    for (const rule of rules) rule.watchRequest?.(incomingOf(context).http!.raw.req);
    return true;
  },
};

/**
 * Any interceptor costs a request more than its lock does. An HTTP route needs ours only to bring the request,
 * so it gets the request from Nest as one more argument instead, which no pipe sees.
 * Call it when every decorator has been applied, and before Nest reads the routes.
 */
export function bypassInterceptor(prototype: object): void {
  for (const name of ownMethods(prototype)) {
    keepOwnArguments(prototype, name);
    const handler = Reflect.get(prototype, name) as Method;
    const rule = methodRules(handler).at(0);
    const interceptors = interceptorsOf(handler);
    if (!rule || !isOnlyHttpRoute(handler) || !interceptors.some(isLockInterceptor)) continue;

    const { index, declared } = addRequestArgument(prototype, name);
    const route = receiver(({ instance, args, incoming = {} }) => {
      const context = (args[index] as Noted)?.[CONTEXT];
      // A call by hand may have another route's request in that place.
      return context && methodRules(context.getHandler()).includes(rule)
        ? passOn(handler, { instance, args: args.slice(0, declared), incoming: incomingOf(context) })
        : passOn(handler, { instance, args, incoming });
    });
    install(prototype, name, route);
    setInterceptors(
      route,
      interceptors.filter((each) => !isLockInterceptor(each)),
    );
  }
}

/** Puts a receiver on top of the handlers that keep the interceptor. */
export function meetInterceptors(prototype: object): void {
  for (const name of ownMethods(prototype))
    methodRules(Reflect.get(prototype, name)).at(0)?.meetInterceptor(prototype, name);
}

/** Gives a route or resolver back what a decorator that keeps no metadata has taken from it. */
export function restoreHandlers(prototype: object): void {
  for (const name of ownMethods(prototype)) {
    const handler = Reflect.get(prototype, name) as Method;
    if (transportOf(handler) && restoreRules(prototype, name, handler))
      setInterceptors(handler, [...interceptorsOf(handler), new LockInterceptor()]);
  }
}

/** A prototype and those that it extends, as far as they have our decorators. */
export function decoratedChain(prototype: unknown): object[] {
  const own = prototype as object | null | undefined;
  return own && classRules(own).length > 0 ? [own, ...decoratedChain(Object.getPrototypeOf(own))] : [];
}

function ownMethods(prototype: object): string[] {
  return new MetadataScanner().getAllMethodNames(prototype).filter((name) => Object.hasOwn(prototype, name));
}

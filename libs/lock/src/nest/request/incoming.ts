// What the transport knows of a call.
import type { IncomingHttpHeaders } from 'node:http';
import type { ExecutionContext } from '@nestjs/common';
import type { Tally } from '../limits/tally.js';
import { type FrameworkResponse, HttpCall } from './http-call.js';
import { requestMethod } from '../nest-metadata.js';
import { withUpgradeRequest } from './upgrade-request.js';

/** What the requests of Express and Fastify have in common. */
export interface FrameworkRequest {
  readonly method?: string;
  readonly url?: string;
  readonly originalUrl?: string;
  readonly headers?: IncomingHttpHeaders;
  readonly ip?: string;
  readonly socket?: { readonly destroyed: boolean };
  readonly user?: unknown;
  readonly params?: unknown;
  readonly query?: unknown;
  readonly body?: unknown;
  readonly file?: unknown;
  readonly files?: unknown;
}

/** It is empty for a call by hand, and for a message. */
export interface Incoming {
  readonly request?: FrameworkRequest;
  readonly http?: HttpCall;
  /** The name or alias under which a GraphQL client has asked for the resolver's field. */
  readonly alias?: string;
  /** What the request has counted on its way to the method, beginning with the limits that count before the guards. */
  readonly counted?: Tally[];
}

/** The guard and the interceptor may come from different builds of this package. */
const COUNTED = Symbol.for('nestjs-locked.counted');

/** Other packages call their handlers as 'http' too, with any arguments. */
export function isRoute(context: ExecutionContext): boolean {
  return context.getType() === 'http' && requestMethod(context.getHandler()) !== undefined;
}

export function incomingOf(context: ExecutionContext): Incoming {
  if (isRoute(context)) return incomingOfRoute(context);
  if (context.getType<string>() !== 'graphql') return {};
  // Nest's GraphQL drivers put `req` in every context, also in one that the application makes.
  const request = context.getArgByIndex<{ req?: object } | undefined>(2)?.req;
  const alias = context.getArgByIndex<{ path?: { key: string } } | undefined>(3)?.path?.key;
  return { request: request && withUpgradeRequest(request), alias, counted: carrierOf(context)?.[COUNTED] };
}

export function incomingOfRoute(context: ExecutionContext): Incoming & { http: HttpCall } {
  const [request, response] = context.getArgs<[FrameworkRequest, FrameworkResponse]>();
  return { request, http: new HttpCall(response), counted: carrierOf(context)?.[COUNTED] };
}

export function noteCounted(context: ExecutionContext, counted: Incoming['counted']): void {
  Object.defineProperty(carrierOf(context), COUNTED, { value: counted, configurable: true });
}

/** An object that is this call's alone. One GraphQL request can call many resolvers, each with its own `info`. */
function carrierOf(context: ExecutionContext): { [COUNTED]?: Incoming['counted'] } | undefined {
  return context.getArgByIndex(context.getType() === 'http' ? 0 : 3);
}

// The one place that knows the names under which Nest and its packages keep their metadata. They export none of them.
import type { RequestMethod } from '@nestjs/common';

const KEYS = {
  routeArguments: '__routeArguments__',
  requestMethod: 'method',
  httpCode: '__httpCode__',
  resolver: 'graphql:resolver_type',
  fieldResolver: 'graphql:resolve_property',
  graphqlType: 'graphql:class_type',
  guards: '__guards__',
  interceptors: '__interceptors__',
  queueProcessor: 'bullmq:processor_metadata',
  eventStream: '__sse__',
  template: '__renderTemplate__',
  messagePattern: 'microservices:pattern',
  messageKind: 'microservices:handler_type',
  eventListener: 'EVENT_LISTENER_METADATA',
  cqrsEvents: '__eventsHandler__',
  gateway: 'websockets:is_gateway',
  socketMessage: 'websockets:message_mapping',
  cron: 'SCHEDULE_CRON_OPTIONS',
  interval: 'SCHEDULE_INTERVAL_OPTIONS',
  scheduleType: 'SCHEDULER_TYPE',
  scheduleName: 'SCHEDULER_NAME',
  apiResponses: 'swagger/apiResponse',
  apiParameters: 'swagger/apiParameters',
  passthrough: '__responsePassthrough__',
};

const EVENT_PATTERN = 2;
const MOVED_TO = 'nestjs-locked:schedule-moved-to';

/** Nest's numbers for the kinds of argument. A message's payload has the same as a body. */
const SOURCES: Record<string, ArgumentSource> = { 3: 'body', 4: 'query', 5: 'param' };

/** Other transports give these numbers other meanings. */
const HTTP_SOURCES: Record<string, ArgumentSource> = { ...SOURCES, 0: 'request', 6: 'header', 11: 'ip' };

/** Marks the argument that `addRequestArgument` adds. */
const ADDED = 'nestjs-locked:added';

/** `'other'` is any other decorator of Nest's, and `'custom'` is the application's own. */
export type ArgumentSource = 'body' | 'query' | 'param' | 'header' | 'ip' | 'request' | 'other' | 'custom';

export interface RouteArgument {
  source: ArgumentSource;
  index: number;
  /** What the decorator was given, such as the name in `@Param('id')`. */
  data?: unknown;
}

/** A method, and the function with all of its decorators applied. */
interface Declared {
  readonly prototype: object;
  readonly name: string | symbol;
  readonly handler: object;
}

/** What `@Cron` was given. */
export interface CronOptions {
  name?: string;
}

function read<T>(key: keyof typeof KEYS, handler: object): T | undefined {
  return Reflect.getMetadata(KEYS[key], handler) as T | undefined;
}

/** By Nest's key for each, which is its kind, a colon and its position. */
function declaredArguments(prototype: object, name: string | symbol): [string, RouteArgument][] {
  const all = Reflect.getMetadata(KEYS.routeArguments, prototype.constructor, name) as
    Record<string, RouteArgument> | undefined;
  return Object.entries(all ?? {}).filter(([, { data }]) => data !== ADDED);
}

export function routeArguments({ prototype, name, handler }: Declared): RouteArgument[] {
  const sources = transportOf(handler) === 'http' ? HTTP_SOURCES : SOURCES;
  const declared = declaredArguments(prototype, name).map(([key, { index, data }]): RouteArgument => {
    const [kind] = key.split(':');
    return { source: sources[kind] ?? (/^\d+$/.test(kind) ? 'other' : 'custom'), index, data };
  });
  if (declared.length > 0) return declared;
  // Where no parameter has a decorator, Nest passes a message's payload by position.
  if (read('messagePattern', handler)) return [{ source: 'body', index: 0 }];
  return read('socketMessage', handler) ? [{ source: 'body', index: 1 }] : [];
}

/** Has Nest pass the request after a route's own parameters. `declared` is how many arguments it passed before. */
export function addRequestArgument(
  prototype: object,
  name: string | symbol,
): { index: number; declared: number } {
  const own = declaredArguments(prototype, name);
  const declared = Math.max(0, ...own.map(([, { index }]) => index + 1));
  const types = Reflect.getMetadata('design:paramtypes', prototype, name) as unknown[] | undefined;
  const index = Math.max(declared, types?.length ?? 0);
  const all = { ...Object.fromEntries(own), [`0:${index}`]: { index, data: ADDED, pipes: [] } };
  Reflect.defineMetadata(KEYS.routeArguments, all, prototype.constructor, name);
  return { index, declared };
}

/** An override with no parameter decorators inherits those of its base, but must not inherit the added argument. */
export function keepOwnArguments(prototype: object, name: string): void {
  const type = prototype.constructor;
  const overrides = name in (Object.getPrototypeOf(prototype) as object);
  if (!overrides || Reflect.hasOwnMetadata(KEYS.routeArguments, type, name)) return;
  Reflect.defineMetadata(
    KEYS.routeArguments,
    Object.fromEntries(declaredArguments(prototype, name)),
    type,
    name,
  );
}

export function isOnlyHttpRoute(handler: object): boolean {
  const others = ['resolver', 'fieldResolver', 'messagePattern', 'socketMessage'] as const;
  return requestMethod(handler) !== undefined && !others.some((key) => read(key, handler));
}

export function interceptorsOf(handler: object): unknown[] {
  return read('interceptors', handler) ?? [];
}

export function setInterceptors(handler: object, interceptors: unknown[]): void {
  Reflect.defineMetadata(KEYS.interceptors, interceptors, handler);
}

/** How requests reach the handler, if they do. */
export function transportOf(handler: object): 'http' | 'graphql' | undefined {
  if (requestMethod(handler) !== undefined) return 'http';
  return read('resolver', handler) || read('fieldResolver', handler) ? 'graphql' : undefined;
}

/** It has `@Res()` or `@Next()`, and so may set its own status and headers. */
export function takesResponse(prototype: object, name: string | symbol): boolean {
  return declaredArguments(prototype, name).some(([key]) => /^[12]:/.test(key));
}

/** It takes the response without `passthrough`, so Nest sends nothing for it. */
export function answersItself(prototype: object, name: string | symbol): boolean {
  return (
    takesResponse(prototype, name) && !Reflect.getMetadata(KEYS.passthrough, prototype.constructor, name)
  );
}

/** The position of the `@Next()` parameter. */
export function nextIndex(prototype: object, name: string | symbol): number | undefined {
  return declaredArguments(prototype, name).find(([key]) => key.startsWith('2:'))?.[1].index;
}

export function requestMethod(handler: object): RequestMethod | undefined {
  return read('requestMethod', handler);
}

export function httpCode(handler: object): number | undefined {
  return read('httpCode', handler);
}

export function rendersTemplate(handler: object): boolean {
  return Boolean(read('template', handler));
}

export function isEventStream(handler: object): boolean {
  return Boolean(read('eventStream', handler));
}

/** `target` is a handler or a class. */
export function hasGuards(target: object): boolean {
  return (read<unknown[]>('guards', target) ?? []).length > 0;
}

export function isQueueProcessor(type: object): boolean {
  return read('queueProcessor', type) !== undefined;
}

/** It has `@OnEvent` or `@EventPattern`. */
export function handlesEvents(handler: object): boolean {
  return hasOnEvent(handler) || read('messageKind', handler) === EVENT_PATTERN;
}

export function hasOnEvent(handler: object): boolean {
  return read('eventListener', handler) !== undefined;
}

/** It has `@EventsHandler` from @nestjs/cqrs. */
export function isEventsHandler(type: object): boolean {
  return read('cqrsEvents', type) !== undefined;
}

/** It handles a microservice's or a WebSocket's messages, and so may answer with several values. */
export function handlesMessages(handler: object): boolean {
  return Boolean(read('messagePattern', handler) ?? read('socketMessage', handler));
}

export function isGraphqlType(type: object): boolean {
  return read('graphqlType', type) !== undefined;
}

export function isGateway(type: object): boolean {
  return Boolean(read('gateway', type));
}

export function cronOptions(handler: object): CronOptions | undefined {
  return read('cron', handler);
}

export function intervalPeriod(handler: object): number | undefined {
  return read<{ timeout: number }>('interval', handler)?.timeout;
}

/** Has the scheduler call `to` instead. A cron job that has no name gets a new one each time that it is scheduled. */
export function moveSchedule(from: object, to: object, newName: () => string): void {
  for (const key of ['scheduleType', 'scheduleName', 'interval'] as const)
    Reflect.defineMetadata(KEYS[key], read(key, from) ?? read(key, scheduleMovedTo(from) ?? {}), to);
  Reflect.defineMetadata(MOVED_TO, to, from);
  Reflect.deleteMetadata(KEYS.scheduleType, from);
  const cron = cronOptions(from);
  const named = cron && {
    ...cron,
    get name() {
      return cron.name || newName();
    },
  };
  Reflect.defineMetadata(KEYS.cron, named, to);
}

/** A function that wraps the handler and copies its metadata gives the same answer. */
export function scheduleMovedTo(handler: object): object | undefined {
  return Reflect.getMetadata(MOVED_TO, handler) as object | undefined;
}

export function apiResponses(handler: object): object | undefined {
  return read('apiResponses', handler);
}

export function apiParameters(handler: object): { name?: string; in?: string }[] {
  return read('apiParameters', handler) ?? [];
}

export function setApiParameters(handler: object, parameters: object[]): void {
  Reflect.defineMetadata(KEYS.apiParameters, parameters, handler);
}

export function setApiResponses(handler: object, responses: object): void {
  Reflect.defineMetadata(KEYS.apiResponses, responses, handler);
}

import { BadRequestException, UnauthorizedException } from '@nestjs/common';
import { clientAddress } from './client-address.js';
import { filterOf } from './filters.js';
import type { FrameworkRequest } from '../request/incoming.js';
import { type RouteArgument, transportOf } from '../nest-metadata.js';
import type { DecoratedMethod } from '../decorators/policy.js';
import { REQUEST_HIDDEN } from '../request/ticket.js';

/**
 * What a value is read from. `'user'` is whatever says whose call it is. A position has the kind of its argument.
 * `'request'` is the whole request or a part not named here. `'other'` is any other argument, such as a custom one,
 * which may read anything.
 */
export type PlaceholderKind = 'user' | 'header' | 'ip' | 'body' | 'query' | 'param' | 'request' | 'other';

/** What a key is filled from. */
export interface KeyInput {
  readonly args: unknown[];
  readonly request: FrameworkRequest | undefined;
}

interface Reader {
  readonly kind: PlaceholderKind;
  /** What the client knows the value as, if the client sent it. */
  readonly field?: string;
  /** The name of the header that it reads, by whatever way. */
  readonly header?: string;
  read(input: KeyInput): unknown;
}

export interface Placeholder extends Reader {
  fill(input: KeyInput): string;
  /** The value is absent or blank. */
  isMissing(input: KeyInput): boolean;
}

/** The request cannot name its lock. */
export class BadKeyException extends BadRequestException {}

const REQUEST_KINDS = new Map<string | undefined, PlaceholderKind>([
  ['user', 'user'],
  ['headers', 'header'],
  ['ip', 'ip'],
  ['body', 'body'],
  ['query', 'query'],
  ['params', 'param'],
]);

/** `text` has its braces. */
export function placeholder(text: string, method: DecoratedMethod, routed: RouteArgument[]): Placeholder {
  const [first, ...path] = text
    .slice(1, -1)
    .split('|')[0]
    .split('.')
    .map((step) => step.trim());
  const head = first.toLowerCase();
  const readsRequest = (path.length > 0 ? ['user', 'request', 'header'] : ['user', 'ip']).includes(head);
  const reader = readsRequest
    ? requestReader(text, head, path, method)
    : argumentReader(head, path, method, routed);
  if (!reader || path.includes('')) {
    throw new TypeError(
      `nestjs-locked: the placeholder ${text} matches no argument. {param.x}, {query.x}, {body.x} and {payload.x} ` +
        'need a parameter with that decorator, and {0} or {0.x} counts parameters from 0. ' +
        '{user.x}, {request.x}, {header.x} and {ip} read the request',
    );
  }
  const { field, header, read } = reader;
  const filter = filterOf(text, header);
  return {
    ...reader,
    isMissing(input) {
      const value = read(input) ?? '';
      return typeof value === 'string' && value.trim() === '';
    },
    fill(input) {
      const value = read(input);
      const filled = usable(value) ? String(value) : undefined;
      if (filled?.isWellFormed()) return filter(filled);
      const fault = filled
        ? 'must be valid Unicode, with no lone surrogate'
        : 'must be a non-empty string or a number';
      throw field
        ? new BadKeyException(`${field} ${fault}`)
        : new TypeError(`nestjs-locked: ${text} in the key of ${method.label} ${fault}`);
    },
  };
}

export function kindOf(argument: RouteArgument | undefined, path: string[] = []): PlaceholderKind {
  const source = argument?.source ?? 'other';
  if (source === 'request' && path.length > 0) return REQUEST_KINDS.get(path[0]) ?? 'request';
  return source === 'custom' ? 'other' : source;
}

export function valueAt(start: unknown, path: string[]): unknown {
  return path.reduce((value, step) => (value as Record<string, unknown> | null | undefined)?.[step], start);
}

function requestReader(text: string, head: string, path: string[], method: DecoratedMethod): Reader {
  if (!transportOf(method.handler)) {
    throw new TypeError(
      `nestjs-locked: ${text} reads the request, so it works only on an HTTP route or a GraphQL resolver. ` +
        'Pass the value as an argument, and read it with {0} or {0.x}',
    );
  }
  const requestOf = ({ request }: KeyInput): FrameworkRequest => {
    if (request) return request;
    throw new TypeError(
      `nestjs-locked: ${text} in the key of ${method.label} reads the request, and this call has none. ` +
        `It was called by hand, or it is a field resolver and \`fieldResolverEnhancers\` lacks 'interceptors', or ${REQUEST_HIDDEN}`,
    );
  };
  if (head === 'ip') return { kind: 'ip', field: 'ip', read: (input) => addressOf(requestOf(input), method) };
  if (head === 'header') {
    const name = path.join('.').toLowerCase();
    const read = (input: KeyInput): unknown => requestOf(input).headers?.[name];
    return { kind: 'header', field: `header.${name}`, header: name, read };
  }
  const steps = head === 'user' ? ['user', ...path] : path;
  if ((REQUEST_KINDS.get(steps[0]) ?? 'user') !== 'user') {
    throw new TypeError(
      `nestjs-locked: ${text} is what the client sent, and {request.x} is for what a guard or middleware has set. ` +
        'Use {header.x}, {ip}, {body.x}, {query.x} or {param.x}',
    );
  }
  return {
    kind: 'user',
    read(input) {
      const caller = valueAt(requestOf(input), steps.slice(0, 1));
      if (caller || caller === 0) return valueAt(caller, steps.slice(1));
      throw new UnauthorizedException(`${steps.join('.')} is missing: nobody is signed in`);
    },
  };
}

function addressOf({ ip, socket }: FrameworkRequest, { label }: DecoratedMethod): string | undefined {
  // A client that has left has no address either, and that is no fault of the server's.
  if (ip !== undefined || socket?.destroyed) return clientAddress(ip);
  throw new TypeError(
    `nestjs-locked: {ip} in the key of ${label} has no address to read, as on a Unix socket. ` +
      "Have the proxy send X-Forwarded-For, and set Express's `trust proxy` or Fastify's `trustProxy`",
  );
}

function argumentReader(
  head: string,
  steps: string[],
  method: DecoratedMethod,
  routed: RouteArgument[],
): Reader | undefined {
  const found = locate(head, steps, method, routed);
  if (!found) return undefined;
  const { index, path } = found;
  const argument = routed.find((each) => each.index === index);
  const field = /^\d+$/.test(head) ? fieldName(argument, path, method) : [head, ...steps].join('.');
  const kind = kindOf(argument, path);
  const header = kind === 'header' ? (path.at(-1) ?? String(argument?.data)) : undefined;
  return { kind, field, header, read: ({ args }) => valueAt(args[index], path) };
}

/** A position means nothing to the client. */
function fieldName(
  argument: RouteArgument | undefined,
  path: string[],
  method: DecoratedMethod,
): string | undefined {
  if (!argument || argument.source === 'custom') return undefined;
  const { source, data } = argument;
  const steps = typeof data === 'string' ? [data, ...path] : path;
  if (source === 'other' || source === 'request') return steps.join('.') || 'A value in the request';
  return [transportOf(method.handler) === 'http' ? source : 'payload', ...steps].join('.');
}

function locate(
  head: string,
  path: string[],
  method: DecoratedMethod,
  routed: RouteArgument[],
): { index: number; path: string[] } | undefined {
  if (/^\d+$/.test(head)) {
    const types = Reflect.getMetadata('design:paramtypes', method.prototype, method.name) as
      unknown[] | undefined;
    return Number(head) < (types?.length ?? Infinity) ? { index: Number(head), path } : undefined;
  }
  const wanted = head === 'payload' ? 'body' : head;
  if (!['body', 'query', 'param'].includes(wanted)) return undefined;
  const candidates = routed.filter(({ source }) => source === wanted);
  const named = candidates.find(({ data }) => data !== undefined && data === path[0]);
  if (named) return { index: named.index, path: path.slice(1) };
  const whole = candidates.find(({ data }) => !data);
  return whole && { index: whole.index, path };
}

function usable(value: unknown): boolean {
  if (typeof value === 'string') return value.trim() !== '';
  return Number.isFinite(value) || typeof value === 'bigint' || typeof value === 'boolean';
}

import { BadRequestException } from '@nestjs/common';
import { keyFits, keyList, oneKey, refuse } from '../core/values.js';
import { metadataOf, type Site } from './metadata.js';

/** A key or template such as `'order:{param.id}'`, several of them, or a function of the method's arguments. */
export type KeySource<Args extends unknown[], Key = string | readonly string[]> =
  Key | ((...args: Args) => Key);

type Fill = (args: unknown[]) => string;

interface RouteArgument {
  type: string;
  index: number;
  data?: unknown;
}

/** Nest's numbers for the kinds of argument. A message's payload has the same as a body. */
const SOURCES: Record<string, string> = { body: '3', payload: '3', query: '4', param: '5' };

/** The request cannot name its lock. */
export class BadKeyException extends BadRequestException {}

/** Gives the function from a call's arguments to its keys. */
export function compileKeys(source: unknown, site: Site): (args: unknown[]) => string[] {
  if (typeof source === 'function') return (args) => keyList(source(...args));
  const fills = keyList(source).map((template) => compile(template, site));
  return fills.length === 1 ? (args) => [fills[0](args)] : (args) => keyList(fills.map((fill) => fill(args)));
}

export function compileKey(source: unknown, site: Site): Fill {
  return typeof source === 'function' ? (args) => oneKey(source(...args)) : compile(oneKey(source), site);
}

function compile(template: string, site: Site): Fill {
  const routed = routeArguments(site);
  const parts = template.split(/(\{\{|\}\}|\{[^{}]*\}|[{}])/).map((part): Fill => {
    if (part === '{{' || part === '}}') return () => part[0];
    if (part === '{' || part === '}')
      refuse('key', template, 'a template with paired braces; write {{ or }} for a brace');
    return part.startsWith('{') ? placeholder(part, site, routed) : () => part;
  });
  return (args) => {
    let key = '';
    for (const part of parts) key += part(args);
    if (routed.length > 0 && !keyFits(key)) throw new BadKeyException('A value in the request is too long');
    return oneKey(key);
  };
}

function routeArguments(site: Site): RouteArgument[] {
  const { prototype, name } = site;
  const all = (Reflect.getMetadata('__routeArguments__', prototype.constructor, name) ?? {}) as Record<
    string,
    RouteArgument
  >;
  const declared = Object.entries(all).map(([key, { index, data }]) => ({
    type: key.split(':')[0],
    index,
    data,
  }));
  if (declared.length > 0) return declared;
  // Where no parameter has a decorator, Nest passes a message's payload by position.
  if (metadataOf(site, 'microservices:pattern')) return [{ type: SOURCES.payload, index: 0 }];
  return metadataOf(site, 'websockets:message_mapping') ? [{ type: SOURCES.payload, index: 1 }] : [];
}

function placeholder(text: string, site: Site, routed: RouteArgument[]): Fill {
  const [head, ...rest] = text
    .slice(1, -1)
    .split('.')
    .map((step) => step.trim());
  const found = rest.includes('') ? undefined : locate(head.toLowerCase(), rest, site, routed);
  if (!found) {
    throw new TypeError(
      `nestjs-locked: the placeholder ${text} matches no argument. {param.x}, {query.x}, {body.x} and {payload.x} ` +
        'need a parameter with that decorator, and {0} or {0.x} counts parameters from 0',
    );
  }
  const { index, path } = found;
  const fromRequest = routed.some((argument) => argument.index === index && /^\d+$/.test(argument.type));
  return (args) => {
    let value = args[index];
    for (const step of path) value = (value as Record<string, unknown> | null | undefined)?.[step];
    if (usable(value)) return String(value);
    const fault = 'must be a non-empty string or a number';
    throw fromRequest
      ? new BadKeyException(`${[head, ...rest].join('.')} ${fault}`)
      : new TypeError(`nestjs-locked: ${text} in the key of ${site.label} ${fault}`);
  };
}

function locate(
  head: string,
  path: string[],
  site: Site,
  routed: RouteArgument[],
): { index: number; path: string[] } | undefined {
  if (/^\d+$/.test(head)) {
    const types = Reflect.getMetadata('design:paramtypes', site.prototype, site.name) as
      unknown[] | undefined;
    return Number(head) < (types?.length ?? Infinity) ? { index: Number(head), path } : undefined;
  }
  const candidates = routed.filter(({ type }) => type === SOURCES[head]);
  const named = candidates.find(({ data }) => data !== undefined && data === path[0]);
  if (named) return { index: named.index, path: path.slice(1) };
  const whole = candidates.find(({ data }) => !data);
  return whole && { index: whole.index, path };
}

function usable(value: unknown): boolean {
  if (typeof value === 'string') return value.trim() !== '';
  return Number.isFinite(value) || typeof value === 'bigint' || typeof value === 'boolean';
}

import { keyFits, keyList, oneKey, refuse } from '../../core/values.js';
import { recordKey } from '../../recipes/idempotent/record-key.js';
import { type RouteArgument, routeArguments, transportOf } from '../nest-metadata.js';
import {
  BadKeyException,
  type KeyInput,
  kindOf,
  placeholder,
  type Placeholder,
  type PlaceholderKind,
} from './placeholder.js';
import type { DecoratedMethod } from '../decorators/policy.js';

/** A key or template such as `'order:{param.id}'`, several of them, or a function of the method's arguments. */
export type KeySource<Args extends unknown[], Key = string | readonly string[]> =
  Key | ((...args: Args) => Key);

/** The source of one key, checked against its method. */
export interface KeyTemplate {
  /** What its placeholders read. For a function, what the parameters that it declares would give it. */
  readonly kinds: ReadonlySet<PlaceholderKind>;
  readonly placeholders: readonly Placeholder[];
  fill(input: KeyInput): string;
  /** The key, with a suffix by which different values differ even where they read the same once joined. */
  fillDistinct(input: KeyInput): string;
}

const PIECES = /(\{\{|\}\}|\{[^{}]*\}|[{}])/;

/** Gives the function from a call to its keys. */
export function compileKeys(source: unknown, method: DecoratedMethod): (input: KeyInput) => string[] {
  if (typeof source === 'function') {
    const checked = lengthCheck(method);
    return ({ args }) => keyList(checked(source(...args)));
  }
  const all = keyList(source).map((template) => compileKey(template, method));
  if (all.length === 1) return (input) => [all[0].fill(input)];
  return (input) => keyList(all.map(({ fill }) => fill(input)));
}

export function compileKey(source: unknown, method: DecoratedMethod): KeyTemplate {
  const routed = routeArguments(method);
  const checked = lengthCheck(method);
  if (typeof source === 'function') {
    const fill = ({ args }: KeyInput): string => oneKey(checked(source(...args)));
    const kinds = kindsOfParameters(source.length, routed);
    return { kinds: new Set(kinds), placeholders: [], fill, fillDistinct: fill };
  }
  const pieces = oneKey(source)
    .split(PIECES)
    .map((piece) => {
      if (piece === '{{' || piece === '}}') return piece[0];
      if (piece === '{' || piece === '}')
        refuse('key', source, 'a template with paired braces; write {{ or }} for a brace');
      return piece.startsWith('{') ? placeholder(piece, method, routed) : piece;
    });
  const placeholders = pieces.filter((piece) => typeof piece !== 'string');
  const kinds = new Set(placeholders.map(({ kind }) => kind));
  const parts = (input: KeyInput): string[] =>
    pieces.map((piece) => (typeof piece === 'string' ? piece : piece.fill(input)));
  const join = (all: string[]): string => oneKey(checked(all.join('')));
  return {
    kinds,
    placeholders,
    fill: (input) => join(parts(input)),
    fillDistinct: (input) => recordKey(parts(input), join),
  };
}

/** What a function of the method's arguments can read, if it declares this many. */
export function kindsOfParameters(declared: number, routed: RouteArgument[]): PlaceholderKind[] {
  return routed.filter(({ index }) => index < declared).map((argument) => kindOf(argument));
}

/** On a handler, a key that is too long is the client's doing. */
function lengthCheck(method: DecoratedMethod): (keys: unknown) => unknown {
  const handles = routeArguments(method).length > 0 || transportOf(method.handler);
  const tooLong = (key: unknown): boolean => typeof key === 'string' && !keyFits(key);
  return (keys) => {
    if (handles && (Array.isArray(keys) ? keys.some(tooLong) : tooLong(keys)))
      throw new BadKeyException('A value in the request is too long');
    return keys;
  };
}

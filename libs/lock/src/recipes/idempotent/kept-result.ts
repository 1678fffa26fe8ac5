// What is remembered of a result, and the text in which it is stored.
import { createHash } from 'node:crypto';
import { types } from 'node:util';
import { deserialize, serialize } from 'node:v8';
import { configure } from 'safe-stable-stringify';
import { describe } from '../../core/log.js';
import { shownFields } from './class-transformer.cjs';

export const RESULT_MAX_BYTES = 1024 * 1024;

/** The response to an HTTP request, as it was sent. */
export interface SentResponse {
  readonly status: number;
  readonly headers: Record<string, string>;
  readonly body: Buffer;
}

/** `unkept` says why there is nothing to give to a duplicate. */
export type KeptResult = { value: unknown } | { response: SentResponse } | { unkept: string };

export const TOO_LARGE = { unkept: 'it is larger than 1 MB' };
export const A_STREAM = { unkept: 'it is a stream' };
export const FAILED_LATER = { unkept: 'the first call failed after its method had returned' };
export const LOST_LOCK = {
  unkept: 'the first call lost its lock, so the code around it may have undone its work',
};

const stableJson = configure({ deterministic: true, bigint: true });

/** Never throws, since the work is done whatever becomes of its result. */
export function encodeResult(kept: KeptResult): string {
  try {
    const bytes = serialize('value' in kept ? { value: plain(kept.value, new Map()) } : kept);
    const size = 'response' in kept ? kept.response.body.length : bytes.length;
    return size > RESULT_MAX_BYTES ? encodeResult(TOO_LARGE) : bytes.toString('base64');
  } catch (error) {
    // The first line only, since the rest can be a function's source.
    return encodeResult({ unkept: describe(error).split('\n')[0].slice(0, 200) });
  }
}

export function decodeResult(body: string): KeptResult {
  try {
    return deserialize(Buffer.from(body, 'base64')) as KeptResult;
  } catch {
    return { unkept: 'it was stored in a form that this version of Node cannot read' };
  }
}

export function isAnyStream(value: unknown): boolean {
  const methods = ['pipe', 'getStream', 'getReader', 'subscribe', Symbol.asyncIterator];
  return methods.some(
    (name) => typeof (value as Record<string | symbol, unknown> | null)?.[name] === 'function',
  );
}

/** The same for equal values, whatever the order of their fields. */
export function fingerprintOf(value: unknown): string {
  if (value === undefined || value === false) return '-';
  const withContents = (_: string, part: unknown): unknown =>
    types.isMap(part) || types.isSet(part) ? [...part] : part;
  return digest(stableJson(value, withContents) ?? '');
}

export function digest(data: string | Buffer): string {
  return createHash('sha256').update(data).digest('base64url').slice(0, 22);
}

/** A copy has no class, so an instance first gives up what its class would hide from a caller. */
function plain(value: unknown, seen: Map<object, unknown>): unknown {
  if (typeof value !== 'object' || value === null) return value;
  if (
    types.isDate(value) ||
    types.isRegExp(value) ||
    types.isAnyArrayBuffer(value) ||
    ArrayBuffer.isView(value)
  ) {
    return value;
  }
  if (isAnyStream(value)) throw new Error(A_STREAM.unkept);
  if (seen.has(value)) return seen.get(value);
  const copyOf = (part: unknown): unknown => plain(part, seen);
  if (types.isMap(value)) return new Map([...value].map(([name, part]) => [copyOf(name), copyOf(part)]));
  if (types.isSet(value)) return new Set([...value].map(copyOf));

  const shown = isInstance(value) ? publicForm(value) : value;
  if (shown !== value && !isRecord(shown)) return copyOf(shown);
  const copy = Array.isArray(value) ? [] : {};
  seen.set(value, copy);
  for (const [name, part] of Object.entries(shown as object)) {
    if (typeof part === 'function') continue;
    // Not assigned, since a field can be called __proto__.
    Object.defineProperty(copy, name, {
      value: copyOf(part),
      enumerable: true,
      writable: true,
      configurable: true,
    });
  }
  return copy;
}

function isRecord(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === '[object Object]';
}

function isInstance(value: object): boolean {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return !Array.isArray(value) && prototype !== null && Object.getPrototypeOf(prototype) !== null;
}

/** A class can hide things by its decorators and by `toJSON`, and either may be what the first caller saw. */
function publicForm(instance: object): unknown {
  const shown = shownFields(instance);
  if (!('toJSON' in instance) || typeof instance.toJSON !== 'function') return shown ?? instance;
  const json: unknown = instance.toJSON();
  if (!shown || !isRecord(json)) return json;
  const fields = Object.entries(json)
    .filter(([name]) => name in shown || !Object.hasOwn(instance, name))
    .map(([name, part]) => [
      name,
      name in shown && part === Reflect.get(instance, name) ? shown[name] : part,
    ]);
  return Object.fromEntries(fields);
}

// What a duplicate must repeat, and how that is stored beside a result.
import { createHash } from 'node:crypto';
import { types } from 'node:util';
import { configure } from 'safe-stable-stringify';
import { classNameOf, hasToJson, hidesState, isInstance, isObject } from './values/shapes.js';

export interface Fingerprint {
  /** A digest of the value's JSON. Release 0.2.0 compares only this. */
  readonly json: string;
  /** A digest of what JSON does not tell apart, and of where the request was sent. Empty if there is neither. */
  readonly exact: string;
}

/** A result's `fingerprint` field. */
export interface ResultHead extends Fingerprint {
  /** Of a body that the work read as a stream. */
  readonly summary: string;
  /** The HTTP status, or 0 for a value. It is here so that a listing need not read the body. Release 0.2.0 has none. */
  readonly status: number | undefined;
}

const stableJson = configure({ deterministic: true, bigint: true });

/** The same for equal values, whatever the order of their fields. Throws for a value that cannot be compared. */
export function fingerprintOf(value: unknown, target?: unknown): Fingerprint {
  const none = value === undefined || value === false;
  const exact =
    none && target === undefined ? '' : digest(JSON.stringify(exactForm([value, target ?? []], [])));
  return { json: none ? '-' : fingerprintOfJson(value).json, exact };
}

/** For what was parsed from a request's text, of which JSON loses nothing. */
export function fingerprintOfJson(value: unknown): Fingerprint {
  return { json: digest(stableJson(value, withContents) ?? ''), exact: '' };
}

function withContents(_: string, part: unknown): unknown {
  return types.isMap(part) || types.isSet(part) ? [...part] : part;
}

export function isRepeated(first: Fingerprint, duplicate: Fingerprint): boolean {
  return first.json === duplicate.json && (first.exact === duplicate.exact || first.exact === '');
}

export function digest(data: string | Buffer): string {
  return createHash('sha256').update(data).digest('base64url').slice(0, 22);
}

export function writeHead({ json, exact }: Fingerprint, summary: string, status: number): string {
  return [json, summary, exact, status].join('+');
}

export function readHead(text: string): ResultHead {
  const [json, summary = '', exact = '', status] = text.split('+');
  return { json, summary, exact, status: status === undefined ? undefined : Number(status) };
}

/** Names each value's kind, so that `1`, `1n` and `'1'` differ, as do a date and its text. */
function exactForm(value: unknown, parents: object[]): unknown[] {
  if (typeof value === 'function' || typeof value === 'symbol') refuseToCompare(`a ${typeof value}`);
  if (!isObject(value)) return [typeof value, String(value)];
  if (parents.includes(value)) refuseToCompare('a cycle');
  const inner = (part: unknown): unknown[] => exactForm(part, [...parents, value]);
  if (types.isDate(value)) return ['date', value.getTime()];
  if (types.isRegExp(value)) return ['regexp', String(value)];
  if (types.isAnyArrayBuffer(value)) return ['bytes', digest(Buffer.from(value))];
  if (ArrayBuffer.isView(value))
    return [classNameOf(value), digest(Buffer.from(value.buffer, value.byteOffset, value.byteLength))];
  if (types.isMap(value)) return ['map', Array.from(value, inner)];
  if (types.isSet(value)) return ['set', Array.from(value, inner)];
  if (Array.isArray(value)) return ['array', Array.from(value, inner)];
  if (hasToJson(value)) return ['json', inner(value.toJSON())];
  if (isInstance(value) && hidesState(value)) refuseToCompare(`an instance of ${classNameOf(value)}`);
  // As in JSON, a field that is `undefined` is one that is not there.
  const names = Object.keys(value).filter((name) => value[name] !== undefined);
  return ['object', names.sort().map((name) => [name, inner(value[name])])];
}

function refuseToCompare(what: string): never {
  throw new TypeError(
    `nestjs-locked: the fingerprint has ${what}, which cannot be compared. Give a \`fingerprint\` of plain data`,
  );
}

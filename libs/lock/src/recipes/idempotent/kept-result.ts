// What is remembered of a result, and the text in which it is stored.
import type { KeyObject } from 'node:crypto';
import { deserialize, serialize } from 'node:v8';
import { decrypt, encrypt } from './encryption.js';
import type { Classes } from './values/classes.js';
import { Copier, type Copy } from './values/copy.js';
import { NO_READERS, type Readers } from './values/readers.js';
import { restore } from './values/restore.js';
import { Uncopyable } from './values/shapes.js';

export const RESULT_MAX_BYTES = 1024 * 1024;

/** The response to an HTTP request, as it was sent. */
export interface SentResponse {
  readonly status: number;
  readonly headers: Record<string, string>;
  readonly body: Buffer;
}

/** `unkept` says why there is nothing to give to a duplicate. */
export type KeptResult =
  { value: unknown } | { error: unknown } | { response: SentResponse } | { unkept: string };

/** How one instance writes and reads results. The first key encrypts. */
export interface ResultFormat extends Classes {
  readonly keys: readonly KeyObject[];
}

export const TOO_LARGE = { unkept: 'it is larger than 1 MB' };
export const A_STREAM = { unkept: 'it is a stream' };
export const FAILED_LATER = { unkept: 'the first call failed after its method had returned' };
export const FAILED_AFTER_COMMIT = { unkept: 'the first call failed after its transaction had committed' };
export const SILENT_ROLLBACK = { unkept: 'a transaction of the first call was rolled back at its commit' };
export const SAVED_LATE = { unkept: 'Redis was out of reach for minutes after the first call' };
export const NO_STATUS = { unkept: '`keepIf` goes by the status, and no response came of the first call' };
export const LOST_LOCK = {
  unkept: 'the first call lost a lock, so its work may or may not have taken effect',
};

/** Release 0.2.0 reads `unkept` before anything else, and so answers 410 where it would misread the rest. */
const NEWER = 'it was stored by a later release';

/** The second byte is V8's format. Format 16 differs from 15 only for buffers of over 4 GB, and older Nodes refuse it. */
const V8_FORMAT = 15;

interface Stored extends Partial<Copy> {
  readonly unkept?: string;
  readonly response?: SentResponse;
  /** `value` was thrown. */
  readonly thrown?: boolean;
  readonly encrypted?: Buffer;
}

/** Never throws, since the work is done whatever becomes of its result. `fault` says why it could not be kept. */
export function encodeResult(
  kept: KeptResult,
  format: ResultFormat,
  record: string,
  readers = NO_READERS,
): { body: string; fault?: string } {
  try {
    const bytes = toBytes(storedForm(kept, format, readers));
    if (('response' in kept ? kept.response.body : bytes).length > RESULT_MAX_BYTES)
      throw new Uncopyable(TOO_LARGE.unkept);
    const [key] = format.keys;
    const sealed = key ? toBytes({ unkept: NEWER, encrypted: encrypt(bytes, key, record) }) : bytes;
    return { body: sealed.toString('base64') };
  } catch (error) {
    const fault = reasonOf(error, 'copying');
    return { body: toBytes({ unkept: fault }).toString('base64'), fault };
  }
}

export function decodeResult(body: string, format: ResultFormat, record: string): KeptResult {
  try {
    let stored = fromBytes(Buffer.from(body, 'base64'));
    if (stored.encrypted) {
      const bytes = decrypt(stored.encrypted, format.keys, record);
      if (!bytes) return { unkept: 'none of `encryptionKeys` decrypts it' };
      stored = fromBytes(bytes);
    }
    if (stored.response) return { response: stored.response };
    if (!('value' in stored)) return { unkept: stored.unkept ?? NEWER };
    const value = restore(stored as Copy, format);
    return stored.thrown ? { error: value } : { value };
  } catch (error) {
    return { unkept: reasonOf(error, 'reading') };
  }
}

function storedForm(kept: KeptResult, classes: Classes, readers: Readers): Stored {
  if ('response' in kept || 'unkept' in kept) return kept;
  const copier = new Copier(classes, readers);
  if ('error' in kept) return { ...copier.copy(kept.error), thrown: true, unkept: NEWER };
  const copy = copier.copy(kept.value);
  return copier.needsClasses ? { ...copy, unkept: NEWER } : copy;
}

/** Any other error's message may show the result, and the reason goes to logs and to Redis. */
function reasonOf(error: unknown, doing: string): string {
  if (error instanceof Uncopyable) return error.message;
  return `${doing} it threw ${(error as Error | undefined)?.name ?? 'an error'}`;
}

function toBytes(stored: Stored): Buffer {
  return withFormat(serialize(stored));
}

function fromBytes(bytes: Buffer): Stored {
  return deserialize(withFormat(bytes)) as Stored;
}

function withFormat(bytes: Buffer): Buffer {
  if (bytes[1] === V8_FORMAT + 1) bytes[1] = V8_FORMAT;
  return bytes;
}

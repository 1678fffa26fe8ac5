// Looking remembered results up, and clearing them.
import { inspected } from '../../core/listing.js';
import type { LockManager } from '../../core/lock-manager.js';
import { readHead } from './fingerprint.js';
import { decodeResult } from './kept-result.js';
import { spelledKey } from './record-key.js';
import { formatOf } from './terms.js';

/** A remembered result, without its body. */
export interface ListedResult {
  /** As its template spells it. */
  key: string;
  /** Milliseconds until it is forgotten. */
  expiresIn: number;
  /** Bytes in Redis. */
  size: number;
  /** Set for a route's response. */
  status?: number;
}

/** The record of each result that has been listed. Its key alone leads there only by a scan. */
const records = new WeakMap<ListedResult, string>();

export async function* listResults(manager: LockManager, prefix: string): AsyncIterable<ListedResult> {
  yield* inspected(manager.scan(prefix, manager.results()), async (record) =>
    spelledKey(record).startsWith(prefix) ? inspectResult(manager, record) : undefined,
  );
}

/** The results whose key is spelt just so. */
export async function* resultsOf(manager: LockManager, key: string): AsyncIterable<ListedResult> {
  for (const record of await recordsOf(manager, key)) {
    const result = await inspectResult(manager, record);
    if (result) yield result;
  }
}

export async function forgetResult(manager: LockManager, result: string | ListedResult): Promise<boolean> {
  const key = typeof result === 'string' ? result : result.key;
  const listed = typeof result === 'string' ? undefined : records.get(result);
  let found = false;
  for (const record of listed ? [listed] : await recordsOf(manager, key)) {
    // Not sent again, since a second try could meet the result of a new run.
    if (await manager.ask(key, (expiresAt) => manager.results().forget(record, expiresAt), { once: true }))
      found = true;
  }
  return found;
}

/** All at once, so that a scan that fails leaves nothing half forgotten. */
async function recordsOf(manager: LockManager, key: string): Promise<string[]> {
  const all = [key];
  for await (const record of manager.scan(`${key}#`, manager.results()))
    if (spelledKey(record) === key) all.push(record);
  return all;
}

async function inspectResult(manager: LockManager, record: string): Promise<ListedResult | undefined> {
  const found = await manager.ask(record, () => manager.results().inspect(record));
  if (!found) return undefined;
  const status = readHead(found.fingerprint).status ?? (await statusInBody(manager, record));
  const result = {
    key: spelledKey(record),
    expiresIn: found.expiresIn,
    size: found.size,
    ...(status && { status }),
  };
  records.set(result, record);
  return result;
}

/** Where release 0.2.0 has stored it. */
async function statusInBody(manager: LockManager, record: string): Promise<number | undefined> {
  const stored = await manager.ask(record, (expiresAt) => manager.results().read(record, false, expiresAt));
  const kept = stored && decodeResult(stored.body, formatOf(manager), record);
  return kept && 'response' in kept ? kept.response.status : undefined;
}

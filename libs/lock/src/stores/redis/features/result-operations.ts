// What is sent for a result, and the text in which Redis keeps it.
import type { StoredResult } from '../../../core/contract/result-store.js';
import { type Answer, answer } from '../../../core/contract/store.js';
import type { Operation, Outcome } from '../batching/operation.js';
import type { Names } from '../names.js';
import { RESULTS } from '../scripts/results.js';

export type Part = Omit<Operation, 'script' | 'key' | 'decode'>;

/** The start of a result's text, and the length of all of it. */
export type Beginning = [text: string, length: number];

export function resultOperation(names: Names, key: string, part: Part): Operation<Answer<Outcome>> {
  return { script: RESULTS, key: names.result(key), decode: answer, ...part };
}

export function runOf(text: string): string {
  return text.slice(0, text.indexOf(' '));
}

export function textOf({ id, fingerprint, body }: StoredResult): string {
  return `${id} ${fingerprint} ${body}`;
}

export function parse(text: string): StoredResult {
  const [id, fingerprint, body] = text.split(' ');
  return { id, fingerprint, body };
}

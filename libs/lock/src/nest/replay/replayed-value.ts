import type { Answer } from '../../recipes/idempotent/call.js';

/** A response has no value any more. Its body is the nearest thing, and is what interceptors see of a replay. */
export function valueOf(outcome: Answer<unknown>): unknown {
  if ('first' in outcome) return outcome.first;
  if ('value' in outcome.replay) return outcome.replay.value;
  const { status, headers, body } = outcome.replay.response;
  // As @Redirect() expects it.
  if (status >= 300 && status < 400 && headers.location) return { url: headers.location, statusCode: status };
  if (body.length === 0) return undefined;
  try {
    return /json/.test(headers['content-type'] ?? '') ? JSON.parse(body.toString()) : body.toString();
  } catch {
    return undefined;
  }
}

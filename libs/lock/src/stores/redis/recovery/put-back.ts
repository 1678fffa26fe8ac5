import { sleep } from '../../../core/time/clock.js';
import { RETRY_SOON } from '../../../core/time/time-limits.js';

/** Sends what a server has lost until it answers. Gives that answer, or nothing once it is no longer `wanted`. */
export async function putBack<T extends { readonly status: string }>(
  wanted: () => boolean,
  send: () => Promise<T>,
): Promise<T | undefined> {
  while (wanted()) {
    const reply = await send();
    if (reply.status !== 'unavailable') return reply;
    await sleep(RETRY_SOON);
  }
  return undefined;
}

/** `putBack` for the record with this name in Redis. It settles once the quiet period need not wait for that any more. */
export type PutRecordBack = (name: string, ...args: Parameters<typeof putBack>) => Promise<void>;

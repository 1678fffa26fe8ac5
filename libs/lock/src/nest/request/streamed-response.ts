// A route that streams its response does most of its work after its method has returned.
import { finished, Stream } from 'node:stream';
import { StreamableFile } from '@nestjs/common';
import { LockLostError } from '../../core/errors.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import type { HttpCall } from './http-call.js';

/** Keeps the lock until the response has ended, if the method has left it to a stream. */
export function holdWhileStreaming(
  lock: HeldLock,
  { raw }: HttpCall,
  value: unknown,
  ownResponse: boolean,
): void {
  if (!(ownResponse ? !raw.writableEnded : isStreamedBody(value))) return;
  const ended = new Promise<void>((resolve) => {
    const end = (cause?: Error | null): void => {
      for (const stopWatching of watches) stopWatching();
      // The signal stops whatever feeds the stream, before the next holder enters.
      if (cause) lock.interrupt(new LockLostError(lock.key, new Error('its client has left', { cause })));
      resolve();
    };
    const watches = [finished(raw, end)];
    // A pipelined response that waits behind another has no socket yet, and would never hear it close.
    if (!raw.socket)
      watches.push(finished(raw.req.socket, () => end(new Error('the connection has closed'))));
  });
  lock.outlast(ended);
}

function isStreamedBody(value: unknown): boolean {
  // A file that was made from a buffer has all of its bytes already.
  if (value instanceof StreamableFile) return value.getStream().readableLength !== value.options.length;
  // Fastify also sends Node's streams and the web's. It knows the web's by name, since `Response` would load `fetch`.
  const name = (value as { [Symbol.toStringTag]?: string } | null | undefined)?.[Symbol.toStringTag];
  return value instanceof Stream || name === 'ReadableStream' || name === 'Response';
}

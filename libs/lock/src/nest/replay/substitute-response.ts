import type { ServerResponse } from 'node:http';
import type { SentResponse } from '../../recipes/idempotent/kept-result.js';
import { BODY_HEADERS, headersIn } from './headers.js';

const SUBSTITUTED = Symbol.for('nestjs-locked.substituted');
const REPLACED = new Set([...BODY_HEADERS, 'content-length', 'transfer-encoding']);

export function isSubstituted(raw: ServerResponse): boolean {
  return SUBSTITUTED in raw;
}

/** Whatever is sent in answer to this request, the client gets `sent`. Interceptors still run to their end. */
export function substituteResponse(raw: ServerResponse, sent: SentResponse): void {
  const original = {
    writeHead: raw.writeHead,
    flushHeaders: raw.flushHeaders,
    write: raw.write,
    end: raw.end,
  };
  Object.assign(raw, {
    [SUBSTITUTED]: true,
    writeHead(...args: unknown[]) {
      for (const [name, value] of headersIn(args)) raw.setHeader(name, value);
      return raw;
    },
    flushHeaders: () => undefined,
    write: () => true,
    end(...args: unknown[]) {
      Object.assign(raw, original);
      // Middleware, as for CORS, has added to Vary for this request.
      const vary = raw.getHeader('vary');
      for (const name of raw.getHeaderNames()) if (REPLACED.has(name)) raw.removeHeader(name);
      for (const [name, value] of Object.entries(sent.headers)) raw.setHeader(name, value);
      if (vary)
        raw.setHeader('vary', [...new Set([sent.headers.vary, vary].join().match(/[^,\s]+/g))].join(', '));
      if (sent.status !== 204) raw.setHeader('content-length', sent.body.length);
      raw.statusCode = sent.status;
      return raw.end(sent.body, args.find((each) => typeof each === 'function') as () => void);
    },
  });
}

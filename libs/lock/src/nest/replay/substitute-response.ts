import type { ServerResponse } from 'node:http';
import type { SentResponse } from '../../recipes/idempotent/kept-result.js';
import { BODY_HEADERS, headersIn } from './headers.js';

/** Whatever is sent in answer to this request, the client gets `sent`. Interceptors still run to their end. */
export function substituteResponse(raw: ServerResponse, sent: SentResponse): void {
  const original = {
    writeHead: raw.writeHead,
    flushHeaders: raw.flushHeaders,
    write: raw.write,
    end: raw.end,
  };
  Object.assign(raw, {
    writeHead(...args: unknown[]) {
      for (const [name, value] of headersIn(args)) raw.setHeader(name, value);
      return raw;
    },
    flushHeaders: () => undefined,
    write: () => true,
    end(...args: unknown[]) {
      Object.assign(raw, original);
      for (const name of [...BODY_HEADERS, 'content-length', 'transfer-encoding']) raw.removeHeader(name);
      for (const [name, value] of Object.entries(sent.headers)) raw.setHeader(name, value);
      if (sent.status !== 204) raw.setHeader('content-length', sent.body.length);
      raw.statusCode = sent.status;
      return raw.end(sent.body, args.find((each) => typeof each === 'function') as () => void);
    },
  });
}

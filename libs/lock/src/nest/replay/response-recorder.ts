// A replay must have the bytes that were sent, after every interceptor and serializer. Only Node's response sees
// those, so this stands in for its methods during one request, as compression middleware does.
import type { ServerResponse } from 'node:http';
import * as zlib from 'node:zlib';
import { RESULT_MAX_BYTES, type SentResponse, TOO_LARGE } from '../../recipes/idempotent/kept-result.js';
import type { HttpCall } from '../request/http-call.js';
import { BODY_HEADERS, headersIn } from './headers.js';

const DECODERS = new Map([
  ['gzip', zlib.unzipSync],
  ['deflate', zlib.unzipSync],
  ['br', zlib.brotliDecompressSync],
  // From Node 22.15.
  ['zstd', Reflect.get(zlib, 'zstdDecompressSync') as typeof zlib.unzipSync | undefined],
]);

const SENDING_METHODS = [
  'setHeader',
  'setHeaders',
  'appendHeader',
  'removeHeader',
  'writeHead',
  'write',
  'end',
];

type Method = (...args: unknown[]) => unknown;
type Head = Omit<SentResponse, 'body'>;
export type Recording = { response: SentResponse } | typeof TOO_LARGE;

/** Keeps a copy of what is sent in answer to a request. */
export class ResponseRecorder {
  /** Settles when the response has been ended, also if its client has left. */
  readonly ended: Promise<Recording>;
  /** Whether it was the work that began to answer, rather than something around it. */
  sentByWork = false;
  private head: Head | undefined;
  private readonly chunks: Buffer[] = [];
  private size = 0;
  private contentLength = NaN;
  private held: Promise<unknown> | undefined;

  constructor(
    private readonly http: HttpCall,
    private readonly insideWork: () => boolean,
  ) {
    const { raw } = http;
    const [writeHead, write, end] = [raw.writeHead, raw.write, raw.end] as Method[];
    this.ended = new Promise((resolve) => {
      Object.assign(raw, {
        writeHead: (...args: unknown[]) => {
          this.noteHead(args);
          return writeHead.apply(raw, args);
        },
        write: (...args: unknown[]) => {
          this.add(args);
          // Fastify 4 writes the whole body and then ends, and the client needs no more than that write.
          if (!this.held || this.size !== this.contentLength) return write.apply(raw, args);
          this.held.then(() => write.apply(raw, args)).catch((error: Error) => raw.destroy(error));
          return true;
        },
        end: (...args: unknown[]) => {
          this.add(args);
          resolve(this.recording());
          if (!this.held) {
            end.apply(raw, args);
            if (raw.headersSent && !this.sentByWork) ignoreLateAnswer(raw);
            return raw;
          }
          // From here on, everyone must see a response that can no longer be changed.
          if (!raw.headersSent) raw.writeHead(raw.statusCode);
          this.held.then(() => end.apply(raw, args)).catch((error: Error) => raw.destroy(error));
          return raw;
        },
      });
    });
    if (raw.writableEnded) ignoreLateAnswer(raw);
  }

  /** The client gets the end of its response only after that. */
  holdUntil(time: Promise<unknown>): void {
    this.held = time;
  }

  private add([chunk, encoding]: unknown[]): void {
    this.noteHead([this.http.raw.statusCode]);
    if (typeof chunk !== 'string' && !ArrayBuffer.isView(chunk)) return;
    const bytes = Buffer.from(
      chunk as string,
      typeof encoding === 'string' ? (encoding as BufferEncoding) : undefined,
    );
    if ((this.size += bytes.length) <= RESULT_MAX_BYTES) this.chunks.push(bytes);
  }

  private noteHead(args: unknown[]): void {
    if (this.head) return;
    // Fastify keeps headers on its own reply.
    const response = this.http.response as Pick<ServerResponse, 'getHeader'>;
    const given = new Map(headersIn(args).map(([name, value]) => [name.toLowerCase(), value]));
    const headers: Head['headers'] = {};
    for (const name of BODY_HEADERS) {
      const value = given.get(name) ?? response.getHeader(name);
      if (value !== undefined) headers[name] = String(value);
    }
    this.contentLength = Number(given.get('content-length') ?? response.getHeader('content-length'));
    this.head = { status: Number(args[0]), headers };
    this.sentByWork = this.insideWork();
  }

  /** Fastify compresses before Node sees the body, in a way that the next client may not accept. */
  private recording(): Recording {
    if (this.size > RESULT_MAX_BYTES) return TOO_LARGE;
    const { status, headers } = this.head!;
    const response = { status, headers, body: Buffer.concat(this.chunks) };
    const decode = DECODERS.get(headers['content-encoding']);
    if (!decode) return { response };
    try {
      response.body = decode(response.body, { maxOutputLength: RESULT_MAX_BYTES });
      delete headers['content-encoding'];
      return { response };
    } catch (error) {
      return (error as { code?: string }).code === 'ERR_BUFFER_TOO_LARGE' ? TOO_LARGE : { response };
    }
  }
}

/** Something else has answered, such as a timeout. Work that threw at finding that out would be run again. */
function ignoreLateAnswer(raw: ServerResponse): void {
  const ignore = (...args: unknown[]): ServerResponse => {
    const done = args.at(-1);
    if (typeof done === 'function') process.nextTick(done);
    return raw;
  };
  Object.assign(raw, Object.fromEntries(SENDING_METHODS.map((name) => [name, ignore])));
}

import type { IncomingMessage } from 'node:http';
import { finished } from 'node:stream';
import type { StreamedInput } from '../../recipes/idempotent/call.js';
import { BodyDigest } from './body-digest.js';

const watched = new WeakMap<IncomingMessage, StreamedBody>();

/**
 * A body that is hashed while someone else reads it. If that is the handler, as with @fastify/multipart,
 * a duplicate must repeat as much as it read.
 */
export class StreamedBody implements StreamedInput {
  private readonly digest: BodyDigest;

  /** Starts to hash the body, unless someone has begun to read it. */
  static of(request: IncomingMessage): StreamedBody | undefined {
    const { headers, httpVersionMajor, readableDidRead, readableEnded } = request;
    const mayHaveBody =
      Number(headers['content-length']) || headers['transfer-encoding'] || httpVersionMajor > 1;
    if (!mayHaveBody || readableDidRead || readableEnded) return undefined;
    if (!watched.has(request)) watched.set(request, new StreamedBody(request));
    return watched.get(request);
  }

  /** The digest of a body that was hashed from its start to its end. */
  static digestOf(request: IncomingMessage): string | undefined {
    const digest = watched.get(request)?.digest;
    return digest?.whole ? digest.value() : undefined;
  }

  private constructor(private readonly request: IncomingMessage) {
    this.digest = new BodyDigest(/;\s*boundary="?([^";]+)/i.exec(request.headers['content-type'] ?? '')?.[1]);
    // Unlike `on`, this does not start the stream.
    request.prependListener('data', (chunk: Buffer | string) =>
      this.digest.add(typeof chunk === 'string' ? Buffer.from(chunk, request.readableEncoding!) : chunk),
    );
    request.prependListener('end', () => this.digest.end());
  }

  summary(): string | undefined {
    const { whole, length } = this.digest;
    return length === 0 ? undefined : `${whole ? 'all' : length}.${this.digest.value()}`;
  }

  async repeats(summary: string): Promise<boolean> {
    const { digest, request } = this;
    const [length, expected] = summary.split('.');
    digest.limit = Number(length) || Infinity;
    await new Promise<unknown>((resolve) => {
      finished(request, resolve);
      request.on('data', () => digest.length >= digest.limit && resolve(undefined)).resume();
    });
    return digest.value() === expected;
  }
}

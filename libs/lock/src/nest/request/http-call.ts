import type { ServerResponse } from 'node:http';
import { HttpException } from '@nestjs/common';
import type { Cancel, Cancellation } from '../../core/time/cancellation.js';
import { isRefusal } from '../../core/errors.js';
import type { RateLimitResult } from '../../core/contract/recipe-store.js';
import { HeldHead } from './event-stream.js';

/** Express's response, or Fastify's reply. */
export type FrameworkResponse = ServerResponse | { readonly raw: ServerResponse };

function clientLeft(): HttpException {
  return new HttpException('The client closed the request', 499);
}

/** The answering side of one HTTP request. */
export class HttpCall implements Cancellation {
  /** Node's own response. */
  readonly raw: ServerResponse;

  constructor(readonly response: FrameworkResponse) {
    this.raw = 'raw' in response ? response.raw : response;
  }

  private get headIsOut(): boolean {
    return this.raw.headersSent && !HeldHead.of(this.raw);
  }

  throwIfCancelled(): void {
    // An HTTP/2 response says it on its stream.
    const { destroyed, socket, stream } = this.raw as ServerResponse & {
      stream?: { destroyed: boolean };
    };
    if (destroyed || socket?.destroyed || stream?.destroyed) throw clientLeft();
  }

  watch(cancel: Cancel): () => void {
    const listener = (): void => cancel(clientLeft());
    this.raw.on('close', listener);
    return () => this.raw.off('close', listener);
  }

  /** Of several limits, the client is told of the one that refused it, or else of the one with the least left. */
  setRateHeaders(limit: number, { allowed, remaining, resetAfter }: RateLimitResult): void {
    const { raw } = this;
    if (this.headIsOut || (allowed && Number(raw.getHeader('X-RateLimit-Remaining')) < remaining)) return;
    raw.setHeader('X-RateLimit-Limit', limit);
    raw.setHeader('X-RateLimit-Remaining', remaining);
    raw.setHeader('X-RateLimit-Reset', Math.ceil(resetAfter / 1000));
  }

  /** The method starts. */
  admit(): void {
    HeldHead.of(this.raw)?.send();
  }

  /** The request ends in `error`, unless a decorator or an interceptor tries again. */
  refuse(error: unknown): void {
    if (isRefusal(error) && !this.headIsOut)
      this.raw.setHeader('Retry-After', Math.max(Math.ceil(error.retryAfter / 1000), 1));
    if (error instanceof HttpException) HeldHead.of(this.raw)?.refuse(error);
  }
}

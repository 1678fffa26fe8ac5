import type { ServerResponse } from 'node:http';
import { HttpException } from '@nestjs/common';
import type { Cancel, Cancellation } from '../core/cancellation.js';
import { type Frame, innermost } from '../core/chain.js';
import { LockBusyError, LockUnavailableError, RateLimitError } from '../core/errors.js';
import type { Rule } from './metadata.js';

function clientLeft(): HttpException {
  return new HttpException('The client closed the request', 499);
}

/** One HTTP request, on its way from the interceptor to the wrappers of its route. */
export class HttpCall implements Frame, Cancellation {
  parent = innermost();

  constructor(
    private rules: readonly Rule[],
    private readonly response: ServerResponse,
  ) {}

  /** Gives the request only to its route's own wrapper, once: a nested call must finish whatever the client does. */
  static claim(rule: Rule): HttpCall | undefined {
    for (let frame = innermost(); frame; frame = frame.parent) {
      if (!(frame instanceof HttpCall) || !frame.rules.includes(rule)) continue;
      frame.rules = frame.rules.filter((other) => other !== rule);
      return frame;
    }
    return undefined;
  }

  get live(): boolean {
    return this.rules.length > 0;
  }

  throwIfCancelled(): void {
    // An HTTP/2 response says it on its stream.
    const { destroyed, socket, stream } = this.response as ServerResponse & {
      stream?: { destroyed: boolean };
    };
    if (destroyed || socket?.destroyed || stream?.destroyed) throw clientLeft();
  }

  watch(cancel: Cancel): () => void {
    const listener = (): void => cancel(clientLeft());
    this.response.on('close', listener);
    return () => this.response.off('close', listener);
  }

  readonly rethrow = (error: unknown): never => {
    const retries =
      error instanceof LockBusyError ||
      error instanceof LockUnavailableError ||
      error instanceof RateLimitError;
    if (retries && !this.response.headersSent) {
      this.response.setHeader('Retry-After', Math.max(Math.ceil(error.retryAfter / 1000), 1));
    }
    throw error;
  };
}

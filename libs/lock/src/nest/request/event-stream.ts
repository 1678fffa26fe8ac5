// Behind an interceptor, Nest sends an event stream's 200 before the handler has run. A refusal could then only be an
// `error` event with no code. So the response's head is held back until the method starts.
import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { HttpException } from '@nestjs/common';

const HELD = Symbol.for('nestjs-locked.held-head');
const SENDING = ['writeHead', 'flushHeaders', 'write', 'end'] as const;

type Sending = (typeof SENDING)[number];

export class HeldHead {
  /** The error that the request ends in, unless its method starts after all. */
  private refusal: HttpException | undefined;
  private readonly original: Partial<ServerResponse>;
  private readonly calls: [Sending, unknown[]][] = [];

  static of(raw: ServerResponse): HeldHead | undefined {
    return Reflect.get(raw, HELD) as HeldHead | undefined;
  }

  static hold(raw: ServerResponse): void {
    Reflect.set(raw, HELD, new HeldHead(raw));
  }

  private constructor(private readonly raw: ServerResponse) {
    this.original = Object.fromEntries(SENDING.map((name) => [name, raw[name]]));
    for (const name of SENDING) Reflect.set(raw, name, (...args: unknown[]) => this.take(name, args));
    // Fastify sends an empty body for a route that has returned with no head sent, as Nest 10's does at once.
    Object.defineProperty(raw, 'headersSent', { get: () => this.calls.length > 0, configurable: true });
  }

  refuse(refusal: HttpException): void {
    this.refusal = refusal;
    // Nest has sent nothing yet, so the exception filters will answer.
    if (this.calls.length === 0) this.send();
  }

  send(): void {
    this.restore();
    for (const [name, args] of this.calls) this.call(name, args);
  }

  /** The head ends in a blank line. Anything else is an event, such as the error, or one from an interceptor. */
  private take(name: Sending, args: unknown[]): unknown {
    const isHead = name !== 'end' && (name !== 'write' || String(args[0]).trim() === '');
    if (isHead) {
      this.calls.push([name, args]);
    } else if (!this.refusal) {
      this.send();
      return this.call(name, args);
    } else if (name === 'end') {
      this.sendRefusal(this.refusal);
    }
    return name === 'write' || this.raw;
  }

  /** Nest takes its head for sent, and so calls no exception filter. Only that head has Fastify's headers. */
  private sendRefusal(refusal: HttpException): void {
    const headers = this.calls.find(([name]) => name === 'writeHead')?.[1][1] as
      OutgoingHttpHeaders | undefined;
    this.restore();
    this.raw.writeHead(refusal.getStatus(), { ...headers, 'Content-Type': 'application/json' });
    this.raw.end(JSON.stringify(refusal.getResponse()));
  }

  private restore(): void {
    Object.assign(this.raw, this.original);
    Reflect.deleteProperty(this.raw, 'headersSent');
    Reflect.deleteProperty(this.raw, HELD);
  }

  private call(name: Sending, args: unknown[]): unknown {
    return Reflect.apply(this.raw[name] as () => unknown, this.raw, args);
  }
}

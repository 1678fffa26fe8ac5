// Behind an interceptor, Nest sends an event stream's 200 before the handler has run. A refusal could then only be an
// `error` event with no code. So the response's head is held back until the method starts.
import type { ServerResponse } from 'node:http';
import type { HttpException } from '@nestjs/common';
import { substituteResponse } from '../replay/substitute-response.js';

const HELD = Symbol.for('nestjs-locked.held-head');
const SENDING = ['writeHead', 'flushHeaders', 'write', 'end'] as const;

type Sending = (typeof SENDING)[number];

class HeldHead {
  private readonly original: Partial<ServerResponse>;
  private readonly calls: [Sending, unknown[]][] = [];
  private refusal: HttpException | undefined;

  constructor(private readonly raw: ServerResponse) {
    this.original = Object.fromEntries(SENDING.map((name) => [name, raw[name]]));
    for (const name of SENDING) Reflect.set(raw, name, (...args: unknown[]) => this.hold(name, args));
  }

  refuse(refusal: HttpException): void {
    this.refusal = refusal;
    // Nest has sent nothing yet, so the exception filters will answer.
    if (this.calls.length === 0) this.send();
  }

  send(refusal?: HttpException): void {
    const { raw } = this;
    Object.assign(raw, this.original, { [HELD]: undefined });
    if (refusal) {
      const headers = { 'content-type': 'application/json; charset=utf-8' };
      const body = Buffer.from(JSON.stringify(refusal.getResponse()));
      substituteResponse(raw, { status: refusal.getStatus(), headers, body });
    }
    for (const [name, args] of this.calls.splice(0)) this.call(name, args);
  }

  /** The head ends in a blank line. Anything else is an event, such as the error, or one from an interceptor. */
  private hold(name: Sending, args: unknown[]): unknown {
    if (name === 'end' || (name === 'write' && String(args[0]).trim() !== '')) {
      this.send(this.refusal);
      return this.call(name, args);
    }
    this.calls.push([name, args]);
    return name === 'write' || this.raw;
  }

  private call(name: Sending, args: unknown[]): unknown {
    return Reflect.apply(this.raw[name] as () => unknown, this.raw, args);
  }
}

export function holdHead(raw: ServerResponse): void {
  Object.assign(raw, { [HELD]: new HeldHead(raw) });
}

export function heldHead(raw: ServerResponse): HeldHead | undefined {
  return Reflect.get(raw, HELD) as HeldHead | undefined;
}

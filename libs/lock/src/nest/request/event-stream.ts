// Behind an interceptor, Nest sends an event stream's 200 before the handler has run. A refusal could then only be an
// `error` event with no code. So the response's head is held back until the method starts.
import type { ServerResponse } from 'node:http';
import type { ExecutionContext, HttpException } from '@nestjs/common';

const HELD = Symbol.for('nestjs-locked.held-head');
const SENDING = ['writeHead', 'flushHeaders', 'write', 'end'] as const;

type Sending = (typeof SENDING)[number];
type Handler = (...args: unknown[]) => unknown;

/** Where Fastify and Express keep the function that Nest has given them for a route. */
interface Routed {
  readonly routeOptions?: { readonly handler: Handler };
  readonly route: { readonly stack: { readonly handle: Handler }[] };
}

class HeldHead {
  /** The error that the request ends in, unless its method starts after all. */
  refusal: HttpException | undefined;
  private readonly original: Partial<ServerResponse>;
  private readonly calls: [Sending, unknown[]][] = [];
  private passing: NodeJS.Immediate | undefined;

  constructor(
    private readonly raw: ServerResponse,
    private readonly context: ExecutionContext,
  ) {
    this.original = Object.fromEntries(SENDING.map((name) => [name, raw[name]]));
    for (const name of SENDING) Reflect.set(raw, name, (...args: unknown[]) => this.hold(name, args));
    // Fastify sends an empty body for a route that has returned with no head sent, as Nest 10's does at once.
    Object.defineProperty(raw, 'headersSent', { get: () => this.calls.length > 0, configurable: true });
  }

  refuse(refusal: HttpException): void {
    this.refusal = refusal;
    // Nest has sent nothing yet, so the exception filters will answer.
    if (this.calls.length === 0) this.send();
  }

  send(): void {
    // Without its refusal, the request's second entry would run the method again.
    if (this.passing) return;
    this.restore();
    Reflect.deleteProperty(this.raw, HELD);
    for (const [name, args] of this.calls.splice(0)) this.call(name, args);
  }

  /** The head ends in a blank line. Anything else is an event, such as the error, or one from an interceptor. */
  private hold(name: Sending, args: unknown[]): unknown {
    const isHead = name !== 'end' && (name !== 'write' || String(args[0]).trim() === '');
    if (!isHead && !this.refusal) {
      this.send();
      return this.call(name, args);
    }
    if (isHead) this.calls.push([name, args]);
    // Later, so that Nest and Fastify are done with the request first.
    if (name === 'end') this.passing ??= setImmediate(() => this.passToFilters());
    return name === 'write' || this.raw;
  }

  /**
   * Nest takes its head for sent, and so calls no exception filter. The request therefore enters its route once more,
   * where `holdHead` throws the refusal from the first of the guards.
   */
  private passToFilters(): void {
    this.restore();
    const args = this.context.getArgs<[Routed]>();
    const [request] = args;
    const handler = request.routeOptions?.handler ?? request.route.stack.at(-1)!.handle;
    void handler(...args);
  }

  private restore(): void {
    Object.assign(this.raw, this.original);
    Reflect.deleteProperty(this.raw, 'headersSent');
  }

  private call(name: Sending, args: unknown[]): unknown {
    return Reflect.apply(this.raw[name] as () => unknown, this.raw, args);
  }
}

/** Call it from a guard. */
export function holdHead(raw: ServerResponse, context: ExecutionContext): void {
  const refusal = heldHead(raw)?.refusal;
  if (refusal) throw refusal;
  Object.assign(raw, { [HELD]: new HeldHead(raw, context) });
}

export function heldHead(raw: ServerResponse): HeldHead | undefined {
  return Reflect.get(raw, HELD) as HeldHead | undefined;
}

// An idempotent call that a route received: its result is the response, and a replay sends that again.
import { orAfter } from '../../core/time/clock.js';
import type { HeldLock } from '../../core/holding/held-lock.js';
import { DEFAULT_WAIT } from '../../core/time/time-limits.js';
import type { Replay, Route } from '../../recipes/idempotent/call.js';
import type { Flight } from '../../recipes/idempotent/flight.js';
import { A_STREAM, FAILED_LATER, type KeptResult } from '../../recipes/idempotent/kept-result.js';
import { isAnyStream } from '../../recipes/idempotent/values/shapes.js';
import type { DecoratedMethod } from '../decorators/policy.js';
import { returnsOf } from '../decorators/return-value.js';
import { answersItself, nextIndex, rendersTemplate, takesResponse } from '../nest-metadata.js';
import type { HttpCall } from '../request/http-call.js';
import { type Recording, ResponseRecorder } from './response-recorder.js';
import { substituteResponse } from './substitute-response.js';

const NOT_SENT = { unkept: 'the response of the first run was not sent in full' };

/** How a route answers. */
interface RouteShape {
  /** It may set the status and headers, so its value alone is not its answer. */
  readonly takesResponse: boolean;
  /** It sends the response itself. */
  readonly ownResponse: boolean;
  /** The position of its `@Next()` parameter. */
  readonly nextAt: number | undefined;
  /** It returns an Observable, from which Nest unsubscribes when the client leaves. */
  readonly observable: boolean;
  /** It has `@Render()`. */
  readonly renders: boolean;
}

export function routeShape(method: DecoratedMethod): RouteShape {
  const { prototype, name } = method;
  return {
    takesResponse: takesResponse(prototype, name),
    ownResponse: answersItself(prototype, name),
    nextAt: nextIndex(prototype, name),
    observable: returnsOf(method) === 'stream',
    renders: rendersTemplate(method.handler),
  };
}

export class RecordedRoute implements Route<unknown> {
  passedError: unknown;
  private recorder!: ResponseRecorder;

  constructor(
    private readonly http: HttpCall,
    private readonly shape: RouteShape,
    private readonly args: unknown[],
  ) {}

  record(insideWork: () => boolean): void {
    this.recorder = new ResponseRecorder(this.http, insideWork);
    const { nextAt = -1 } = this.shape;
    const next = this.args[nextAt];
    if (typeof next !== 'function') return;
    const watched = (given?: unknown): unknown => {
      if (given !== 'route' && given !== 'router') this.passedError ||= given;
      return next(given);
    };
    this.args[nextAt] = watched;
  }

  /** Makes `replay` the answer to the request. What it gives must be awaited. */
  replay(replay: Replay): unknown {
    const { raw, response } = this.http;
    // The headers are out if an interceptor gave up.
    if (raw.headersSent) return undefined;
    raw.setHeader('Idempotent-Replayed', 'true');
    // Through the framework, so that Fastify's hooks add this request's own headers.
    const send = (): unknown => (response as unknown as { send(): unknown }).send();
    if ('response' in replay) {
      substituteResponse(raw, replay.response);
      // The template of @Render would fail on the stored body. Express calls it `render`, and Fastify `view`.
      if (this.shape.renders) Object.assign(response, { render: send, view: send });
    }
    return this.shape.ownResponse ? send() : undefined;
  }

  responseOf(value: unknown, lock: HeldLock, flight: Flight): ReturnType<Route<unknown>['responseOf']> {
    const { http, shape } = this;
    if (shape.ownResponse) return () => this.handlersOwnResponse();
    if (isAnyStream(value)) return async () => A_STREAM;
    // After a timeout, a second try or a loss, no response comes of this value. A replay sends it afresh.
    if (http.raw.headersSent || flight.abandoned || lock.loss || (shape.observable && http.raw.destroyed))
      return undefined;
    const { statusCode } = http.raw;
    this.holdUntilStored(flight);
    return async (succeeded) => {
      const sent = succeeded ? await this.recorded() : undefined;
      if (sent && isError(sent, statusCode)) return FAILED_LATER;
      return sent && fitsDuplicates(sent, http) ? sent : this.withoutResponse(value);
    };
  }

  withoutResponse(value: unknown): KeptResult {
    return this.shape.takesResponse ? NOT_SENT : { value };
  }

  responseOfError(flight: Flight): Promise<KeptResult | undefined> | undefined {
    if (this.http.raw.headersSent || flight.abandoned) return undefined;
    this.holdUntilStored(flight);
    // After a timeout, the response is that of the timeout.
    return Promise.race([this.recorded(), flight.whenAbandoned()]).then((sent) =>
      flight.timedOut ? undefined : sent,
    );
  }

  private async handlersOwnResponse(): Promise<KeptResult> {
    const sent = await this.recorded();
    if (!sent || !fitsDuplicates(sent, this.http)) return NOT_SENT;
    return !isError(sent) || this.recorder.sentByWork || this.passedError ? sent : NOT_SENT;
  }

  private holdUntilStored(flight: Flight): void {
    this.recorder.holdUntil(this.recorder.ended.then(() => flight.whenStored()));
  }

  private recorded(): Promise<Recording | undefined> {
    return orAfter(this.recorder.ended, DEFAULT_WAIT, undefined);
  }
}

/** `chosen` is a status that the handler set itself. */
function isError(sent: Recording, chosen?: number): boolean {
  return 'response' in sent && sent.response.status >= 400 && sent.response.status !== chosen;
}

/** Not if it lacks the body because of how this client asked. */
function fitsDuplicates(sent: Recording, { raw }: HttpCall): boolean {
  if (!('response' in sent)) return true;
  const { status } = sent.response;
  return raw.req.method !== 'HEAD' && status !== 206 && status !== 304;
}

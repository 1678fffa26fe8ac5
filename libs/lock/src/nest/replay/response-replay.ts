// An idempotent call that a route received: its result is the response, and a replay sends that again.
import { orAfter } from '../../core/clock.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { DEFAULT_WAIT } from '../../core/time-limits.js';
import type { IdempotentCall, Replay, Route } from '../../recipes/idempotent/call.js';
import type { Flight } from '../../recipes/idempotent/flight.js';
import { idempotent } from '../../recipes/idempotent/idempotent.js';
import { A_STREAM, FAILED_LATER, type KeptResult } from '../../recipes/idempotent/kept-result.js';
import { isAnyStream } from '../../recipes/idempotent/values/shapes.js';
import type { DecoratedMethod } from '../decorators/policy.js';
import { returnsOf } from '../decorators/return-value.js';
import { answersItself, nextIndex } from '../nest-metadata.js';
import type { HttpCall } from '../request/http-call.js';
import { valueOf } from './replayed-value.js';
import { type Recording, ResponseRecorder } from './response-recorder.js';
import { substituteResponse } from './substitute-response.js';

const NOT_SENT = { unkept: 'the response of the first run was not sent in full' };

/** How a route answers. */
interface RouteShape {
  /** It sends the response itself. */
  readonly ownResponse: boolean;
  /** The position of its `@Next()` parameter. */
  readonly nextAt: number | undefined;
  /** It returns an Observable, from which Nest unsubscribes when the client leaves. */
  readonly observable: boolean;
}

export function routeShape(method: DecoratedMethod): RouteShape {
  const { prototype, name } = method;
  const observable = returnsOf(method) === 'stream';
  return { ownResponse: answersItself(prototype, name), nextAt: nextIndex(prototype, name), observable };
}

/** Gives what the handler's wrapper returns to Nest. */
export async function answerRoute(
  manager: LockManager,
  call: IdempotentCall<unknown>,
  http: HttpCall,
  shape: RouteShape,
  args: unknown[],
): Promise<unknown> {
  const route = new RecordedRoute(http, shape, args);
  const work = (lock: HeldLock): Promise<unknown> => {
    route.record(() => manager.heldLocks().includes(lock));
    return call.work(lock);
  };
  const returned = shape.ownResponse ? undefined : call.returned;
  const answer = await idempotent(manager, { ...call, work, route, returned });
  // The headers are out if an interceptor gave up.
  if ('replay' in answer && !http.raw.headersSent)
    await prepareReplay(http, answer.replay, shape.ownResponse);
  return valueOf(answer);
}

class RecordedRoute implements Route<unknown> {
  private recorder!: ResponseRecorder;
  private passed: unknown;

  constructor(
    private readonly http: HttpCall,
    private readonly shape: RouteShape,
    private readonly args: unknown[],
  ) {}

  /** The work starts. */
  record(insideWork: () => boolean): void {
    this.recorder = new ResponseRecorder(this.http, insideWork);
    const { nextAt = -1 } = this.shape;
    const next = this.args[nextAt];
    if (typeof next !== 'function') return;
    this.args[nextAt] = (given?: unknown): unknown => {
      if (given !== 'route' && given !== 'router') this.passed ||= given;
      return next(given);
    };
  }

  passedError(): unknown {
    return this.passed;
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
      return sent && fitsDuplicates(sent, http) ? sent : { value };
    };
  }

  responseOfError(flight: Flight): Promise<KeptResult | undefined> | undefined {
    if (this.http.raw.headersSent || flight.abandoned) return undefined;
    this.holdUntilStored(flight);
    return Promise.race([this.recorded(), flight.whenAbandoned]);
  }

  private async handlersOwnResponse(): Promise<KeptResult> {
    const sent = await this.recorded();
    if (!sent || !fitsDuplicates(sent, this.http)) return NOT_SENT;
    return !isError(sent) || this.recorder.sentByWork || this.passed ? sent : NOT_SENT;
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

async function prepareReplay(http: HttpCall, replay: Replay, ownResponse: boolean): Promise<void> {
  http.raw.setHeader('Idempotent-Replayed', 'true');
  // Through the framework, so that Fastify's hooks add this request's own headers.
  const send = (): unknown => (http.response as unknown as { send(): unknown }).send();
  if ('response' in replay) {
    substituteResponse(http.raw, replay.response);
    // The template of @Render would fail on the stored body. Express calls it `render`, and Fastify `view`.
    Object.assign(http.response, { render: send, view: send });
  }
  if (ownResponse) await send();
}

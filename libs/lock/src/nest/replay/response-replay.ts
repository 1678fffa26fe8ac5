// An idempotent call that a route received: its result is the response, and a replay sends that again.
import { orAfter } from '../../core/clock.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { DEFAULT_WAIT } from '../../core/time-limits.js';
import type { AwaitResponse, IdempotentCall, Replay } from '../../recipes/idempotent/call.js';
import { idempotent } from '../../recipes/idempotent/idempotent.js';
import { A_STREAM, FAILED_LATER, isAnyStream } from '../../recipes/idempotent/kept-result.js';
import type { HttpCall } from '../request/http-call.js';
import { valueOf } from './replayed-value.js';
import { type Recording, ResponseRecorder } from './response-recorder.js';
import { substituteResponse } from './substitute-response.js';

const NOT_SENT = { unkept: 'the response of the first run was not sent in full' };

interface Handler {
  /** It sends the response itself. */
  readonly ownResponse: boolean;
  /** The error that it has passed to `next`, if any. */
  passedError(): unknown;
}

type Responder = NonNullable<IdempotentCall<unknown>['response']>;

/** Gives what the handler's wrapper returns to Nest. */
export async function answerRoute(
  manager: LockManager,
  call: IdempotentCall<unknown>,
  http: HttpCall,
  { ownResponse, passedError }: Handler,
): Promise<unknown> {
  const { raw } = http;
  let recorder: ResponseRecorder;
  const recorded = (): Promise<Recording | undefined> => orAfter(recorder.ended, DEFAULT_WAIT, undefined);

  const work = (lock: HeldLock): Promise<unknown> => {
    recorder = new ResponseRecorder(http, () => manager.heldLocks().includes(lock));
    return call.work(lock);
  };

  /** Nest makes the response of the value, through every interceptor and serializer. */
  const responseOfValue: Responder = (value, lock, abandoned, whenStored) => {
    if (isAnyStream(value)) return async () => A_STREAM;
    // After a timeout, a second try or a loss, no response comes of this value. A replay sends it afresh.
    if (raw.headersSent || abandoned || lock.loss) return undefined;
    const { statusCode } = raw;
    recorder.holdUntil(recorder.ended.then(whenStored));
    return async (succeeded) => {
      if (!succeeded) return { value };
      const sent = await recorded();
      if (!sent) return NOT_SENT;
      if (isError(sent, statusCode)) return FAILED_LATER;
      return fitsDuplicates(sent, http) ? sent : { value };
    };
  };

  const handlersOwnResponse: AwaitResponse = async () => {
    const sent = await recorded();
    if (passedError()) throw passedError();
    return sent && (!isError(sent) || recorder.sentByWork) && fitsDuplicates(sent, http) ? sent : NOT_SENT;
  };

  const response = ownResponse ? () => handlersOwnResponse : responseOfValue;
  const returned = ownResponse ? undefined : call.returned;
  const answer = await idempotent(manager, { ...call, work, response, returned });
  // The headers are out if an interceptor gave up.
  if ('replay' in answer && !raw.headersSent) await prepareReplay(http, answer.replay, ownResponse);
  return valueOf(answer);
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
  if ('response' in replay) substituteResponse(http.raw, replay.response);
  // Through the framework, so that Fastify's hooks add this request's own headers.
  if (ownResponse) await (http.response as unknown as { send(): unknown }).send();
}

// An idempotent call that a route received: its result is the response, and a replay sends that again.
import { orAfter } from '../../core/clock.js';
import type { HeldLock } from '../../core/held-lock.js';
import type { LockManager } from '../../core/lock-manager.js';
import { DEFAULT_WAIT } from '../../core/time-limits.js';
import { idempotent, type IdempotentCall, type Replay } from '../../recipes/idempotent/idempotent.js';
import {
  A_STREAM,
  FAILED_LATER,
  isAnyStream,
  type KeptResult,
  type SentResponse,
} from '../../recipes/idempotent/kept-result.js';
import type { Enclosure } from '../transactions/enclosure.js';
import type { HttpCall } from '../request/http-call.js';
import { valueOf } from './replayed-value.js';
import { BODY_HEADERS, headersIn, type Recording, ResponseRecorder } from './response-recorder.js';

const NOT_SENT = { unkept: 'the response of the first run was not sent in full' };

/** The keys of the idempotent calls that each request has made. One comes twice if an interceptor tries again. */
const tries = new WeakMap<object, string[]>();

interface Handler {
  /** It sends the response itself. */
  readonly ownResponse: boolean;
  /** The error that it has passed to `next`, if any. */
  passedError(): unknown;
  readonly enclosure: Enclosure | undefined;
}

/** Gives what the handler's wrapper returns to Nest. */
export function answerRoute(
  manager: LockManager,
  call: IdempotentCall<unknown>,
  http: HttpCall,
  { ownResponse, passedError, enclosure }: Handler,
): Promise<unknown> {
  const { raw } = http;
  const keys = tries.get(raw) ?? [];
  tries.set(raw, keys);
  const nextTry = keys.push(call.key);
  return new Promise((answer, fail) => {
    let recorder: ResponseRecorder;
    const recorded = (): Promise<Recording | undefined> => orAfter(recorder.ended, DEFAULT_WAIT, undefined);

    const work = (lock: HeldLock): Promise<unknown> => {
      recorder = new ResponseRecorder(http, () => manager.heldLocks().includes(lock));
      return call.work(lock);
    };

    /** Nest gets the value while the lock is still held, so that what it makes of it can be remembered. */
    const rememberValue = async (value: unknown, lock: HeldLock): Promise<KeptResult> => {
      if (isAnyStream(value)) return A_STREAM;
      // After a timeout, a second try or a loss, no response comes of this value. A replay sends it afresh.
      if (raw.headersSent || keys.includes(call.key, nextTry) || lock.loss)
        return enclosure?.passUp({ key: call.key, value, lock, answer, outcome }) ?? { value };
      const { statusCode } = raw;
      recorder.holdUntil(outcome.catch(() => undefined));
      answer(value);
      const sent = await recorded();
      // An interceptor that fails now, as on a commit, may have undone the work or not. One that is slow still can.
      if (!sent) return NOT_SENT;
      if (isError(sent, statusCode)) return FAILED_LATER;
      return fitsDuplicates(sent, http) ? sent : { value };
    };

    const rememberResponse = async (value: unknown): Promise<KeptResult> => {
      answer(value);
      const sent = await recorded();
      if (passedError()) throw passedError();
      return sent && (!isError(sent) || recorder.sentByWork) && fitsDuplicates(sent, http) ? sent : NOT_SENT;
    };

    const remember = ownResponse ? rememberResponse : rememberValue;
    const { terms, key, fingerprint, streamed, cancellation } = call;
    const outcome = idempotent(manager, { terms, key, fingerprint, streamed, cancellation, work, remember });
    outcome
      .then(async (given) => {
        // The headers are out if an interceptor gave up, or if this call ran too and has answered for itself.
        if ('replay' in given && !raw.headersSent) await prepareReplay(http, given.replay, ownResponse);
        answer(valueOf(given));
      })
      .catch(fail);
  });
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
  if ('response' in replay) substituteResponse(http, replay.response);
  // Through the framework, so that Fastify's hooks add this request's own headers.
  if (ownResponse) await (http.response as unknown as { send(): unknown }).send();
}

/** Whatever is sent in answer to this request, the client gets `sent`. Interceptors still run to their end. */
function substituteResponse({ raw }: HttpCall, sent: SentResponse): void {
  const original = { writeHead: raw.writeHead, write: raw.write, end: raw.end };
  Object.assign(raw, {
    writeHead(...args: unknown[]) {
      for (const [name, value] of headersIn(args)) raw.setHeader(name, value);
      return raw;
    },
    write: () => true,
    end(...args: unknown[]) {
      Object.assign(raw, original);
      for (const name of [...BODY_HEADERS, 'content-length', 'transfer-encoding']) raw.removeHeader(name);
      for (const [name, value] of Object.entries(sent.headers)) raw.setHeader(name, value);
      if (sent.status !== 204) raw.setHeader('content-length', sent.body.length);
      raw.statusCode = sent.status;
      return raw.end(sent.body, args.find((each) => typeof each === 'function') as () => void);
    },
  });
}

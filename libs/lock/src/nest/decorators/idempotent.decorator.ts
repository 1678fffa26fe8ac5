import { idempotent } from '../../recipes/idempotent/idempotent.js';
import { fingerprintOf } from '../../recipes/idempotent/kept-result.js';
import { DUPLICATE_WAIT, type IdempotentOptions, resolveTerms } from '../../recipes/idempotent/terms.js';
import { defaultWait } from '../jobs/listeners.js';
import { compileKey, type KeySource } from '../keys/key-template.js';
import type { KeyInput } from '../keys/placeholder.js';
import { answersItself, nextIndex, routeArguments } from '../nest-metadata.js';
import { valueOf } from '../replay/replayed-value.js';
import { contentOf, watchForm } from '../replay/request-content.js';
import { answerRoute } from '../replay/response-replay.js';
import { StreamedBody } from '../replay/streamed-body.js';
import { BUSY, UNAVAILABLE } from '../swagger.js';
import { decorate } from './decorate.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import type { Call, DecoratedMethod, PolicySpec, Step } from './policy.js';
import { drained } from './return-value.js';

const RESPONSES = { ...BUSY, 422: 'The idempotency key was used for a different request', ...UNAVAILABLE };
const HEADER = /(?<!\{)\{\s*header\s*\.\s*([^{}\s]+)\s*\}/gi;
/** A string as RFC 8941 writes it. */
const QUOTED = /^"((?:[^"\\]|\\["\\])*)"$/;

/**
 * Runs the method once for each key, across all instances, and gives every duplicate its result.
 * Keys are as in `@Locked`.
 */
export function Idempotent<Args extends unknown[] = []>(
  key: KeySource<Args, string>,
  options?: IdempotentOptions<(...args: Args) => unknown>,
): AsyncMethodDecorator<Args> {
  const headers = typeof key === 'string' ? [...key.matchAll(HEADER)].map(([, name]) => name) : [];
  const keyHeaders = headers.map((name) => name.toLowerCase()).filter((name) => name.includes('idempotency'));
  const prepare: PolicySpec['prepare'] = (manager, method) => {
    const terms = resolveTerms(manager, options, method.label, defaultWait(method, DUPLICATE_WAIT));
    const template = compileKey(key, method);
    const perUser = typeof key === 'string' && template.kinds.has('user');
    const given = options?.fingerprint;
    const wholeRequest = given == null && template.kinds.has('header');
    const repeated = wholeRequest ? describeRequest(method) : describeAsGiven(given);
    const ownResponse = answersItself(method.prototype, method.name);
    const nextAt = nextIndex(method.prototype, method.name);

    const run: Step['run'] = async (invocation, next) => {
      const { request, http, cancellation, policy } = invocation;
      if (request?.user && !perUser && !terms.shared) throw notPerUser(method);
      const call = {
        terms,
        key: template.fillDistinct(withKeysUnquoted(invocation, keyHeaders)),
        fingerprint: fingerprintOf(await repeated(invocation)),
        streamed: http && wholeRequest ? StreamedBody.of(http.raw.req) : undefined,
        cancellation,
        policy,
        work: async () => drained(next()),
        returned: () => invocation.returned,
      };
      if (!http) return valueOf(await idempotent(manager, call));
      return answerRoute(manager, call, http, {
        ownResponse,
        passedError: watchNext(invocation.args, nextAt),
      });
    };
    return { run, needsRequest: true };
  };
  return decorate({
    name: 'Idempotent',
    prepare,
    responses: RESPONSES,
    headers: headers.map((name) => ({ name, required: true })),
    awaitsCommit: true,
    watchRequest: options?.fingerprint == null ? watchForm : undefined,
  });
}

/** Stands in for Express's `next` among the arguments. Gives the function that tells what error it was passed. */
function watchNext(args: unknown[], index = -1): () => unknown {
  const next = args[index];
  let error: unknown;
  if (typeof next === 'function') {
    args[index] = (given?: unknown): unknown => {
      if (given !== 'route' && given !== 'router') error ||= given;
      return next(given);
    };
  }
  return () => error;
}

/** The IETF's draft puts the key in quotes, and Stripe's clients send it bare. Both name one record. */
function withKeysUnquoted({ args, request }: Call, names: string[]): KeyInput {
  if (!request || !names.some((name) => QUOTED.test(String(request.headers?.[name]))))
    return { args, request };
  const headers = { ...request.headers };
  for (const name of names) {
    const quoted = QUOTED.exec(String(headers[name]));
    if (quoted) headers[name] = quoted[1].replace(/\\(.)/g, '$1');
  }
  return { args, request: { user: request.user, ip: request.ip, headers } };
}

function describeAsGiven(given: unknown): (invocation: Call) => unknown {
  return ({ args }) => (typeof given === 'function' ? given(...args) : (given ?? undefined));
}

function describeRequest(decorated: DecoratedMethod): (invocation: Call) => Promise<unknown> {
  const payloads = routeArguments(decorated).filter(({ source }) => source === 'body');
  return async ({ request = {}, http, args }) => {
    const { method, url, originalUrl = url, query } = request;
    // One GraphQL request can call several resolvers, and each several times.
    const own = http ? [] : [String(decorated.name), ...payloads.map(({ index }) => args[index])];
    return [method, originalUrl?.split('?')[0], query ?? {}, await contentOf(request, http?.raw.req), own];
  };
}

function notPerUser({ label }: DecoratedMethod): TypeError {
  return new TypeError(
    `nestjs-locked: ${label} was called by a signed-in user, and could give that user another's result. ` +
      'Put {user.id} in the key of @Idempotent, or set `shared: true`',
  );
}

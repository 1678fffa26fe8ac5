import { RequestMethod } from '@nestjs/common';
import { from, isObservable, lastValueFrom, toArray } from 'rxjs';
import type { LockManager } from '../../core/lock-manager.js';
import { flag } from '../../core/values.js';
import { valueOf } from '../../recipes/idempotent/call.js';
import { idempotent } from '../../recipes/idempotent/idempotent.js';
import { DUPLICATE_WAIT, type IdempotentOptions, resolveTerms } from '../../recipes/idempotent/terms.js';
import { defaultWait } from '../jobs/listeners.js';
import type { KeySource } from '../keys/key-template.js';
import { handlesMessages, isEventStream, requestMethod, transportOf } from '../nest-metadata.js';
import { idempotencyKey } from '../replay/idempotency-key.js';
import { fingerprinter, watchForm } from '../replay/request-fingerprint.js';
import { RecordedRoute, routeShape } from '../replay/response-replay.js';
import { StreamedBody } from '../replay/streamed-body.js';
import { BUSY, UNAVAILABLE } from '../swagger.js';
import { type Class, decorateMethodOrClass } from './class-decorator.js';
import type { AsyncMethodDecorator } from './locked.decorator.js';
import { type HostedMethod, policiesOf, type PolicySpec, type Step } from './policy.js';
import { drained } from './return-value.js';

/** The options of `@Idempotent`. */
export interface IdempotentMethodOptions<Args extends unknown[] = never[]> extends IdempotentOptions<
  (...args: Args) => unknown
> {
  /** A call whose key is missing runs as if the decorator were not there. Default `false`. */
  optional?: boolean;
}

const NAME = 'Idempotent';
const RESPONSES = { ...BUSY, 422: 'The idempotency key was used for a different request', ...UNAVAILABLE };
const HEADER = /(?<!\{)\{\s*header\s*\.\s*([^{}\s|]+)/gi;

/**
 * Runs the method once for each key, across all instances, and gives every duplicate its result.
 * Keys are as in `@Locked`. On a controller, it covers the POST and PATCH routes that have none of their own.
 */
export function Idempotent<Args extends unknown[] = []>(
  key: KeySource<Args, string> | ((...args: Args) => string | null | undefined),
  options?: IdempotentMethodOptions<Args>,
): ((controller: Class) => void) & AsyncMethodDecorator<Args> {
  const headers = typeof key === 'string' ? [...key.matchAll(HEADER)].map(([, name]) => name) : [];
  const spec: PolicySpec = {
    name: NAME,
    prepare: (manager, method) =>
      remembering(manager, method, key, options as IdempotentMethodOptions<unknown[]>),
    responses: RESPONSES,
    headers: headers.map((name) => ({ name, required: !options?.optional })),
    awaitsCommit: true,
    watchRequest: options?.fingerprint == null ? watchForm : undefined,
  };
  return decorateMethodOrClass(spec, isCoveredByClass);
}

function isCoveredByClass(route: object): boolean {
  if (transportOf(route) === 'graphql')
    throw new TypeError(
      'nestjs-locked: @Idempotent on a class covers only HTTP routes. Put it on each mutation',
    );
  const method = requestMethod(route);
  const writes = method === RequestMethod.POST || method === RequestMethod.PATCH;
  return writes && !policiesOf(route).some(({ name }) => name === NAME);
}

function remembering(
  manager: LockManager,
  method: HostedMethod,
  source: unknown,
  { optional: givenOptional, ...options }: IdempotentMethodOptions<unknown[]> = {},
): Step {
  if (isEventStream(method.handler))
    throw new TypeError(
      'nestjs-locked: @Idempotent cannot replay an @Sse route. Put it on the method that does the work',
    );
  const optional = flag('optional', givenOptional ?? false);
  const terms = resolveTerms(manager, options, method.label, defaultWait(method, DUPLICATE_WAIT));
  const key = idempotencyKey(source, method, terms.shared);
  const fingerprintOf = fingerprinter(method, options.fingerprint, key.fromClient);
  const wholeRequest = key.fromClient && options.fingerprint == null;
  const settle = handlesMessages(method.handler) ? allValues : drained;
  const shape = routeShape(method);

  return {
    needsRequest: true,
    async run(call, next) {
      if (optional && key.isMissing(call)) return next();
      const { http, cancellation, policy } = call;
      const route = http && new RecordedRoute(http, shape, call.args);
      const answer = await idempotent(manager, {
        terms,
        key: key.fill(call),
        fingerprint: await fingerprintOf(call),
        streamed: http && wholeRequest ? StreamedBody.of(http.raw.req) : undefined,
        cancellation,
        policy,
        route,
        work: () => settle(next()),
        started: () => call.started,
        returned: () => (route && shape.takesResponse ? undefined : call.returned),
      });
      if (route && 'replay' in answer) await route.replay(answer.replay);
      return valueOf(answer);
    },
  };
}

/** A message's sender gets each value of a stream. Several stay a stream, which its duplicates cannot get. */
async function allValues(result: unknown): Promise<unknown> {
  const value = await result;
  if (!isObservable(value)) return value;
  const values = await lastValueFrom(value.pipe(toArray()));
  return values.length > 1 ? from(values) : values[0];
}

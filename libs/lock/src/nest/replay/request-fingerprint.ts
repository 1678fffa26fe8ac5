// What a duplicate of a decorated method's call must repeat.
import { type Fingerprint, fingerprintOf, fingerprintOfJson } from '../../recipes/idempotent/fingerprint.js';
import type { Call, DecoratedMethod } from '../decorators/policy.js';
import { routeArguments } from '../nest-metadata.js';
import { contentOf } from './request-content.js';

/** With `clientsKey`, the key comes from a header, and the client may have used it for another request. */
export function fingerprinter(
  method: DecoratedMethod,
  given: unknown,
  clientsKey: boolean,
): (call: Call) => Fingerprint | Promise<Fingerprint> {
  const payloads = routeArguments(method).filter(({ source }) => source === 'body');

  if (given === false || (given == null && !clientsKey)) return () => fingerprintOf(undefined);
  if (given != null) {
    return async (call) => {
      const value: unknown = typeof given === 'function' ? await given(...call.args) : given;
      return fingerprintOf(value, clientsKey ? [...urlOf(call), call.alias] : []);
    };
  }
  return async (call) => {
    const { request = {}, http, args, alias } = call;
    const sent = [...urlOf(call), await contentOf(request, http?.raw.req)];
    if (http) return fingerprintOfJson([...sent, []]);
    // One GraphQL request can call several resolvers, and each several times.
    return fingerprintOf(
      [...sent, [String(method.name), ...payloads.map(({ index }) => args[index])]],
      alias,
    );
  };
}

function urlOf({ request = {} }: Call): unknown[] {
  const { method, url, originalUrl = url, query } = request;
  return [method, originalUrl?.split('?')[0], query ?? {}];
}

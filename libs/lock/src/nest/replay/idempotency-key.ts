// The key of `@Idempotent`, which must keep one caller's result from another.
import type { Call, DecoratedMethod } from '../decorators/policy.js';
import { compileKey } from '../keys/key-template.js';
import type { KeyInput } from '../keys/placeholder.js';

/** A string as RFC 8941 writes it. */
const QUOTED = /^"(?:[^"\\]|\\["\\])*"$/;

export interface IdempotencyKey {
  /** It reads a header, so the client has chosen it. */
  readonly fromClient: boolean;
  isMissing(call: Call): boolean;
  /** Gives the name of the call's record. */
  fill(call: Call): string;
}

export function idempotencyKey(source: unknown, method: DecoratedMethod, shared: boolean): IdempotencyKey {
  const template = compileKey(source, method);
  const { placeholders } = template;
  const keyHeaders = placeholders.filter(
    ({ kind, field }) => kind === 'header' && /idempotency/i.test(field ?? ''),
  );
  if (!shared && keyHeaders.length > 0 && keyHeaders.length === placeholders.length) throw onlyTheHeader();
  const headerNames = keyHeaders.map(({ field = '' }) => field.slice('header.'.length));
  const perUser = typeof source === 'string' && template.kinds.has('user');
  // The caller is no part of what makes a call a duplicate, so a missing user is still refused.
  const optional = keyHeaders.length > 0 ? keyHeaders : placeholders.filter(({ kind }) => kind !== 'user');

  return {
    fromClient: template.kinds.has('header'),
    isMissing(call) {
      if (typeof source === 'function') return (source(...call.args) ?? '') === '';
      return optional.some((each) => (each.kind === 'header' && !call.request) || each.isMissing(call));
    },
    fill(call) {
      if (call.request?.user && !perUser && !shared) throw notPerUser(method, source);
      return template.fillDistinct(withKeysUnquoted(call, headerNames));
    },
  };
}

/** The IETF's draft puts the key in quotes, and Stripe's clients send it bare. Both name one record. */
function withKeysUnquoted({ args, request }: Call, names: string[]): KeyInput {
  const quoted = names.filter((name) => QUOTED.test(String(request?.headers?.[name])));
  if (!request || quoted.length === 0) return { args, request };
  const headers = { ...request.headers };
  for (const name of quoted) headers[name] = String(headers[name]).slice(1, -1).replace(/\\(.)/g, '$1');
  return {
    args,
    request: new Proxy(request, {
      get: (_, name) => (name === 'headers' ? headers : Reflect.get(request, name)),
    }),
  };
}

function onlyTheHeader(): TypeError {
  return new TypeError(
    "nestjs-locked: the key of @Idempotent is nothing but the client's header, so two clients that choose the same " +
      "would get one another's results. Add who calls, such as {user.id} or {request.merchant.id}. Old and new " +
      'instances will not share that key during the deploy. To keep the key as it is, set `shared: true`',
  );
}

function notPerUser({ label }: DecoratedMethod, source: unknown): TypeError {
  const advice =
    typeof source === 'function'
      ? "A key function cannot be checked, so put the user's id in the key that it gives, and set `shared: true`"
      : 'Put {user.id} in the key of @Idempotent, or set `shared: true`';
  return new TypeError(
    `nestjs-locked: ${label} was called by a signed-in user, and could give that user another's result. ${advice}`,
  );
}

// Over graphql-ws, a resolver's `req` is the connection. Its headers and address are those of the request that opened it.
import type { IncomingMessage, Server } from 'node:http';

interface Connection extends Partial<IncomingMessage> {
  readonly ip?: string;
  readonly extra?: { readonly request?: IncomingMessage };
}

/** Gives the same `req` with `headers` and `ip`. An application may also have put the upgrade request there itself. */
export function withUpgradeRequest(request: Connection): object {
  const upgrade = request.extra?.request ?? (request.headers?.upgrade && (request as IncomingMessage));
  if (!upgrade || request.ip !== undefined) return request;
  const { headers, socket } = upgrade;
  return Object.create(request, {
    headers: { value: { ...headers, ...request.headers } },
    socket: { value: socket },
    ip: { get: () => addressOf(upgrade) },
  }) as object;
}

/** No framework sees an upgrade request. Express can still say whose it is, by its `trust proxy` setting. */
function addressOf({ ip, headers, socket }: IncomingMessage & Connection): string | undefined {
  if (ip !== undefined) return ip;
  const [app] = ((socket as { server?: Server }).server?.listeners('request') ?? []) as {
    request?: object;
  }[];
  if (app?.request)
    return (
      Object.create(app.request, { headers: { value: headers }, socket: { value: socket } }) as Connection
    ).ip;
  if (!headers['x-forwarded-for']) return socket.remoteAddress;
  // The proxy's address would give all of its clients one key, and the header may be the client's own invention.
  throw new TypeError(
    "nestjs-locked: {ip} cannot be read from a graphql-ws connection that came through a proxy, since Fastify's " +
      "`trustProxy` does not apply to it. In graphql-ws's `onConnect`, set `extra.request.ip` to the client's address",
  );
}

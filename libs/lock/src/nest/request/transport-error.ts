import * as nest from '@nestjs/common';
import type { ExecutionContext } from '@nestjs/common';
import { LockError } from '../../core/errors.js';
import { rpcException, wsException } from '../optional.cjs';
import { BadKeyException } from '../keys/placeholder.js';

/** gRPC's status for each of HTTP's. Any other is `INTERNAL`. */
const GRPC = { INVALID_ARGUMENT: 3, RESOURCE_EXHAUSTED: 8, ABORTED: 10, INTERNAL: 13, UNAVAILABLE: 14 };
const GRPC_STATUS: Record<number, number | undefined> = {
  400: GRPC.INVALID_ARGUMENT,
  409: GRPC.ABORTED,
  422: GRPC.INVALID_ARGUMENT,
  429: GRPC.RESOURCE_EXHAUSTED,
  503: GRPC.UNAVAILABLE,
};

/** Nest exports no version. This pipe came with 12. */
const IS_NEST_12 = 'StandardSchemaValidationPipe' in nest;

interface GrpcMetadata {
  set(name: string, value: string): void;
  toHttp2Headers(): unknown;
}

/** Gives one of our errors the form in which its code reaches an RPC, WebSocket or GraphQL caller. */
export function forTransport(error: unknown, context: ExecutionContext): unknown {
  if (!(error instanceof LockError || error instanceof BadKeyException)) return error;
  const transport = context.getType<string>();
  if (transport === 'http') return error;
  const { message } = error;
  const code = error instanceof LockError ? error.code : 'BAD_REQUEST';
  const details = { code, ...('retryAfter' in error && { retryAfter: error.retryAfter }) };
  if (transport === 'graphql') return forGraphql(error, details);
  const Wrapper = transport === 'ws' ? wsException() : rpcException();
  if (!Wrapper) return error;
  const metadata = newGrpcMetadata(context);
  if (!metadata) return new Wrapper({ status: 'error', message, ...details });
  metadata.set('lock-code', code);
  if ('retryAfter' in error) metadata.set('lock-retry-after', String(error.retryAfter));
  return new Wrapper({ code: GRPC_STATUS[error.getStatus()] ?? GRPC.INTERNAL, message, metadata });
}

/** Keeps Nest's Apollo driver from replacing our code with INTERNAL_SERVER_ERROR. */
function forGraphql(error: nest.HttpException, extensions: object): object {
  // Before Nest 12, the driver replaces the code of an error whose `response` has a status.
  Object.assign(error, { response: error.message, extensions });
  if (!IS_NEST_12) return error;
  // Since then it does so for any HttpException. So the copy has all the same members, but extends only its base.
  const copy = Object.create(Object.getPrototypeOf(nest.HttpException.prototype) as object) as object;
  for (const from of [nest.HttpException.prototype, Object.getPrototypeOf(error) as object, error])
    Object.defineProperties(copy, Object.getOwnPropertyDescriptors(from));
  return Object.defineProperty(copy, 'stack', { value: error.stack });
}

/** The call's own metadata shows that it is gRPC, and gives the class without loading that package. */
function newGrpcMetadata(context: ExecutionContext): GrpcMetadata | undefined {
  const [first, second] = context.getArgs<({ metadata?: object } | undefined)[]>();
  // A `@GrpcStreamCall` handler gets the call itself.
  const given = [second, first?.metadata].find(
    (each) => typeof (each as Partial<GrpcMetadata> | undefined)?.toHttp2Headers === 'function',
  );
  return given && new (given.constructor as new () => GrpcMetadata)();
}

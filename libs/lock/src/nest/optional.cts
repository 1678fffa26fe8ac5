// CommonJS in both builds: these load on first use, and bundlers accept a missing package inside `try`.

type Wrapper = new (error: object) => Error;

export function rpcException(): Wrapper | undefined {
  try {
    return require('@nestjs/microservices').RpcException;
  } catch {
    return undefined;
  }
}

export function wsException(): Wrapper | undefined {
  try {
    return require('@nestjs/websockets').WsException;
  } catch {
    return undefined;
  }
}

/** @internal */
export function openTelemetry(): typeof import('@opentelemetry/api') | undefined {
  try {
    return require('@opentelemetry/api');
  } catch {
    return undefined;
  }
}

export function typeormTransactionalStorage(): object | undefined {
  try {
    return require('typeorm-transactional/dist/storage').storage;
  } catch {
    return undefined;
  }
}

interface GraphqlType {
  readonly target: new () => object;
  readonly properties?: { readonly name: string }[];
}

/** The classes that have `@ObjectType()`, with their fields. */
export function graphqlTypes(): GraphqlType[] {
  try {
    return require('@nestjs/graphql').TypeMetadataStorage.getObjectTypesMetadata();
  } catch {
    return [];
  }
}

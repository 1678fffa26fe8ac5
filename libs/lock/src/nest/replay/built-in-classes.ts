// The classes that a remembered value or error keeps without an entry in `types`.
import * as nest from '@nestjs/common';
import type { BuiltIns, Class } from '../../recipes/idempotent/values/classes.js';
import { isGraphqlType } from '../nest-metadata.js';
import { graphqlTypes, rpcException, wsException } from '../optional.cjs';

function errorNamed(name: string): Class | undefined {
  if (name === 'RpcException') return rpcException();
  if (name === 'WsException') return wsException();
  const type = (Reflect.get(nest, name) ?? Reflect.get(globalThis, name)) as Class | undefined;
  return type === Error || type?.prototype instanceof Error ? type : undefined;
}

function graphqlTypeNamed(name: string): Class | undefined {
  return graphqlTypes().find(({ target }) => target.name === name)?.target;
}

export const BUILT_INS: BuiltIns = {
  has(type) {
    if (typeof type !== 'function') return false;
    return (isGraphqlType(type) ? graphqlTypeNamed(type.name) : errorNamed(type.name)) === type;
  },
  named: (name) => errorNamed(name) ?? graphqlTypeNamed(name),
};

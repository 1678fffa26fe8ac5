// Finds the serializers and the GraphQL fields of an application, which decide what a copy of a result may lose.
import { ClassSerializerInterceptor, SerializeOptions } from '@nestjs/common';
import { type ApplicationConfig, MetadataScanner, type ModulesContainer } from '@nestjs/core';
import type { LockManager } from '../../core/lock-manager.js';
import { type SerializerOptions, setReaders } from '../../recipes/idempotent/values/readers.js';
import { interceptorsOf } from '../nest-metadata.js';
import { graphqlTypes } from '../optional.cjs';

/** Call it once every module has been initialized, when the global interceptors and the schema are complete. */
export function findReaders(
  manager: LockManager,
  modules: ModulesContainer,
  config: ApplicationConfig,
): void {
  let fields: ReadonlySet<string> | undefined;
  setReaders(manager, {
    serializers: serializerOptions(modules, config),
    isGraphqlField: (name) => (fields ??= graphqlFields()).has(name),
  });
}

function graphqlFields(): ReadonlySet<string> {
  return new Set(graphqlTypes().flatMap(({ properties = [] }) => properties.map(({ name }) => name)));
}

function serializerOptions(modules: ModulesContainer, config: ApplicationConfig): SerializerOptions[] {
  // `injectables` has the interceptors that Nest has made, where a decorator names only the class.
  const instances = [...modules.values()]
    .flatMap(({ controllers, providers, injectables }) => [controllers, providers, injectables])
    .flatMap((wrappers) => [...wrappers.values()].map(({ instance }): unknown => instance));
  const targets = instances.flatMap(classAndMethodsOf);
  const serializers = [...instances, ...config.getGlobalInterceptors(), ...targets.flatMap(interceptorsOf)]
    .filter((each) => each instanceof ClassSerializerInterceptor)
    .map((each) => (Reflect.get(each, 'defaultOptions') ?? {}) as SerializerOptions);
  if (serializers.length === 0) return [];
  const { KEY } = SerializeOptions({});
  return [...serializers, ...targets.flatMap((target) => Reflect.getMetadata(KEY, target) ?? [])];
}

function classAndMethodsOf(instance: unknown): object[] {
  const prototype = instance && (Object.getPrototypeOf(instance) as object | null);
  if (!prototype) return [];
  const names = new MetadataScanner().getAllMethodNames(prototype);
  return ['constructor', ...names].flatMap((name) => Reflect.get(prototype, name) ?? []);
}

// A decorator on a controller goes on each of its routes. Subclasses inherit it, as they do guards.
import { MetadataScanner } from '@nestjs/core';
import { transportOf } from '../nest-metadata.js';
import { decorate } from './decorate.js';
import type { Method, PolicySpec } from './policy.js';
import { defineMethod } from './wrapper.js';

export type Class = abstract new (...args: never[]) => unknown;

interface ClassPolicy {
  readonly spec: PolicySpec;
  covers(route: object): boolean;
}

/** On a class, the policies that are declared for its routes. On a route, those of them that it has been given. */
const DECLARED = 'nestjs-locked:declared-on-class';

/** Makes a decorator for a method or a class. `covers` picks the routes that it applies to on a class. */
export function decorateMethodOrClass(
  spec: PolicySpec,
  covers: ClassPolicy['covers'] = () => true,
): (target: object, name?: string | symbol, descriptor?: PropertyDescriptor) => void {
  return (target, name, descriptor) => {
    if (name !== undefined) return decorate(spec)(target, name, descriptor);
    const { prototype, name: className } = target as { prototype: object; name: string };
    if (routesOf(prototype).length === 0)
      throw new TypeError(
        `nestjs-locked: @${spec.name} on a class covers its routes, and ${className} has none`,
      );
    const policy = { spec: { ...spec, onlyRequests: true }, covers };
    note(target, policy);
    addToRoutes(prototype, policy);
  };
}

/** For start-up, since no decorator runs when a subclass is declared. */
export function inheritClassPolicies(type: { prototype: unknown }): void {
  for (const policy of notedOn(type)) addToRoutes(type.prototype as object, policy);
}

/** An inherited route gets a method of its own, which leaves the base class as it is. */
function addToRoutes(prototype: object, policy: ClassPolicy): void {
  for (const name of routesOf(prototype)) {
    const descriptor = { value: Reflect.get(prototype, name) as Method };
    if (notedOn(descriptor.value).includes(policy) || !policy.covers(descriptor.value)) continue;
    decorate(policy.spec)(prototype, name, descriptor);
    note(descriptor.value, policy);
    defineMethod(prototype, name, descriptor.value);
  }
}

function routesOf(prototype: object): string[] {
  return new MetadataScanner()
    .getAllMethodNames(prototype)
    .filter((name) => transportOf(Reflect.get(prototype, name) as object));
}

function notedOn(target: object): ClassPolicy[] {
  return (Reflect.getMetadata(DECLARED, target) as ClassPolicy[] | undefined) ?? [];
}

function note(target: object, policy: ClassPolicy): void {
  Reflect.defineMetadata(DECLARED, [...notedOn(target), policy], target);
}

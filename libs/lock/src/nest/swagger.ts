import { RequestMethod } from '@nestjs/common';
import { rulesOf } from './metadata.js';

const RESPONSES = 'swagger/apiResponse';
const HEADERS = { 'Retry-After': { description: 'Seconds to wait', schema: { type: 'integer' } } };

export const BUSY = { 409: 'Another call holds the lock' };
export const UNAVAILABLE = { 503: 'The lock service is unavailable' };

/** Adds a route's lock errors to what @nestjs/swagger reads, without depending on it. */
export function documentResponses(route: object): void {
  const added = rulesOf(route).flatMap(({ responses }) => Object.entries(responses));
  const method = Reflect.getMetadata('method', route) as RequestMethod | undefined;
  if (added.length === 0 || method === undefined) return;
  // Swagger leaves the usual response out once any is declared.
  const usual =
    (Reflect.getMetadata('__httpCode__', route) as number | undefined) ??
    (method === RequestMethod.POST ? 201 : 200);
  const declared = (Reflect.getMetadata(RESPONSES, route) as object | undefined) ?? {
    [usual]: { description: '' },
  };
  const ours = Object.fromEntries(
    added.map(([status, description]) => [status, { description, headers: HEADERS }]),
  );
  Reflect.defineMetadata(RESPONSES, { ...ours, ...declared }, route);
}

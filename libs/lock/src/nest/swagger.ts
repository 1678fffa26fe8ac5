import { RequestMethod } from '@nestjs/common';
import {
  apiParameters,
  apiResponses,
  httpCode,
  requestMethod,
  setApiParameters,
  setApiResponses,
} from './nest-metadata.js';
import { policiesOf } from './decorators/policy.js';

const HEADERS = { 'Retry-After': { description: 'Seconds to wait', schema: { type: 'integer' } } };

export const BUSY = { 409: 'Another call holds the lock' };
export const UNAVAILABLE = { 503: 'The lock service is unavailable' };

/** Adds a route's lock errors to what @nestjs/swagger reads, without depending on it. */
export function documentResponses(route: object): void {
  const added = policiesOf(route).flatMap(({ responses = {} }) => Object.entries(responses));
  const method = requestMethod(route);
  if (added.length === 0 || method === undefined) return;
  // Swagger leaves the usual response out once any is declared.
  const usual = httpCode(route) ?? (method === RequestMethod.POST ? 201 : 200);
  const declared = apiResponses(route) ?? { [usual]: { description: '' } };
  const ours = Object.fromEntries(
    added.map(([status, description]) => [
      status,
      { description, ...(status !== '422' && { headers: HEADERS }) },
    ]),
  );
  setApiResponses(route, { ...ours, ...declared });

  const parameters = apiParameters(route);
  const isNew = ({ name }: { name: string }): boolean =>
    !parameters.some((each) => each.in === 'header' && each.name?.toLowerCase() === name.toLowerCase());
  const headers = policiesOf(route)
    .flatMap((policy) => policy.headers?.filter(isNew) ?? [])
    .map((header) => ({ ...header, in: 'header', schema: { type: 'string' } }));
  if (headers.length > 0) setApiParameters(route, [...parameters, ...headers]);
}

import { RequestMethod } from '@nestjs/common';
import {
  apiParameters,
  apiResponses,
  httpCode,
  requestMethod,
  setApiParameters,
  setApiResponses,
} from './nest-metadata.js';
import { methodRules } from './decorators/rules.js';

const HEADERS = { 'Retry-After': { description: 'Seconds to wait', schema: { type: 'integer' } } };

export const BUSY = { 409: 'Another call holds the lock' };
export const UNAVAILABLE = { 503: 'The lock service is unavailable' };

/** Adds a route's lock errors to what @nestjs/swagger reads, without depending on it. */
export function documentResponses(route: object): void {
  const added = methodRules(route).flatMap(({ responses }) => Object.entries(responses));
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
  const isNew = (header: string): boolean =>
    !parameters.some((each) => each.in === 'header' && each.name?.toLowerCase() === header.toLowerCase());
  const headers = methodRules(route).flatMap((rule) => rule.headers?.filter(isNew) ?? []);
  const required = headers.map((name) => ({
    name,
    in: 'header',
    required: true,
    schema: { type: 'string' },
  }));
  if (required.length > 0) setApiParameters(route, [...parameters, ...required]);
}

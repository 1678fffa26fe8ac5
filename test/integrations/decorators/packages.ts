// Method decorators from npm, and the ways to put them around ours.
import 'reflect-metadata';
import { Span } from 'nestjs-otel';
import { Memoize } from 'typescript-memoize';
import { Retryable } from 'typescript-retry-decorator';
import { memoizeAsync, throttleAsync, timeout } from 'utils-decorators';

export { stack } from '../../support/stack';

/** Longer than any test, and unlike any other timer's delay. */
const LONG_TIMEOUT = 61_234;

// @timeout never clears its timer, which would keep the test's process alive.
let timers: jest.SpyInstance;
beforeEach(() => void (timers = jest.spyOn(globalThis, 'setTimeout')));
afterEach(() => {
  for (const [index, [, delay]] of timers.mock.calls.entries()) {
    if (delay === LONG_TIMEOUT) clearTimeout(timers.mock.results[index].value);
  }
  timers.mockRestore();
});

export const retry = (options = {}) =>
  Retryable({ maxAttempts: 2, useOriginalError: true, useConsoleLogger: false, ...options });

/** Those that run the method for every call. */
export const wrappers = {
  "nestjs-otel's @Span": () => Span(),
  '@Retryable': () => retry(),
  '@timeout': () => timeout(LONG_TIMEOUT),
  // It starts a queued call in the async context of the call that made room.
  '@throttleAsync': () => throttleAsync(1),
};

export const caches = {
  '@Memoize': () => Memoize(),
  '@memoizeAsync': () => memoizeAsync(),
};

export interface Placement {
  name: string;
  /** Gives a new decorator of the package together with `ours`, in the order in which they would be written. */
  around(...ours: unknown[]): unknown[];
}

export const placements = (packages: Record<string, () => unknown>): Placement[] =>
  Object.entries(packages).flatMap(([name, make]) => [
    { name: `${name} above ours`, around: (...ours) => [make(), ...ours] },
    { name: `${name} below ours`, around: (...ours) => [...ours, make()] },
  ]);

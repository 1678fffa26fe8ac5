// Puts an interceptor of ours around other people's, so that locks and results wait for them (see outer-code.ts).
import type { NestInterceptor } from '@nestjs/common';
import { type ApplicationConfig, MetadataScanner } from '@nestjs/core';
import { catchError, of, throwError } from 'rxjs';
import type { LockManager } from '../../core/lock-manager.js';
import { classPolicies, policiesOf, type Policy } from '../decorators/policy.js';
import { interceptorsOf, setInterceptors } from '../nest-metadata.js';
import { isSubstituted } from '../replay/substitute-response.js';
import { incomingOf } from '../request/incoming.js';
import { isLockInterceptor } from '../request/lock.interceptor.js';
import { forTransport } from '../request/transport-error.js';
import { runInterceptors } from './outer-code.js';

function awaitCommit(policies: readonly Policy[]): boolean {
  return policies.some(({ awaitsCommit }) => awaitsCommit);
}

class CommitInterceptor {
  constructor(private readonly manager: LockManager) {}

  readonly intercept: NestInterceptor['intercept'] = (context, next) => {
    const policies = policiesOf(context.getHandler());
    if (!awaitCommit(policies)) return next.handle();
    return runInterceptors(this.manager, { policies }, () => next.handle()).pipe(
      catchError((error) => {
        const { http } = incomingOf(context);
        // An interceptor may trip over the stored body, which a replay gives it in place of the method's value.
        return http && isSubstituted(http.raw)
          ? of(undefined)
          : throwError(() => forTransport(error, context));
      }),
    );
  };
}

/** Watches the interceptors of `types`, before Nest reads them. Gives a function that does so for the global ones. */
export function watchInterceptors(
  manager: LockManager,
  types: { prototype: object }[],
  config: ApplicationConfig,
): (() => void) | undefined {
  const concerned = types.filter(({ prototype }) => awaitCommit(classPolicies(prototype)));
  if (concerned.length === 0) return undefined;
  const ours = new CommitInterceptor(manager);
  for (const type of concerned) {
    const methods = new MetadataScanner()
      .getAllMethodNames(type.prototype)
      .map((name) => Reflect.get(type.prototype, name) as object)
      .filter((method) => awaitCommit(policiesOf(method)));
    for (const target of [type, ...methods]) {
      const watched = withWatchers(interceptorsOf(target), ours);
      if (watched.includes(ours)) setInterceptors(target, watched);
    }
  }

  let knownLength = -1;
  return () => {
    const globals = config.getGlobalInterceptors();
    if (globals.length === knownLength) return;
    globals.push(...withWatchers(globals.splice(0), ours));
    // Nest puts the request-scoped ones after these.
    if (config.getGlobalRequestInterceptors().length > 0) globals.push(ours);
    knownLength = globals.length;
  };
}

/** Ours goes before each of the others, or a timeout would end the watch on a transaction inside it. */
function withWatchers<T>(interceptors: readonly T[], ours: CommitInterceptor): (T | CommitInterceptor)[] {
  return interceptors
    .filter((each) => !(each instanceof CommitInterceptor))
    .flatMap((each) => (isLockInterceptor(each) ? [each] : [ours, each]));
}

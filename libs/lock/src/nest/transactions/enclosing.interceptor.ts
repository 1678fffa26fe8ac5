// Opens an enclosure (see enclosure.ts) around other people's interceptors.
import type { NestInterceptor } from '@nestjs/common';
import { type ApplicationConfig, MetadataScanner } from '@nestjs/core';
import { catchError, type Observable, throwError } from 'rxjs';
import { isLockInterceptor } from '../request/lock.interceptor.js';
import { interceptorsOf, setInterceptors } from '../nest-metadata.js';
import { classRules, methodRules } from '../decorators/rules.js';
import { forTransport } from '../request/transport-error.js';

const enclosing: NestInterceptor = {
  intercept(context, next) {
    const enclose = methodRules(context.getHandler()).find((rule) => rule.enclose)?.enclose;
    if (!enclose) return next.handle();
    const result = enclose(() => next.handle()) as Observable<unknown>;
    return result.pipe(catchError((error) => throwError(() => forTransport(error, context))));
  },
};

/** Puts our interceptor before each list of other people's. Call it before Nest reads them. */
export function encloseInterceptors(types: { prototype: object }[], config: ApplicationConfig): void {
  const concerned = types.filter(({ prototype }) => classRules(prototype).some((rule) => rule.enclose));
  for (const type of concerned) {
    const methods = new MetadataScanner()
      .getAllMethodNames(type.prototype)
      .map((name) => Reflect.get(type.prototype, name) as object)
      .filter((method) => methodRules(method).some((rule) => rule.enclose));
    for (const target of [type, ...methods]) {
      const others = interceptorsOf(target);
      if (others[0] !== enclosing && !others.every(isLockInterceptor))
        setInterceptors(target, [enclosing, ...others]);
    }
  }
  if (concerned.length === 0) return;
  // Any interceptor slows every route. So ours has no `intercept`, and Nest skips it, unless another is added.
  config.addGlobalInterceptor({
    get intercept() {
      const others = config.getGlobalInterceptors().length - 1 + config.getGlobalRequestInterceptors().length;
      return others > 0 ? enclosing.intercept : undefined;
    },
  } as NestInterceptor);
}

import { type CanActivate, type ExecutionContext, Inject, Injectable } from '@nestjs/common';
import { ApplicationConfig } from '@nestjs/core';
import { isRefusal } from '../../core/errors.js';
import type { LockManager } from '../../core/lock-manager.js';
import { type Injected, LOCK_MANAGER, MOCKED } from '../binding.js';
import { type Limit, policiesOf } from '../decorators/policy.js';
import { LockService } from '../lock.service.js';
import { incomingOf, isRoute, noteCounted } from '../request/incoming.js';
import { forTransport } from '../request/transport-error.js';
import { rawArguments } from './request-counting.js';
import { skipsRateLimits } from './skip.decorator.js';
import { Tally } from './tally.js';

/**
 * Applies the limits that count before the guards, and those of the module. A guard sees the route that the router
 * chose, however its path was spelt.
 */
@Injectable()
export class RequestLimitGuard implements CanActivate {
  private readonly ofHandlers = new WeakMap<object, Limit[]>();
  private readonly ofModule: readonly Limit[];

  constructor(
    @Inject(LOCK_MANAGER) private readonly manager: Injected,
    @Inject(LockService) locks: LockService,
    @Inject(ApplicationConfig) config: ApplicationConfig,
  ) {
    const all = manager === MOCKED ? [] : locks.rateLimits;
    const afterGuards = all.filter(({ counting }) => counting === 'calls');
    this.ofModule = all.filter(({ counting }) => counting !== 'calls');
    // Nest adds each `APP_GUARD` only after it has made all providers, so this one is the first.
    config.addGlobalGuard(this);
    // Any interceptor slows every route, so it is there only for a limit that needs what the guards have found.
    if (afterGuards.length === 0) return;
    config.addGlobalInterceptor({
      intercept: async (context, next) => {
        if (underModuleLimits(context)) await this.count(afterGuards, context, false);
        return next.handle();
      },
    });
  }

  canActivate(context: ExecutionContext): true | Promise<true> {
    const own = this.limitsOf(context.getHandler(), context.getClass());
    const limits = this.ofModule.length > 0 && underModuleLimits(context) ? [...this.ofModule, ...own] : own;
    return limits.length === 0 || this.count(limits, context, own.length > 0);
  }

  private limitsOf(handler: object, host: object): Limit[] {
    const { manager } = this;
    if (manager === MOCKED) return [];
    let limits = this.ofHandlers.get(handler);
    if (limits) return limits;
    limits = policiesOf(handler).flatMap((policy) => policy.stepFor(manager, host).requestLimit ?? []);
    this.ofHandlers.set(handler, limits);
    return limits;
  }

  /** `awaitsMethod`: one of the limits is a decorator's, which will say how the method ended. */
  private async count(
    limits: readonly Limit[],
    context: ExecutionContext,
    awaitsMethod: boolean,
  ): Promise<true> {
    const { request, http, counted = [] } = incomingOf(context);
    try {
      const charges = await Promise.all(
        limits.map((limit) => limit.charge({ args: rawArguments(limit.routed, context, request), request })),
      );
      const tally = await new Tally(this.manager as LockManager, http).count(charges, counted);
      tally.endWithRequest(awaitsMethod);
      noteCounted(context, [...counted, tally]);
      return true;
    } catch (error) {
      if (isRefusal(error)) for (const tally of counted.splice(0)) tally.takeBack();
      http?.refuse(error);
      throw http ? error : forTransport(error, context);
    }
  }
}

function underModuleLimits(context: ExecutionContext): boolean {
  return isRoute(context) && !skipsRateLimits(context.getHandler()) && !skipsRateLimits(context.getClass());
}

import { type CanActivate, type ExecutionContext, Inject, Injectable } from '@nestjs/common';
import { ApplicationConfig } from '@nestjs/core';
import { isRefusal } from '../../core/errors.js';
import { type Injected, LOCK_MANAGER, MOCKED } from '../binding.js';
import { incomingOf, noteCounted } from './incoming.js';
import { policiesOf, type Step } from '../decorators/policy.js';
import { forTransport } from './transport-error.js';

type RequestCounter = NonNullable<Step['countRequest']>;

/** Applies the limits that count requests. A guard sees the route that the router chose, however its path was spelt. */
@Injectable()
export class RequestLimitGuard implements CanActivate {
  private readonly counters = new WeakMap<object, RequestCounter[]>();

  constructor(
    @Inject(LOCK_MANAGER) private readonly manager: Injected,
    @Inject(ApplicationConfig) config: ApplicationConfig,
  ) {
    // Nest adds each `APP_GUARD` only after it has made all providers, so this one is the first.
    config.addGlobalGuard(this);
  }

  canActivate(context: ExecutionContext): true | Promise<true> {
    const handler = context.getHandler();
    let counters = this.counters.get(handler);
    if (!counters) this.counters.set(handler, (counters = this.countersOf(handler, context.getClass())));
    return counters.length === 0 || count(counters, context);
  }

  private countersOf(handler: object, host: object): RequestCounter[] {
    const { manager } = this;
    return manager === MOCKED
      ? []
      : policiesOf(handler).flatMap((policy) => policy.stepFor(manager, host).countRequest ?? []);
  }
}

async function count(counters: RequestCounter[], context: ExecutionContext): Promise<true> {
  const counted: (() => void)[] = [];
  try {
    for (const counter of counters) counted.push(await counter(context));
  } catch (error) {
    if (isRefusal(error)) for (const takeBack of counted) takeBack();
    const { http } = incomingOf(context);
    http?.refuse(error);
    throw http ? error : forTransport(error, context);
  }
  noteCounted(context, counted);
  return true;
}

import { SetMetadata } from '@nestjs/common';

const SKIPS = 'nestjs-locked:skips-rate-limits';

/** Exempts a route from the limits of its controller and of the module, or a controller from those of the module. */
export function SkipRateLimit(): MethodDecorator & ClassDecorator {
  return SetMetadata(SKIPS, true);
}

/** `target` is a handler or a class. */
export function skipsRateLimits(target: object): boolean {
  return Reflect.hasMetadata(SKIPS, target);
}

import { Inject, Injectable } from '@nestjs/common';
import { reasonFor } from '../stores/redis/monitor.js';
import { type Injected, LOCK_MANAGER, MOCKED, needsRealService } from './binding.js';

/** A health check in the form that @nestjs/terminus takes. */
@Injectable()
export class LockHealthIndicator {
  /** @internal */
  @Inject(LOCK_MANAGER) private readonly manager!: Injected;

  /** Down once some key could not be locked for 5 s. It reads what the connections know, and sends nothing. */
  check<Key extends string>(key: Key): Record<Key, { status: 'up' | 'down'; reason?: string }> {
    if (this.manager === MOCKED) throw needsRealService('LockHealthIndicator');
    const outage = this.manager.outage();
    const result = outage ? { status: 'down', reason: reasonFor(outage) } : { status: 'up' };
    return { [key]: result } as Record<Key, { status: 'up' | 'down'; reason?: string }>;
  }
}

import { Inject, Injectable } from '@nestjs/common';
import type { Locker } from '../core/locker.js';
import { LOCKER } from './decorate.js';

/** A health check in the form that @nestjs/terminus takes. */
@Injectable()
export class LockHealthIndicator {
  /** @internal */
  @Inject(LOCKER) private readonly locker!: Locker;

  /** Up while every key can be locked. It reads what the connections know, and sends nothing. */
  check<Key extends string>(key: Key): Record<Key, { status: 'up' | 'down' }> {
    const status = this.locker.desk.store.problem() ? 'down' : 'up';
    return { [key]: { status } } as Record<Key, { status: 'up' | 'down' }>;
  }
}

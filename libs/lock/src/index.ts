export {
  IdempotencyMismatchError,
  LockBusyError,
  LockDeadlockError,
  LockError,
  type LockErrorCode,
  LockLostError,
  LockUnavailableError,
  RateLimitError,
  ResultNotKeptError,
} from './core/errors.js';
export type { LockEvent, QuietEvent, SkipReason } from './core/events.js';
export type { Lock, LockedWork } from './core/lock.js';
export type { LockMeta } from './core/note.js';
export type { LockDefaults, LockOptions } from './core/options.js';
export type { JobState, RateLimitResult } from './core/contract/recipe-store.js';
export type { LockHolder, LockState, LockWaiter } from './core/contract/store.js';
export type { Duration } from './core/values.js';
export { Idempotent, type IdempotentMethodOptions } from './nest/decorators/idempotent.decorator.js';
export { LockHealthIndicator } from './nest/lock.health.js';
export { LockInterceptor } from './nest/request/lock.interceptor.js';
export { LockModule } from './nest/lock.module.js';
export { type AdoptOptions, type ListedLock, type LockKey, LockService } from './nest/lock.service.js';
export { Locked, type LockedOptions } from './nest/decorators/locked.decorator.js';
export type { LockModuleOptions } from './nest/module-options.js';
export type { RateLimitedOptions } from './nest/limits/limit.js';
export type { ModuleRateLimit } from './nest/limits/module-limits.js';
export { Paced, type PacedOptions } from './nest/limits/paced.decorator.js';
export { RateLimited } from './nest/limits/rate-limited.decorator.js';
export { SkipRateLimit } from './nest/limits/skip.decorator.js';
export { RunOnce } from './nest/decorators/run-once.decorator.js';
export type { ListedResult } from './recipes/idempotent/results.js';
export type { CallOutcome, IdempotentOptions } from './recipes/idempotent/terms.js';
export type { ResultType } from './recipes/idempotent/values/classes.js';
export type { Leadership } from './recipes/leader.js';
export type { PaceOptions } from './recipes/limits/pace-terms.js';
export type { PacedWork, Turn } from './recipes/limits/turn.js';
export type { RateLimitOptions } from './recipes/limits/rate-limit.js';
export type { RunOnceOptions, RunOnceResult } from './recipes/jobs/run-once.js';
export { MemoryLockStore } from './stores/memory/memory-store.js';
export type { Credentials } from './stores/redis/connection/connection.js';
export type { RedisTarget } from './stores/redis/connection/target.js';

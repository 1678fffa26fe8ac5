import { ConfigurableModuleBuilder, Global, Module } from '@nestjs/common';
import { type Injected, LOCK_MANAGER, MOCKED } from './binding.js';
import { LockLifecycle } from './lifecycle.js';
import { LockHealthIndicator } from './lock.health.js';
import { LockInterceptor } from './request/lock.interceptor.js';
import { LockService } from './lock.service.js';
import type { LockModuleOptions } from './module-options.js';
import { RequestLimitGuard } from './limits/request-limit.guard.js';

const { ConfigurableModuleClass, MODULE_OPTIONS_TOKEN } = new ConfigurableModuleBuilder<LockModuleOptions>({
  moduleName: 'Lock',
})
  .setClassMethodName('forRoot')
  .build();

function managerOf(locks: Partial<LockService> | undefined): Injected {
  return locks?.manager?.isLockManager === true ? locks.manager : MOCKED;
}

/** Import it once, with `forRoot` or `forRootAsync`. It is global. */
@Global()
@Module({
  providers: [
    {
      provide: LockService,
      inject: [MODULE_OPTIONS_TOKEN],
      useFactory: (options: LockModuleOptions) => new LockService(options),
    },
    { provide: LOCK_MANAGER, inject: [LockService], useFactory: managerOf },
    LockLifecycle,
    RequestLimitGuard,
    LockInterceptor,
    LockHealthIndicator,
  ],
  exports: [LockService, LOCK_MANAGER, LockInterceptor, LockHealthIndicator],
})
export class LockModule extends ConfigurableModuleClass {}

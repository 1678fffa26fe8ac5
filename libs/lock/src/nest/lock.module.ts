import { ConfigurableModuleBuilder, Global, Module } from '@nestjs/common';
import { LOCKER } from './decorate.js';
import { LockLifecycle } from './lifecycle.js';
import { LockHealthIndicator } from './lock.health.js';
import { LockInterceptor } from './lock.interceptor.js';
import { LockService } from './lock.service.js';
import type { LockModuleOptions } from './module-options.js';

const { ConfigurableModuleClass, MODULE_OPTIONS_TOKEN } = new ConfigurableModuleBuilder<LockModuleOptions>({
  moduleName: 'Lock',
})
  .setClassMethodName('forRoot')
  .build();

/** Import it once, with `forRoot` or `forRootAsync`. It is global. */
@Global()
@Module({
  providers: [
    {
      provide: LockService,
      inject: [MODULE_OPTIONS_TOKEN],
      useFactory: (options: LockModuleOptions) => new LockService(options),
    },
    { provide: LOCKER, inject: [LockService], useFactory: (locks: LockService) => locks.locker },
    LockLifecycle,
    LockInterceptor,
    LockHealthIndicator,
  ],
  exports: [LockService, LOCKER, LockInterceptor, LockHealthIndicator],
})
export class LockModule extends ConfigurableModuleClass {}

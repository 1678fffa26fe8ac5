import { RedisModule, RedisService } from '@liaoliaots/nestjs-redis';
import { type DynamicModule, Module, type ModuleMetadata } from '@nestjs/common';
import { ScheduleModule } from '@nestjs/schedule';
import { LockModule, MemoryLockStore } from 'nestjs-locked';
import { Crowd } from './crowd';
import { Database, MemoryDatabase, RedisDatabase } from './database';
import { FamilyController } from './examples/family.controller';
import { JobsController } from './examples/jobs.controller';
import { JobsService } from './examples/jobs.service';
import { LockController } from './examples/lock.controller';
import { PaymentsController } from './examples/payments.controller';
import { BurstController } from './pacing/burst.controller';
import { CallsController } from './pacing/calls.controller';
import { Provider } from './pacing/provider';
import { SETTINGS, type Settings } from './settings';
import { RaceController } from './shop/race.controller';
import { ShopController } from './shop/shop.controller';

/** Short, so that Ctrl-C does not wait long for a request with a large `hold`. */
const shutdownTimeout = '2s';

@Module({
  imports: [ScheduleModule.forRoot()],
  controllers: [
    LockController,
    FamilyController,
    PaymentsController,
    JobsController,
    ShopController,
    RaceController,
    CallsController,
    BurstController,
  ],
  providers: [Crowd, JobsService, Provider],
})
export class DemoModule {
  static with(settings: Settings): DynamicModule {
    const { imports, providers = [] } = settings.redisUrl ? onRedis(settings.redisUrl) : inMemory();
    return {
      module: DemoModule,
      imports,
      providers: [...providers, { provide: SETTINGS, useValue: settings }],
    };
  }
}

function onRedis(url: string): ModuleMetadata {
  return {
    imports: [
      RedisModule.forRoot({
        readyLog: false,
        errorLog: false,
        config: {
          url,
          maxRetriesPerRequest: 1,
          // Without it, a read or write of the demo's own would wait for ever on a Redis that hangs.
          commandTimeout: 4000,
          // LockModule reports an outage once; this client would report every attempt to reconnect.
          onClientCreated: (client) => client.on('error', () => {}),
        },
      }),
      LockModule.forRootAsync({
        inject: [RedisService],
        useFactory: (redis: RedisService) => ({ redis: redis.getOrThrow(), shutdownTimeout }),
      }),
    ],
    providers: [{ provide: Database, useClass: RedisDatabase }],
  };
}

function inMemory(): ModuleMetadata {
  return {
    imports: [LockModule.forRoot({ store: new MemoryLockStore(), shutdownTimeout })],
    providers: [{ provide: Database, useClass: MemoryDatabase }],
  };
}

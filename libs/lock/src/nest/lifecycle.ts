import {
  type BeforeApplicationShutdown,
  Inject,
  Injectable,
  type OnApplicationShutdown,
  type OnModuleInit,
} from '@nestjs/common';
import { MetadataScanner, ModulesContainer } from '@nestjs/core';
import { classRules } from './decorate.js';
import { LockService } from './lock.service.js';
import { documentResponses } from './swagger.js';

/** Ties the service to the application's start and end, and finds the classes that use the decorators. */
@Injectable()
export class LockLifecycle implements OnModuleInit, BeforeApplicationShutdown, OnApplicationShutdown {
  constructor(
    @Inject(LockService) private readonly locks: LockService,
    @Inject(ModulesContainer) private readonly modules: ModulesContainer,
  ) {
    const [own, second] = [...modules.values()].filter(({ providers }) => providers.has(LockLifecycle));
    // With two, a decorator and an injected service could lock the same key in different stores.
    if (second)
      throw new Error(
        'nestjs-locked: LockModule is imported twice. It is global: import it once, in the root module',
      );
    // Nest starts the most distant module first and stops it last, so other modules' hooks can use locks.
    own.distance = Infinity;
    for (const module of modules.values()) {
      // Here, because a Swagger document is made before any hook runs.
      for (const { metatype } of module.controllers.values()) {
        const prototype = metatype?.prototype as Record<string, object>;
        if (classRules(prototype).length === 0) continue;
        for (const name of new MetadataScanner().getAllMethodNames(prototype))
          documentResponses(prototype[name]);
      }
    }
  }

  async onModuleInit(): Promise<void> {
    for (const module of this.modules.values()) {
      for (const { instance } of [...module.controllers.values(), ...module.providers.values()]) {
        // Binding checks the decorators now, and serves `useFactory` and `useValue`, which get no injection.
        if (typeof instance !== 'object' || instance === null) continue;
        if (classRules(Object.getPrototypeOf(instance) as object | null).length > 0)
          this.locks.bind(instance);
      }
    }
    await this.locks.start();
  }

  beforeApplicationShutdown(): Promise<void> {
    return this.locks.drain();
  }

  onApplicationShutdown(): Promise<void> {
    return this.locks.close();
  }
}

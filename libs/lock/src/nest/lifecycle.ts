import type { Server } from 'node:net';
import {
  type BeforeApplicationShutdown,
  Inject,
  Injectable,
  type OnApplicationBootstrap,
  type OnApplicationShutdown,
  type OnModuleInit,
} from '@nestjs/common';
import { ApplicationConfig, HttpAdapterHost, MetadataScanner, ModulesContainer } from '@nestjs/core';
import { bind, bindOnDemand, type Injected, LOCK_MANAGER, MOCKED } from './binding.js';
import { inheritClassPolicies } from './decorators/class-decorator.js';
import { addEntries, addListenerEntries } from './decorators/entry.js';
import { classPolicies } from './decorators/policy.js';
import { findSchedulers } from './jobs/cron-ticks.js';
import { addOverrideEntries } from './jobs/schedule.js';
import { LockService } from './lock.service.js';
import { findReaders } from './replay/find-readers.js';
import { noteContext } from './request/route-entry.js';
import { documentResponses } from './swagger.js';
import { watchInterceptors } from './transactions/interceptors.js';
import { watchTransactions } from './transactions/packages.js';

type Module = ModulesContainer extends Map<string, infer Each> ? Each : never;

/** Ties the service to the application's start and end, and finds the classes that use the decorators. */
@Injectable()
export class LockLifecycle
  implements OnModuleInit, OnApplicationBootstrap, BeforeApplicationShutdown, OnApplicationShutdown
{
  private readonly own: Module;
  private readonly stopBindingOnDemand = bindOnDemand(this);

  constructor(
    @Inject(LockService) private readonly locks: LockService,
    @Inject(LOCK_MANAGER) private readonly manager: Injected,
    @Inject(ModulesContainer) private readonly modules: ModulesContainer,
    @Inject(HttpAdapterHost) private readonly http: HttpAdapterHost,
    @Inject(ApplicationConfig) private readonly config: ApplicationConfig,
  ) {
    const [own, second] = [...modules.values()].filter(({ providers }) => providers.has(LockLifecycle));
    // With two, a decorator and an injected service could lock the same key in different stores.
    if (second) {
      throw new Error(
        'nestjs-locked: LockModule is imported twice. It is global: import it once, in the root module',
      );
    }
    this.own = own;
    // Here, because Nest reads the routes, and Swagger makes its document, before any hook runs.
    const controllers = [...modules.values()].flatMap(({ controllers }) => classesOf(controllers));
    const all = [...controllers, ...[...modules.values()].flatMap(({ providers }) => classesOf(providers))];
    for (const type of all) {
      inheritClassPolicies(type);
      addEntries(type.prototype);
      addOverrideEntries(type);
    }
    for (const { prototype } of controllers.filter((type) => classPolicies(type.prototype).length > 0)) {
      for (const name of new MetadataScanner().getAllMethodNames(prototype))
        documentResponses(Reflect.get(prototype, name) as object);
    }
    const watchGlobalInterceptors = manager === MOCKED ? undefined : watchInterceptors(manager, all, config);
    config.addGlobalGuard({
      // No hook runs between `app.useGlobalInterceptors()` and the building of the handlers. But Nest reads each
      // handler's guards before its interceptors, so this getter runs in time.
      get canActivate() {
        watchGlobalInterceptors?.();
        return noteContext.canActivate;
      },
    });
  }

  /** Checks the decorators, and serves `useFactory` and `useValue`, which get no injection. */
  bindProviders(): void {
    const instances = [...this.modules.values()].flatMap(instancesOf);
    if (this.manager !== MOCKED) {
      findSchedulers(this.manager, instances);
      watchTransactions(this.manager, instances);
    }
    for (const instance of instances) {
      const prototype = Object.getPrototypeOf(instance) as object | null;
      // Again, since a tracing package may have wrapped a method meanwhile.
      addEntries(prototype);
      if (classPolicies(prototype).length > 0) bind(instance, this.manager);
      if (this.manager !== MOCKED) addListenerEntries(this.manager, prototype);
    }
  }

  async onModuleInit(): Promise<void> {
    this.stopBindingOnDemand();
    this.bindProviders();
    if (this.manager !== MOCKED) await this.locks.start();
  }

  onApplicationBootstrap(): void {
    if (this.manager !== MOCKED) findReaders(this.manager, this.modules, this.config);
  }

  async beforeApplicationShutdown(): Promise<void> {
    if (this.manager === MOCKED) return;
    // Nest would give up the port only after this hook, and the process that replaces this one needs it.
    const server = this.http.httpAdapter?.getHttpServer() as Server | undefined;
    if (this.manager.busy && server?.listening && !this.laterHookMayServe()) server.close();
    await this.locks.drain();
  }

  async onApplicationShutdown(): Promise<void> {
    this.stopBindingOnDemand();
    if (this.manager !== MOCKED) await this.locks.close();
  }

  /** Nest 10 runs some modules' hooks after ours, and one such as Terminus's waits there for traffic to move away. */
  private laterHookMayServe(): boolean {
    return [...this.modules.values()]
      .filter(({ distance, isGlobal }) => !isGlobal && distance >= this.own.distance)
      .flatMap(instancesOf)
      .some((instance) => 'beforeApplicationShutdown' in instance);
  }
}

function classesOf(wrappers: Module['providers']): { prototype: object }[] {
  return [...wrappers.values()].flatMap(({ metatype }) => metatype ?? []);
}

function instancesOf({ controllers, providers }: Module): object[] {
  const instances = [...controllers.values(), ...providers.values()].map(({ instance }) => instance);
  return instances.filter(
    (instance): instance is object => typeof instance === 'object' && instance !== null,
  );
}

import type { Server } from 'node:net';
import {
  type BeforeApplicationShutdown,
  Inject,
  Injectable,
  type OnApplicationShutdown,
  type OnModuleInit,
} from '@nestjs/common';
import { ApplicationConfig, HttpAdapterHost, MetadataScanner, ModulesContainer } from '@nestjs/core';
import { bind, bindOnDemand, type Injected, LOCK_MANAGER, MOCKED } from './binding.js';
import { findSchedulers } from './jobs/cron-ticks.js';
import {
  bypassInterceptor,
  decoratedChain,
  meetInterceptors,
  noteContext,
  restoreHandlers,
} from './request/direct-route.js';
import { encloseInterceptors } from './transactions/enclosing.interceptor.js';
import { LockService } from './lock.service.js';
import { limitSubclassRoutes } from './decorators/rate-limited.decorator.js';
import { classRules } from './decorators/rules.js';
import { addOverrideEntries } from './jobs/schedule.js';
import { documentResponses } from './swagger.js';

type Module = ModulesContainer extends Map<string, infer Each> ? Each : never;

/** Ties the service to the application's start and end, and finds the classes that use the decorators. */
@Injectable()
export class LockLifecycle implements OnModuleInit, BeforeApplicationShutdown, OnApplicationShutdown {
  private readonly own: Module;
  private readonly stopBindingOnDemand = bindOnDemand(this);

  constructor(
    @Inject(LockService) private readonly locks: LockService,
    @Inject(LOCK_MANAGER) private readonly manager: Injected,
    @Inject(ModulesContainer) private readonly modules: ModulesContainer,
    @Inject(HttpAdapterHost) private readonly http: HttpAdapterHost,
    @Inject(ApplicationConfig) config: ApplicationConfig,
  ) {
    const [own, second] = [...modules.values()].filter(({ providers }) => providers.has(LockLifecycle));
    // With two, a decorator and an injected service could lock the same key in different stores.
    if (second) {
      throw new Error(
        'nestjs-locked: LockModule is imported twice. It is global: import it once, in the root module',
      );
    }
    this.own = own;
    config.addGlobalGuard(noteContext);
    // Here, because Nest reads the routes, and Swagger makes its document, before any hook runs.
    const controllers = [...modules.values()].flatMap(({ controllers }) => classesOf(controllers));
    const all = [...controllers, ...[...modules.values()].flatMap(({ providers }) => classesOf(providers))];
    for (const type of all) {
      decoratedChain(type.prototype).forEach(restoreHandlers);
      limitSubclassRoutes(type);
      addOverrideEntries(type);
    }
    for (const { prototype } of controllers) {
      // An inherited route stays where it is. As a method of the subclass, Nest would match it before the others.
      decoratedChain(prototype).forEach(bypassInterceptor);
      if (classRules(prototype).length === 0) continue;
      for (const name of new MetadataScanner().getAllMethodNames(prototype))
        documentResponses(Reflect.get(prototype, name) as object);
    }
    for (const { prototype } of all) decoratedChain(prototype).forEach(meetInterceptors);
    for (const rule of all.flatMap(({ prototype }) => classRules(prototype))) rule.encloseDecorators();
    encloseInterceptors(all, config);
  }

  /** Checks the decorators, and serves `useFactory` and `useValue`, which get no injection. */
  bindProviders(): void {
    const instances = [...this.modules.values()].flatMap(instancesOf);
    if (this.manager !== MOCKED) findSchedulers(this.manager, instances);
    for (const instance of instances) {
      const prototype = Object.getPrototypeOf(instance) as object | null;
      // Again, for a resolver that a factory has made, or that a tracing package has wrapped since.
      decoratedChain(prototype).forEach(meetInterceptors);
      for (const rule of classRules(prototype)) rule.encloseDecorators();
      if (classRules(prototype).length > 0) bind(instance, this.manager);
    }
  }

  async onModuleInit(): Promise<void> {
    this.stopBindingOnDemand();
    this.bindProviders();
    if (this.manager !== MOCKED) await this.locks.start();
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

// A Nest application with one route, locked or made idempotent in one of several ways.
import { createRequire } from 'node:module';
import { OURS, ourLibrary } from '../contenders.mjs';
import { connect, meter, serve } from './serve.mjs';

const require = createRequire(import.meta.url);
require('reflect-metadata');
const { Controller, Get, Inject, Module, Param, Post, UseInterceptors } = require('@nestjs/common');
const { NestFactory } = require('@nestjs/core');

const adapters = {
  express: () => new (require('@nestjs/platform-express').ExpressAdapter)(),
  fastify: () => new (require('@nestjs/platform-fastify').FastifyAdapter)(),
};

const order = async (id) => ({ id });

const lockedRoutes = {
  [OURS](redis) {
    const { LockModule, Locked } = ourLibrary();
    return { imports: [LockModule.forRoot({ redis })], decorators: [Locked('order:{param.id}')] };
  },
  'nest-redlock'(redis) {
    const { RedlockModule, Redlock } = require('@anchan828/nest-redlock');
    return {
      imports: [RedlockModule.register({ clients: [redis] })],
      decorators: [Redlock((_target, id) => `order:${id}`)],
    };
  },
  'with-lock'(redis) {
    const { LockModule, LockService } = ourLibrary();
    return {
      imports: [LockModule.forRoot({ redis })],
      inject: LockService,
      handler(id) {
        return this.locks.withLock(`order:${id}`, () => order(id));
      },
    };
  },
  interceptor: () => ({ decorators: [UseInterceptors({ intercept: (_context, next) => next.handle() })] }),
  unlocked: () => ({}),
};

const idempotentRoutes = {
  [OURS](redis) {
    const { LockModule, Idempotent } = ourLibrary();
    const decorators = [Idempotent('order:{header.idempotency-key}', { shared: true })];
    return { imports: [LockModule.forRoot({ redis })], route: Post, decorators };
  },
  'node-idempotency'({ options: { host, port } }) {
    const { NodeIdempotencyModule, Idempotent } = require('@node-idempotency/nestjs');
    const storage = { adapter: 'redis', options: { socket: { host, port } } };
    return {
      imports: [NodeIdempotencyModule.forRootAsync({ storage })],
      route: Post,
      decorators: [Idempotent()],
    };
  },
};

/** An idempotent route with a lock inside it. The peer has no lock, so it gets that of @anchan828/nest-redlock. */
function idempotentAndLocked(name, redis) {
  const outer = idempotentRoutes[name](redis);
  const inner = lockedRoutes[name === OURS ? OURS : 'nest-redlock'](redis);
  const imports = name === OURS ? outer.imports : [...outer.imports, ...inner.imports];
  return { ...outer, imports, decorators: [...outer.decorators, ...inner.decorators] };
}

/** Applies the decorators in the order in which TypeScript would. */
function moduleOf({ imports = [], route = Get, decorators = [], handler = order, inject }) {
  class Orders {}
  const { prototype } = Orders;
  prototype.find = handler;
  if (inject) Inject(inject)(prototype, 'locks');
  Reflect.defineMetadata('design:paramtypes', [String], prototype, 'find');
  Param('id')(prototype, 'find', 0);
  const method = Object.getOwnPropertyDescriptor(prototype, 'find');
  const decorated = Reflect.decorate([route(':id'), ...decorators], prototype, 'find', method);
  Object.defineProperty(prototype, 'find', decorated);
  Controller('orders')(Orders);

  class App {}
  Module({ imports, controllers: [Orders] })(App);
  return App;
}

let app;
let used;

serve({
  async open({ name, address, load }) {
    const routes = load.startsWith('idempotent') ? idempotentRoutes : lockedRoutes;
    const redis = await connect(address);
    const root = moduleOf(load.includes('-locked-') ? idempotentAndLocked(name, redis) : routes[name](redis));
    app = await NestFactory.create(root, adapters[load.split('-').at(-1)](), { logger: ['error', 'warn'] });
    await app.listen(0, '127.0.0.1');
  },
  begin() {
    used = meter();
    return app.getHttpServer().address().port;
  },
  end: () => used(),
});

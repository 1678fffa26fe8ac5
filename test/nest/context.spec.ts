import { AsyncLocalStorage, AsyncResource } from 'node:async_hooks';
import { Controller, Get, UseInterceptors } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { Locked, LockModule, MemoryLockStore } from 'nestjs-locked';
import request from 'supertest';

it("a locked route keeps other interceptors' async context, and leaves Node's bind as it was", async () => {
  const nodesBind = AsyncResource.bind;
  const storage = new AsyncLocalStorage<string>();
  const adding = (name) => ({
    intercept: (_, next) => storage.run(`${storage.getStore() ?? ''}/${name}`, () => next.handle()),
  });
  const seen = () => ({ context: storage.getStore(), untouched: AsyncResource.bind === nodesBind });

  @Controller()
  @UseInterceptors(adding('outer'))
  class Routes {
    @Get('last')
    @Locked('last')
    async last() {
      return seen();
    }

    @Get('between')
    @UseInterceptors(adding('inner'))
    @Locked('between')
    async between() {
      return seen();
    }
  }

  const imports = [LockModule.forRoot({ store: new MemoryLockStore() })];
  const module = await Test.createTestingModule({ imports, controllers: [Routes] }).compile();
  const app = await module.createNestApplication().init();
  try {
    await request(app.getHttpServer()).get('/last').expect({ context: '/outer', untouched: true });
    await request(app.getHttpServer()).get('/between').expect({ context: '/outer/inner', untouched: true });
    expect(AsyncResource.bind).toBe(nodesBind);
  } finally {
    await app.close();
  }
});

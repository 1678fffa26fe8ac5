import { AsyncLocalStorage } from 'node:async_hooks';
import { Controller, Get, UseInterceptors } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { Locked, LockModule, MemoryLockStore } from 'nestjs-locked';
import request from 'supertest';

it("a locked route keeps other interceptors' async context", async () => {
  const storage = new AsyncLocalStorage<string>();
  const adding = (name) => ({
    intercept: (_, next) => storage.run(`${storage.getStore() ?? ''}/${name}`, () => next.handle()),
  });
  const seen = () => ({ context: storage.getStore() });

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
    await request(app.getHttpServer()).get('/last').expect({ context: '/outer' });
    await request(app.getHttpServer()).get('/between').expect({ context: '/outer/inner' });
  } finally {
    await app.close();
  }
});

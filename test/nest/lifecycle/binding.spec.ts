import { Controller, Get, Inject, Injectable, Scope } from '@nestjs/common';
import { REQUEST } from '@nestjs/core';
import { Locked } from 'nestjs-locked';
import { gate, platforms, send, startApp, startContext } from '../harness';

describe('finding the LockService', () => {
  class Counter {
    @Locked('counter', { wait: 0, onBusy: () => 'busy' })
    async add() {
      return 'added';
    }
  }
  @Injectable()
  class Inherits extends Counter {}
  @Injectable()
  class Overrides extends Counter {
    @Locked('another')
    override async add() {
      return super.add();
    }
  }

  it.each([
    ['useFactory', { useFactory: async () => new Counter() }],
    ['useValue', { useValue: new Counter() }],
    ['a subclass', { useClass: Inherits }],
    ['a subclass that overrides the method', { useClass: Overrides }],
    ['a transient class', { useClass: Counter, scope: Scope.TRANSIENT }],
    ['a request-scoped class', { useClass: Counter, scope: Scope.REQUEST }],
  ])('works for %s', async (_, provider) => {
    const { app, locks } = await startContext({ providers: [{ provide: 'counter', ...provider }] });
    const counter = await app.resolve<Counter>('counter');
    expect(await counter.add()).toBe('added');
    await locks.acquire('counter', { renew: false });
    expect(await counter.add()).toBe('busy');
  });

  it.each(platforms)('works for a request-scoped controller on %s', async (platform) => {
    const finish = gate();
    @Controller({ scope: Scope.REQUEST })
    class Scoped {
      constructor(@Inject(REQUEST) private readonly request: any) {}
      @Get()
      @Locked('scoped')
      async greet() {
        await finish;
        return this.request.query.name;
      }
    }
    const { http, reaches } = await startApp({ platform, controllers: [Scoped] });
    const responses = ['ann', 'bob'].map((name) => send(http.get('/').query({ name })));
    await reaches('scoped', 1, 1);
    finish.open();
    expect((await Promise.all(responses)).map(({ text }) => text)).toEqual(['ann', 'bob']);
  });

  it('refuses to run on an instance made with new, and names bind, which makes it work', async () => {
    const { locks } = await startContext();
    const counter = new Counter();
    await expect(counter.add()).rejects.toThrow(/Counter\.add.*bind/s);
    expect(locks.bind(counter)).toBe(counter);
    expect(await counter.add()).toBe('added');
    await expect(new Counter().add()).rejects.toThrow(/bind/);
    expect(JSON.stringify(counter)).toBe('{}');
  });

  it('keeps two applications in one process apart', async () => {
    const one = await startContext({ providers: [Inherits] });
    const two = await startContext({ providers: [Inherits] });
    await one.locks.acquire('counter', { renew: false });
    expect(await one.app.get(Inherits).add()).toBe('busy');
    expect(await two.app.get(Inherits).add()).toBe('added');
  });
});

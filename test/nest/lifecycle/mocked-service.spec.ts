import { Controller, Get, Injectable } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { Locked, LockModule, LockService, RateLimited, RunOnce } from 'nestjs-locked';
import request from 'supertest';
import { failureOf } from '../../support/deployment';

const work = jest.fn(async () => 'ran');

@Injectable()
class Payments {
  constructor(private readonly locks: LockService) {}

  byHand() {
    return this.locks.withLock('order', () => 'paid');
  }

  @Locked('order')
  async pay() {
    return work();
  }

  @RateLimited('order', { limit: 1, per: '1h' })
  async remind() {
    return work();
  }

  @RunOnce('order', { per: '1h' })
  async report() {
    return work();
  }
}

@Controller()
class Checkout {
  constructor(private readonly payments: Payments) {}

  @Get('by-hand')
  byHand() {
    return this.payments.byHand();
  }

  @Get('locked')
  @Locked('order')
  async locked() {
    return work();
  }
}

const withLock = async (_key: string, task: () => unknown) => task();
const methods = Object.getOwnPropertyNames(LockService.prototype).filter((name) => name !== 'constructor');

describe.each([
  ['one method', () => ({ withLock })],
  [
    'a stub for every method',
    () => ({ ...Object.fromEntries(methods.map((name) => [name, jest.fn()])), withLock }),
  ],
  [
    'a stub for any name',
    () =>
      new Proxy({ withLock, then: undefined }, { get: (own, name) => (name in own ? own[name] : jest.fn()) }),
  ],
])('with a mock of LockService that has %s', (_, mock) => {
  const compile = () =>
    Test.createTestingModule({
      imports: [LockModule.forRoot({ redis: undefined })],
      controllers: [Checkout],
      providers: [Payments],
    })
      .overrideProvider(LockService)
      .useValue(mock())
      .compile();

  it('the application starts, uses the mock, and closes', async () => {
    const app = await (await compile()).createNestApplication({ logger: false }).init();
    try {
      await request(app.getHttpServer()).get('/by-hand').expect(200, 'paid');
      await request(app.getHttpServer()).get('/locked').expect(500);
      expect(work).not.toHaveBeenCalled();
    } finally {
      await app.close();
    }
  });

  it.each([
    ['before', false],
    ['after', true],
  ])('a decorated method says that it needs a real one, %s init()', async (_, init) => {
    const module = await compile();
    if (init) await module.init();

    for (const name of ['pay', 'remind', 'report']) {
      const { message } = await failureOf(module.get(Payments)[name]());
      expect(message).toContain(`Payments.${name}`);
      expect(message).toMatch(/real `?LockService/);
    }
    expect(work).not.toHaveBeenCalled();
    await module.close();
  });
});

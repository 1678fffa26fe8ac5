import { Injectable, Module } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { LockBusyError, Locked, LockModule, LockService, MemoryLockStore } from 'nestjs-locked';
import { afterTest } from './harness';

@Injectable()
class Stock {
  left = 1;
  @Locked('stock', { wait: '1s' })
  async buy() {
    const left = this.left;
    await Promise.resolve();
    if (left === 0) return 'sold out';
    this.left = left - 1;
    return 'bought';
  }
}
const race = (stock: Stock) => Promise.all([stock.buy(), stock.buy()]);

describe("a user's test without Redis", () => {
  it('locks through Test.createTestingModule, with no init()', async () => {
    const module = await Test.createTestingModule({
      imports: [LockModule.forRoot({ store: new MemoryLockStore() })],
      providers: [Stock],
    }).compile();
    afterTest(() => module.close());
    expect(await race(module.get(Stock))).toEqual(['bought', 'sold out']);
  });

  it("swaps the LockService of the application's own module, which then reads no Redis options", async () => {
    @Module({ imports: [LockModule.forRoot({ redis: undefined })], providers: [Stock] })
    class AppModule {}
    const module = await Test.createTestingModule({ imports: [AppModule] })
      .overrideProvider(LockService)
      .useValue(new LockService({ store: new MemoryLockStore() }))
      .compile();
    afterTest(() => module.close());
    await module.init();
    expect(await race(module.get(Stock))).toEqual(['bought', 'sold out']);
  });

  it('locks a class made with new, with nothing to start or close', async () => {
    const locks = new LockService({ store: new MemoryLockStore() });
    expect(await race(locks.bind(new Stock()))).toEqual(['bought', 'sold out']);
  });

  it('plays another instance with a second service on the same store', async () => {
    const store = new MemoryLockStore();
    const stock = new LockService({ store }).bind(new Stock());
    await using held = await new LockService({ store }).acquire('stock');
    jest.useFakeTimers();
    afterTest(() => jest.useRealTimers());
    const outcome = stock.buy().catch((error) => error);
    await jest.advanceTimersByTimeAsync(3000);
    jest.useRealTimers();
    expect(await outcome).toBeInstanceOf(LockBusyError);
    expect(held.signal.aborted).toBe(false);
  });
});

import { Injectable } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Idempotent, Locked, MemoryLockStore } from 'nestjs-locked';
import { throttleAsync } from 'utils-decorators';
import { afterTest, AppSpec, complaints, logged, startContext, useRedis } from '../../nest/harness';
import { watchedWork } from '../../support/overlaps';
import { placements, stack } from './packages';

const redis = useRedis();

async function start(
  decorators: unknown[],
  work: (event: object) => unknown,
  lock: AppSpec['lock'] = redis.options,
) {
  @Injectable()
  class Stock {
    @stack(...decorators)
    async onSold(event: { item: string; order: number }) {
      await work(event);
    }
  }
  const started = await startContext({ lock, imports: [EventEmitterModule.forRoot()], providers: [Stock] });
  const sell = (order: number) => started.app.get(EventEmitter2).emitAsync('sold', { item: 'tea', order });
  return { ...started, sell };
}

const onSold = () => OnEvent('sold');

describe.each(placements({ '@OnEvent': onSold }))('with $name', ({ around }) => {
  it('the events of two instances take turns', async () => {
    const { seen, work } = watchedWork();
    const instance = () => start(around(Locked('stock:{0.item}')), work);
    const fleet = [await instance(), await instance()];
    await Promise.all([1, 2, 3, 4].map((order) => fleet[order % 2].sell(order)));
    expect([seen, complaints()]).toEqual([{ runs: 4, overlaps: 0 }, []]);
  });

  it('an event that comes twice is handled once', async () => {
    const { seen, work } = watchedWork();
    const { sell } = await start(around(Idempotent('sold:{0.order}')), work);
    await Promise.all([1, 1, 2].map(sell));
    expect([seen.runs, complaints()]).toEqual([2, []]);
  });
});

describe.each([
  ...placements({ '@OnEvent': onSold }),
  { name: '@throttleAsync between @OnEvent and ours', around: (ours) => [onSold(), throttleAsync(10), ours] },
])('as nobody can retry an event, with $name', ({ around }) => {
  function startOnFakeTime(work: () => unknown) {
    jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate'] });
    const lock = { store: new MemoryLockStore() };
    return start(around(Locked('stock:{0.item}')), work, lock).finally(() => afterTest(jest.useRealTimers));
  }

  it('ten events that take a second each all run', async () => {
    const work = jest.fn(() => new Promise((resolve) => setTimeout(resolve, 1000)));
    const { sell } = await startOnFakeTime(work);
    const handled = Promise.all(Array.from({ length: 10 }, (_, order) => sell(order)));
    await jest.advanceTimersByTimeAsync(11_000);
    await handled;
    expect([work.mock.calls.length, complaints()]).toEqual([10, []]);
  });

  it('an event waits for ten minutes, and is then logged with its key', async () => {
    const work = jest.fn();
    const { sell, locks } = await startOnFakeTime(work);
    await locks.acquire('stock:tea', { renew: false, ttl: '1h' });
    const handled = sell(1);
    await jest.advanceTimersByTimeAsync(599_000);
    expect([(await locks.inspect('stock:tea')).waiting, complaints()]).toEqual([1, []]);
    await jest.advanceTimersByTimeAsync(2000);
    await handled;
    expect(logged(/stock:tea/)).toHaveLength(1);
    expect(work).not.toHaveBeenCalled();
  });
});

import { Injectable } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Idempotent, LockDeadlockError, Locked, MemoryLockStore, Paced } from 'nestjs-locked';
import { throttleAsync } from 'utils-decorators';
import {
  afterTest,
  AppSpec,
  complaints,
  eventually,
  failureOf,
  logged,
  startContext,
  useRedis,
} from '../../nest/harness';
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

describe('a listener that calls a paced method, on an event from inside a turn of the same key', () => {
  async function startProvider() {
    const calls: string[] = [];
    @Injectable()
    class Provider {
      @Paced('provider', { concurrency: 1 })
      async call(name: string, during?: () => Promise<unknown>) {
        await during?.();
        calls.push(name);
      }

      @OnEvent('called', { suppressErrors: false })
      async report() {
        await this.call('report');
      }
    }
    const imports = [EventEmitterModule.forRoot()];
    const { app } = await startContext({ lock: redis.options, imports, providers: [Provider] });
    return { provider: app.get(Provider), events: app.get(EventEmitter2), calls };
  }

  it('waits for a turn of its own after emit', async () => {
    const { provider, events, calls } = await startProvider();
    await provider.call('first', async () => events.emit('called'));
    await eventually(() => expect(calls).toEqual(['first', 'report']));
  });

  it('is refused as a deadlock if the turn awaits it', async () => {
    const { provider, events } = await startProvider();
    const awaitEvent = async () => void (await events.emitAsync('called'));
    expect(await failureOf(provider.call('first', awaitEvent))).toBeInstanceOf(LockDeadlockError);
  });
});

// Unsubscribing from `from(promise)` does not stop the work behind the promise.
import { get } from 'node:http';
import { Controller, Get, Injectable, Sse } from '@nestjs/common';
import { Lock, Locked, LockService } from 'nestjs-locked';
import { defer, from, isObservable, lastValueFrom, mergeMap, Observable, of } from 'rxjs';
import { Subject, take, timeout } from 'rxjs';
import request from 'supertest';
import { attempt, ENDLESS, gate, now, PATIENT, onEachPlatform, scenario, serve } from '../support/deployment';
import { SLACK, TTL, until, World } from '../support/deployment';

type Work = () => Observable<unknown>;

class Payments {
  @Locked('{0}')
  declared(_key: string, work: Work): Observable<unknown> {
    return work();
  }

  @Locked('{0}')
  inferred(_key: string, work: Work) {
    return work();
  }

  @Locked('{0}')
  async promised(_key: string, work: Work) {
    return work();
  }
}

const flat = (result: Promise<unknown>) =>
  from(result).pipe(mergeMap((value) => (isObservable(value) ? value : of(value))));

const calls: Record<string, (locks: LockService, key: string, work: Work) => Observable<unknown>> = {
  withLock: (locks, key, work) => flat(locks.withLock(key, work)),
  'a @Locked method': (locks, key, work) => locks.bind(new Payments()).inferred(key, work),
  'an async @Locked method': (locks, key, work) => flat(locks.bind(new Payments()).promised(key, work)),
  'a @Locked method declared as Observable': (locks, key, work) =>
    locks.bind(new Payments()).declared(key, work),
};

const endings: Record<string, (source: Subject<unknown>) => void> = {
  'gives a value': (source) => source.next('paid'),
  completes: (source) => source.complete(),
  fails: (source) => source.error(new Error('declined')),
};

for (const [name, call] of Object.entries(calls)) {
  const subscribed = async (world: World, options: object, ...operators: any[]) => {
    const locks = await world.service(await world.shared(), options);
    const source = new Subject();
    let lock: Lock;
    const stream = call(locks, world.key, () => ((lock = locks.current()), source));
    const subscription = stream.pipe(...(operators as [])).subscribe();
    await until(() => source.observed, 'the subscription');
    return { locks, source, subscription, signal: lock.signal };
  };

  for (const [ending, end] of Object.entries(endings)) {
    scenario(
      `${name} keeps its lock after an unsubscribe, until the source ${ending}`,
      ['single'],
      async (world) => {
        const { locks, source, subscription, signal } = await subscribed(world, ENDLESS);

        subscription.unsubscribe();

        expect(await attempt(locks, world.key, { wait: 300 })).toBe('LOCK_BUSY');
        expect(signal.aborted).toBe(false);
        end(source);
        expect(await attempt(locks, world.key, { wait: 5000 })).toBe('ran');
        expect(source.observed).toBe(false);
      },
    );
  }

  scenario(
    `${name} signals a source that is silent for a ttl after an unsubscribe`,
    ['single'],
    async (world) => {
      const { locks, source, subscription, signal } = await subscribed(world, { ttl: TTL });
      let toldAt: number;
      signal.addEventListener('abort', () => (toldAt = now()));

      const leftAt = now();
      subscription.unsubscribe();

      expect(await locks.withLock(world.key, () => toldAt !== undefined, { wait: PATIENT })).toBe(true);
      expect(signal.reason).toMatchObject({ code: 'LOCK_LOST' });
      expect(toldAt - leftAt).toBeLessThan(TTL + SLACK);
      expect(source.observed).toBe(false);
    },
  );

  scenario(`${name} holds its lock until take(1) has its value, and no longer`, ['single'], async (world) => {
    const { locks, source } = await subscribed(world, ENDLESS, take(1));
    expect(await attempt(locks, world.key)).toBe('LOCK_BUSY');

    source.next('paid');

    expect(await attempt(locks, world.key, { wait: 5000 })).toBe('ran');
    expect(source.observed).toBe(false);
  });
}

onEachPlatform('a route that times out starts no payment beside the last', async (world, platform) => {
  const finish = gate<string>();
  const charge = jest.fn(() => finish.opened);

  @Injectable()
  class Bank {
    @Locked(() => world.key)
    pay(): Observable<string> {
      return from(charge());
    }
  }

  @Controller()
  class Checkout {
    constructor(private readonly bank: Bank) {}

    @Get()
    pay() {
      return this.bank.pay().pipe(timeout(50));
    }
  }

  const spec = { platform, lock: ENDLESS, controllers: [Checkout], providers: [Bank] };
  const { app, url } = await serve(world, spec);
  const timesOut = () => request(url).get('/').expect(500);
  // On a slow machine a request may time out before it has the lock.
  await until(async () => (await timesOut()) && charge.mock.calls.length > 0, 'the first payment');

  for (let more = 0; more < 3; more++) await timesOut();

  expect(charge).toHaveBeenCalledTimes(1);
  finish.open('paid');
  expect(await lastValueFrom(app.get(Bank).pay())).toBe('paid');
});

onEachPlatform('an @Sse route frees its lock as soon as the client leaves', async (world, platform) => {
  const source = new Subject<MessageEvent>();

  @Controller()
  class Feed {
    @Sse()
    @Locked(() => world.key)
    watch(): Observable<MessageEvent> {
      return defer(() => source);
    }
  }

  const { url, locks } = await serve(world, { platform, lock: ENDLESS, controllers: [Feed] });
  const client = get(url, { agent: false }).on('error', () => {});
  world.defer(() => client.destroy());
  await until(() => source.observed, 'the subscription');
  expect(await attempt(locks, world.key)).toBe('LOCK_BUSY');

  client.destroy();

  expect(await attempt(locks, world.key, { wait: 5000 })).toBe('ran');
  expect(source.observed).toBe(false);
});

// UTF-8 cannot encode half of a surrogate pair, so Redis would see every such half as U+FFFD.
import { Body, Controller, Post } from '@nestjs/common';
import { Locked, LockService, MemoryLockStore, RateLimited, RunOnce } from 'nestjs-locked';
import request from 'supertest';
import { allAre, attempt, forAll, hold, onEachPlatform, scenario, serve } from '../support/deployment';

const BROKEN = ['\ud800', '\udfff', 'a\ud83dz', '\udd12\ud83d', '🔒\udd12'];

/** How a call ended: 'refused' for a TypeError that names `option`. */
const refusal = (option: RegExp, call: () => unknown) =>
  (async () => call())().then(
    () => 'accepted',
    (error) => (error instanceof TypeError && option.test(error.message) ? 'refused' : error),
  );

async function expectEveryCallToRefuse(locks: LockService, stem: string) {
  const work = jest.fn();

  class Orders {
    @Locked('{0}')
    async template(key: string) {
      work(key);
    }

    @Locked((key: string) => key)
    async computed(key: string) {
      work(key);
    }
  }

  const calls: Record<string, (key: string) => unknown> = {
    withLock: (key) => locks.withLock(key, work),
    'withLock on several keys': (key) => locks.withLock([stem, key], work),
    acquire: (key) => locks.acquire(`${key}:acquire`),
    tryAcquire: (key) => locks.tryAcquire(`${key}:try`),
    release: (key) => locks.release(key, 'id'),
    inspect: (key) => locks.inspect(key),
    forceRelease: (key) => locks.forceRelease(`${key}:force`),
    rateLimit: (key) => locks.rateLimit(key, { limit: 1, per: '1h' }),
    runOnce: (key) => locks.runOnce(key, work, { per: '1h' }),
    lead: (key) => locks.lead(key, work).stop(),
    'a template': (key) => locks.bind(new Orders()).template(key),
    'a key function': (key) => locks.bind(new Orders()).computed(key),
  };
  for (const broken of BROKEN) {
    const outcomes = await forAll(calls, (call) => refusal(/key/, () => call(stem + broken)));
    expect(outcomes).toEqual(allAre(calls, 'refused'));
  }
  expect(work).not.toHaveBeenCalled();
}

scenario('every call refuses a key with a lone surrogate', ['single'], async (world) =>
  expectEveryCallToRefuse(await world.service(await world.shared()), world.key),
);

it.concurrent('the memory store refuses the same keys', async () => {
  const locks = new LockService({ store: new MemoryLockStore(), shutdownTimeout: 0 });
  await expectEveryCallToRefuse(locks, 'key').finally(() => locks.close());
});

scenario('a prefix with a lone surrogate is refused', ['single'], async (world) => {
  const server = await world.shared();
  const locks = await world.service(server);
  for (const prefix of BROKEN) {
    expect({
      module: await refusal(/prefix/, () => new LockService({ ...server.lockOptions, prefix })),
      list: await refusal(/prefix/, () => locks.list(prefix)[Symbol.asyncIterator]().next()),
    }).toEqual({ module: 'refused', list: 'refused' });
  }
});

scenario('whole pairs, and U+FFFD itself, name different locks', ['single'], async (world) => {
  const locks = await world.service(await world.shared());
  const holder = await hold(locks, `${world.key}🔒`);

  expect(await attempt(locks, `${world.key}🔒`)).toBe('LOCK_BUSY');
  for (const other of ['🔓', '\ufffd', '\ufffd\ufffd'])
    expect(await attempt(locks, world.key + other)).toBe('ran');
  expect(await holder.finish()).toBe('done');
});

onEachPlatform('a request whose key has a lone surrogate gets 400', async (world, platform) => {
  const work = jest.fn();

  @Controller()
  class Orders {
    @Post('locked')
    @Locked('order:{body.id}')
    async locked(@Body('id') id: string) {
      work(id);
    }

    @Post('limited')
    @RateLimited('order:{body.id}', { limit: 100, per: '1h' })
    async limited(@Body('id') id: string) {
      work(id);
    }

    @Post('once')
    @RunOnce('order:{body.id}', { per: '1h' })
    async once(@Body('id') id: string) {
      work(id);
    }
  }

  const { url } = await serve(world, { platform, lock: { prefix: world.key }, controllers: [Orders] });
  for (const path of ['/locked', '/limited', '/once']) {
    for (const id of BROKEN) await request(url).post(path).send({ id }).expect(400);
    await request(url).post(path).send({ id: '🔒' }).expect(201);
  }
  expect(work.mock.calls).toEqual([['🔒'], ['🔒'], ['🔒']]);
});

// No quiet period is longer than 30 s, whatever the ttl. These tests have to let that much time pass.
import { ALONE, attempt, follow, hold, now, scenario, SLACK, sleep, until } from '../faults/harness';
import { restart, TOPOLOGIES, withoutFailover } from '../recovery/losses';
import { startProxy } from '../support/network/proxy';

const ttl = '10m';
const OUT_OF_TOUCH = 30_000;

scenario(
  'a long lease that a snapshot brought back blocks no key a minute later',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { a, b } = await world.pair(server, { ttl });
    const permit = `${world.key}:permit`;
    const ended = [await hold(a, world.key), await hold(a, permit, { limit: 2 })];
    await server.client.save();
    for (const holder of ended) await holder.finish();
    await server.restart({ snapshot: true });
    await world.granting(b);

    await sleep(2 * OUT_OF_TOUCH + SLACK);

    await hold(b, permit, { limit: 2 });
    expect(await attempt(b, world.key, { wait: 5000 })).toBe('ran');
    expect(await attempt(b, permit, { limit: 2, wait: 5000 })).toBe('ran');
  },
);

scenario("forceRelease frees a dead holder's long lease", ['single'], async (world) => {
  const server = await world.start();
  const [instance, other] = await Promise.all([world.instance(server), world.service(server)]);
  await instance.run(async ({ locks }, key, ttl) => void (await locks.acquire(key, { ttl })), world.key, ttl);
  await instance.kill();

  await other.forceRelease(world.key);

  expect(await attempt(other, world.key, { wait: OUT_OF_TOUCH + SLACK })).toBe('ran');
});

scenario('a process that is blocked for 40 s keeps a lease of ten minutes', TOPOLOGIES, async (world) => {
  const topology = await withoutFailover(world);
  const [instance, other] = await Promise.all([world.instance(topology), world.service(topology)]);

  const ending = instance.run(
    ({ locks, emit, sleep }, key, ttl) => {
      const work = async (lock) => {
        emit('entered');
        await sleep(0);
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 40_000);
        await lock.extend();
        return lock.signal.aborted ? 'told' : 'kept';
      };
      return locks.withLock(key, work, { ttl, wait: 30_000 }).catch((error) => error.code);
    },
    world.key,
    ttl,
  );
  await instance.event('entered');

  expect(await attempt(other, world.key, { wait: 35_000 })).toBe('LOCK_BUSY');
  expect(await ending).toBe('kept');
});

scenario(
  'a holder of ten minutes that is cut off during a restart is told first',
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);
    const { a, b, routeA } = await world.pair(topology);
    const holder = await hold(a, world.key, { ttl });

    routeA.refuse();
    await restart(world, topology);

    expect(await follow(b, holder)).toBe(ALONE);
    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

scenario(
  'a holder that is out of touch for 30 s is told, and one in touch is not',
  ['single'],
  async (world) => {
    const { a, b, routeA } = await world.pair(await world.start());
    const inTouch = await hold(b, `${world.key}:other`, { ttl });
    const holder = await hold(a, world.key, { ttl });

    routeA.blackhole();
    const cutAt = now();

    await until(() => !holder.inside(), 'the signal', OUT_OF_TOUCH + SLACK);
    expect(now() - cutAt).toBeGreaterThan(OUT_OF_TOUCH * 0.9);
    expect(await attempt(b, `${world.key}:other`, { wait: 2 * SLACK })).toBe('LOCK_BUSY');
    expect([await holder.finish(), await inTouch.finish()]).toEqual(['LOCK_LOST', 'done']);
  },
);

scenario('work that blocks for 11 s at a time keeps a lease of ten minutes', ['single'], async (world) => {
  const instance = await world.instance(await world.start());

  const ending = instance.run(
    ({ locks, sleep }, key, ttl) => {
      const work = async () => {
        for (let piece = 0; piece < 4; piece++) {
          Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 11_000);
          await sleep(0);
        }
        return 'kept';
      };
      return locks.withLock(key, work, { ttl }).catch((error) => error.code);
    },
    world.key,
    ttl,
  );

  expect(await ending).toBe('kept');
});

// Node can run one timer after another without reading its sockets, so a pause between two blocks may be no more.
scenario(
  'a lease of ten minutes is kept if its renewal waits behind an unread heartbeat for 22 s',
  ['single'],
  async (world) => {
    const proxy = world.own(await startProxy(await world.start()));
    const instance = await world.instance({ lockOptions: { redis: proxy.url } });
    await instance.run(
      async (context, key, ttl) =>
        void (context.lock = await context.locks.acquire(key, { ttl, wait: 30_000 })),
      world.key,
      ttl,
    );
    await proxy.when('requests', '\r\ninfo\r\n', () => proxy.hold('replies'));

    const ending = instance.run(async ({ lock, emit, sleep }) => {
      const block = (span) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, span);
      const pause = sleep(10_500);
      emit('blocked');
      block(11_000);
      await pause;
      block(22_000);
      return lock.extend().then(
        () => 'kept',
        (error) => error.code,
      );
    });
    await instance.event('blocked');
    proxy.heal();
    proxy.delay(50);

    expect(await ending).toBe('kept');
  },
);

scenario('a waiter that is handed the lock has its whole lease of ten minutes', ['single'], async (world) => {
  const server = await world.start();
  const [instance, other] = await Promise.all([world.instance(server), world.service(server)]);
  const first = await hold(other, world.key);
  const ending = instance.run(
    ({ locks, emit }, key, ttl) => {
      const work = () => {
        emit('entered');
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 15_000);
        return 'kept';
      };
      return locks.withLock(key, work, { ttl, wait: 30_000 }).catch((error) => error.code);
    },
    world.key,
    ttl,
  );
  await world.queued(other);

  await first.finish();
  await instance.event('entered');

  expect(await attempt(other, world.key, { wait: 11_000 })).toBe('LOCK_BUSY');
  expect(await ending).toBe('kept');
});

// A user's tests share one process, and some of them leave locks behind or fake the timers.
import type { LockService } from 'nestjs-locked';
import { startRedis } from '../support/servers';
import { attempt, outcome, sleep, told } from '../support/deployment';

let server: Awaited<ReturnType<typeof startRedis>>;
beforeAll(async () => void (server = await startRedis()));
afterAll(() => server.stop());

// Each test has its own copy of the library, so that state which it does share cannot reach the next test.
let library: typeof import('nestjs-locked');
beforeEach(async () => {
  jest.resetModules();
  library = await import('nestjs-locked');
  (await import('@nestjs/common')).Logger.overrideLogger(false);
});

const services: LockService[] = [];
afterEach(async () => {
  jest.useRealTimers();
  await Promise.all(services.splice(0).map((locks) => soon(locks.close())));
});

const soon = (call: Promise<unknown>) => Promise.race([call, sleep(5000, 'never ended', { ref: false })]);

function service(options: object) {
  services.unshift(new library.LockService({ ...options, shutdownTimeout: 0 }));
  return services[0];
}

const memory = () => ({ store: new library.MemoryLockStore() });

describe.each([
  ['the memory store', memory],
  ['Redis', () => server.lockOptions],
])('a service on %s', (_, options) => {
  it('keeps its own time after another left a lease under fake timers', async () => {
    jest.useFakeTimers();
    await new library.LockService(memory()).acquire('left behind', { ttl: 100 });
    jest.useRealTimers();

    const locks = service(options());
    expect(await soon(locks.start())).toBeUndefined();
    await using held = await locks.acquire('held', { ttl: 1500, wait: '30s' });
    const fixed = await locks.acquire('fixed', { ttl: 2000, renew: false });
    const [wait, lease] = await Promise.all([
      soon(attempt(locks, held.key, { wait: 200 })),
      soon(told(fixed).then(() => 'signalled')),
    ]);

    expect({ wait, lease }).toEqual({ wait: 'LOCK_BUSY', lease: 'signalled' });
    // It has outlived its first lease by now.
    expect(await held.release()).toBe(true);
  });

  it('does not keep a later service from following fake timers', async () => {
    await service(options()).acquire('left on real timers', { ttl: 1000, wait: '30s' });

    jest.useFakeTimers();
    const locks = new library.LockService(memory());
    await locks.acquire('held');
    const ended = jest.fn();
    void outcome(locks.acquire('held', { wait: 3000 })).then(ended);
    await jest.advanceTimersByTimeAsync(3000);

    expect(ended).toHaveBeenCalledWith('LOCK_BUSY');
  });
});

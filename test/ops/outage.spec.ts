import { Controller, Get } from '@nestjs/common';
import { HealthCheck, HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { Locked, LockHealthIndicator } from 'nestjs-locked';
import { afterTest, complaints, eventually, logs, startApp, startContext, useRedis } from '../nest/harness';
import { startProxy } from '../support/proxy';

const redis = useRedis();

async function throughProxy() {
  const proxy = await startProxy(redis.server);
  afterTest(() => proxy.stop());
  return { proxy, lock: { ...redis.options, redis: proxy.url } };
}

@Controller()
class Routes {
  constructor(
    private readonly health: HealthCheckService,
    private readonly locks: LockHealthIndicator,
  ) {}
  @Get('health')
  @HealthCheck()
  check() {
    return this.health.check([() => this.locks.check('locks')]);
  }
  @Get('locked')
  @Locked('key', { wait: 0 })
  async locked() {}
}
const spec = { imports: [TerminusModule.forRoot({ logger: false })], controllers: [Routes] };

describe('the health check', () => {
  it.each(['refuse', 'blackhole'])('is up, down while Redis is away (%s), then up again', async (fault) => {
    const { proxy, lock } = await throughProxy();
    const { http } = await startApp({ lock, ...spec });
    expect((await http.get('/health').expect(200)).body.info).toMatchObject({ locks: { status: 'up' } });
    proxy[fault]();
    const down = await eventually(() => http.get('/health').expect(503));
    expect(down.body.error).toMatchObject({ locks: { status: 'down' } });
    expect(down.text).not.toMatch(new RegExp(`127\\.0\\.0\\.1|${proxy.port}`));
    proxy.heal();
    await eventually(() => http.get('/health').expect(200));
  });
});

describe("Nest's logger", () => {
  it('hears once that Redis went and once that it is back, however many calls fail', async () => {
    const { proxy, lock } = await throughProxy();
    const { http } = await startApp({ lock, ...spec });
    logs.length = 0;
    proxy.refuse();
    await Promise.all(Array.from({ length: 30 }, () => http.get('/locked').expect(503)));
    await eventually(() => expect(complaints()).toMatchObject([{ text: expect.stringContaining('Redis') }]));
    proxy.heal();
    await eventually(() => http.get('/locked').expect(200));
    await eventually(() => expect(logs).toHaveLength(2));
    expect(logs[1].text).toMatch(/Redis.*back/);
  });

  it('hears of a lost lock by its key, as text, and not of each of 200 lost together', async () => {
    const { locks } = await startContext({ lock: { ...redis.options, ttl: '1s' } });
    const lose = async (keys: string[]) => {
      const held = await Promise.all(keys.map((key) => locks.acquire(key)));
      await redis.server.client.del(keys.map((key) => redis.options.prefix + key));
      await eventually(() => expect(held.every(({ signal }) => signal.aborted)).toBe(true));
    };
    await lose(['order\n\u001b[2J\u009b:7']);
    expect(complaints()).toMatchObject([{ text: expect.stringMatching(/lost.*order|order.*lost/i) }]);
    expect(complaints()[0].text).not.toMatch(/\p{Cc}/u);
    await lose(Array.from({ length: 200 }, (_, i) => `order:${i}`));
    expect(complaints().length).toBeLessThan(10);
  });

  it('hears once of a lock that is held for over a minute', async () => {
    // The memory store needs no real time to pass.
    const { locks } = await startContext();
    jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate', 'queueMicrotask'] });
    afterTest(() => jest.useRealTimers());
    await locks.withLock('report', async () => {
      await jest.advanceTimersByTimeAsync(59_000);
      expect(complaints()).toEqual([]);
      await jest.advanceTimersByTimeAsync(240_000);
    });
    expect(complaints()).toMatchObject([{ level: 'warn', text: expect.stringMatching(/report.*minute/) }]);
  });

  it('hears nothing of busy locks and ordinary holds', async () => {
    const { locks } = await startContext({ lock: redis.options });
    await locks.withLock('key', async () => {});
    await using held = await locks.acquire('key');
    await expect(locks.acquire(held.key, { wait: 0 })).rejects.toMatchObject({ code: 'LOCK_BUSY' });
    expect(await locks.withLock('own', () => locks.tryAcquire('own'))).toBeNull();
    expect(complaints()).toEqual([]);
  });
});

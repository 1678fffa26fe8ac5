import { Controller, Get } from '@nestjs/common';
import { HealthCheck, HealthCheckService, TerminusModule } from '@nestjs/terminus';
import { Locked, LockHealthIndicator } from 'nestjs-locked';
import {
  afterTest,
  complaints,
  eventually,
  failureOf,
  logged,
  logs,
  startApp,
  startContext,
  useRedis,
} from '../nest/harness';
import { startProxy } from '../support/network/proxy';
import { startRedis } from '../support/servers';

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
    expect(down.body.error).toMatchObject({
      locks: { status: 'down', reason: expect.stringMatching(/reached/) },
    });
    expect(down.text).not.toMatch(new RegExp(`127\\.0\\.0\\.1|${proxy.port}`));
    proxy.heal();
    await eventually(() => http.get('/health').expect(200));
  });

  it('tells a fault in the set-up from a quiet period', async () => {
    const server = await startRedis();
    afterTest(() => server.stop());
    const proxy = await startProxy(server);
    afterTest(() => proxy.stop());
    const { http } = await startApp({ lock: { redis: server.url }, ...spec });
    const { locks } = await startContext({ lock: { redis: proxy.url, ttl: '30s' } });
    // A quiet period waits only for instances that have taken a lock.
    await locks.withLock('order:7', () => {}, { wait: '30s' });
    const gives = (reason: RegExp) =>
      eventually(async () => expect((await http.get('/health')).body.error.locks.reason).toMatch(reason));

    await server.client.config('SET', 'maxmemory', '100mb', 'maxmemory-policy', 'allkeys-lru');
    await gives(/not set up/);
    // The quiet period waits for the instance that is cut off.
    proxy.refuse();
    await server.restart();
    await gives(/quiet period/);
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

  it('hears of a second outage that follows the first at once', async () => {
    const { proxy, lock } = await throughProxy();
    await startContext({ lock });
    logs.length = 0;
    for (const [index, change] of ['refuse', 'heal', 'refuse', 'heal'].entries()) {
      proxy[change]();
      await eventually(() => expect(logs).toHaveLength(index + 1));
    }
    expect(logs.map(({ level }) => level)).toEqual(['error', 'log', 'error', 'log']);
  });

  it('hears of every lost key, as text, up to 100 in a minute, and then how many more there were', async () => {
    const { locks, close } = await startContext({ lock: { ...redis.options, ttl: '3s' } });
    const lose = async (keys: string[]) => {
      const held = await Promise.all(keys.map((key) => locks.acquire(key)));
      await redis.server.client.del(keys.map((key) => redis.options.prefix + key));
      await eventually(() => expect(held.every(({ signal }) => signal.aborted)).toBe(true));
    };
    await lose(['order\n\u001b[2J\u009b:7', 'invoice:8']);
    expect([logged(/order.*:7.*lost/), logged(/invoice:8.*lost/)]).toMatchObject([[{}], [{}]]);
    for (const { text } of complaints()) expect(text).not.toMatch(/\p{Cc}/u);
    await lose(Array.from({ length: 200 }, (_, i) => `order:${i}`));
    expect(new Set(complaints().map(({ text }) => text)).size).toBe(100);
    await close();
    expect(complaints().slice(100)).toMatchObject([{ text: expect.stringMatching(/ 102 more .*lost/) }]);
  });

  it("hears a lost lock's label and meta, as text, and the other keys of its call", async () => {
    const { locks } = await startContext({
      lock: { ...redis.options, meta: () => ({ user: 'a\u009b\u202eb' }) },
    });
    await using held = await locks.acquire(['from', 'to'], { label: 'transfer\n' });
    await locks.forceRelease(held.keys[1]);
    await eventually(() =>
      expect(complaints().map(({ text }) => text)).toEqual([
        expect.stringContaining(
          '"to" was lost: it was released by force (transfer\\u000a {"user":"a\\u009b\\u202eb"})',
        ),
        expect.stringContaining('"from" was lost with "to"'),
      ]),
    );
  });

  it('hears of each key that a call chain waits for while holding it, but not of each repeat', async () => {
    const { locks } = await startContext({ lock: redis.options });
    for (const key of ['one', 'two', 'one'])
      await failureOf(locks.withLock(key, () => locks.acquire(key, { wait: 0 })));
    expect(complaints().map(({ text }) => /"(.*)"/.exec(text)[1])).toEqual(['one', 'two']);
  });

  it('hears once of each lock held for over a minute, and of the rest when that minute ends', async () => {
    // The memory store needs no real time to pass.
    const { locks } = await startContext();
    jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate', 'queueMicrotask'] });
    afterTest(() => jest.useRealTimers());
    const keys = Array.from({ length: 105 }, (_, i) => `report:${i}`);
    await locks.withLock(keys, async () => {
      await jest.advanceTimersByTimeAsync(59_000);
      expect(complaints()).toEqual([]);
      await jest.advanceTimersByTimeAsync(30_000);
      expect(logged(/report:\d+.*minute/)).toHaveLength(100);
      await jest.advanceTimersByTimeAsync(210_000);
    });
    expect(complaints().slice(100)).toMatchObject([
      { level: 'warn', text: expect.stringMatching(/ 5 more .*report/) },
    ]);
    await locks.withLock('later', () => jest.advanceTimersByTimeAsync(70_000));
    expect(logged(/later.*minute/)).toHaveLength(1);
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

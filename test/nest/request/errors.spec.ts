import { ArgumentsHost, Catch, Controller, Get, Injectable, Param, UseFilters } from '@nestjs/common';
import { LockBusyError, Locked, LockError, LockService, RateLimited } from 'nestjs-locked';
import { startProxy } from '../../support/network/proxy';
import { afterTest, eventually, logged, platforms, startApp, useRedis } from '../harness';

const redis = useRedis({ password: 'secret-password' });

@Catch(LockError)
class OwnFilter {
  catch(error: LockBusyError, host: ArgumentsHost) {
    const body = { busy: error instanceof LockBusyError, key: error.key };
    host.switchToHttp().getResponse().status(423).send(body);
  }
}

@Injectable()
class Inner {
  constructor(private readonly locks: LockService) {}
  @Locked('secret-key', { wait: 0 })
  async busy() {}
  @RateLimited('secret-key', { limit: 1, per: '1h' })
  async limited() {}
  @Locked('secret-key', { ttl: '1s' })
  async lost() {
    await this.locks.forceRelease('secret-key');
    await eventually(() => expect(this.locks.current().signal.aborted).toBe(true));
    return 'secret-result';
  }
  @Locked('secret-key')
  async deadlock() {
    await this.locks.acquire('secret-key', { wait: 20 });
  }
}

@Controller()
class Routes {
  constructor(private readonly inner: Inner) {}
  @Get('busy')
  @Locked('secret-key', { wait: 0 })
  async busy() {}
  @Get('limited')
  @RateLimited('secret-key', { limit: 1, per: '1h' })
  async limited() {}
  @Get('decorated/:method')
  @Locked('another')
  async decorated(@Param('method') method: string) {
    return this.inner[method]();
  }
  @Get('bare/:method')
  bare(@Param('method') method: string) {
    return this.inner[method]();
  }
  @Get('filtered')
  @UseFilters(OwnFilter)
  @Locked('secret-key', { wait: 0 })
  async filtered() {}
}

const app = { controllers: [Routes], providers: [Inner] };
const everything = ({ text, headers }) => text + JSON.stringify(headers);

describe.each(platforms)('an error on %s', (platform) => {
  const start = () => startApp({ platform, lock: redis.options, ...app });

  it('is 409 for a busy lock, with Retry-After on decorated routes', async () => {
    const { http, locks } = await start();
    await locks.acquire('secret-key', { renew: false });
    for (const path of ['/busy', '/decorated/busy', '/bare/busy']) {
      const response = await http.get(path).expect(409);
      expect(response.body).toMatchObject({
        statusCode: 409,
        code: 'LOCK_BUSY',
        message: 'Failed to acquire lock',
      });
      expect(everything(response)).not.toContain('secret');
      if (path !== '/bare/busy') expect(response.headers['retry-after']).toMatch(/^([1-9]|10)$/);
    }
  });

  it('is 429 over a rate limit, with the seconds until a call is allowed', async () => {
    const { http } = await start();
    const before = performance.now();
    await http.get('/limited').expect(200);
    const response = await http.get('/limited').expect(429);
    const elapsed = (performance.now() - before) / 1000;
    expect(response.body).toMatchObject({ statusCode: 429, code: 'RATE_LIMITED' });
    expect(Number(response.headers['retry-after'])).toBeGreaterThanOrEqual(3600 - elapsed);
    expect(Number(response.headers['retry-after'])).toBeLessThanOrEqual(3601);
    expect(everything(response)).not.toContain('secret');
    await http.get('/bare/limited').expect(429);
  });

  it.each([
    ['lost', 'LOCK_LOST'],
    ['deadlock', 'LOCK_DEADLOCK'],
  ])('is 500 for %s, with the key in the log only and no invitation to retry', async (method, code) => {
    const { http } = await start();
    for (const route of ['decorated', 'bare']) {
      const response = await http.get(`/${route}/${method}`).expect(500);
      expect(response.body).toMatchObject({ statusCode: 500, code });
      expect(response.headers['retry-after']).toBeUndefined();
      expect(everything(response)).not.toContain('secret');
    }
    expect(logged(/secret-key/)).not.toEqual([]);
  });

  it("reaches the application's own filter with its class and key", async () => {
    const { http, locks } = await start();
    await locks.acquire('secret-key', { renew: false });
    await http.get('/filtered').expect(423, { busy: true, key: 'secret-key' });
  });
});

it('is 503 on both platforms while Redis is down, and shows no key, host or password', async () => {
  const proxy = await startProxy(redis.server);
  afterTest(() => proxy.stop());
  const lock = { redis: proxy.url.replace('//', '//:secret-password@'), wait: 0 };
  const apps = await Promise.all(platforms.map((platform) => startApp({ platform, lock, ...app })));
  proxy.refuse();
  const check = async ({ http }: (typeof apps)[0], path: string) => {
    const response = await http.get(path).expect(503);
    expect(response.body).toMatchObject({ statusCode: 503, code: 'LOCK_UNAVAILABLE' });
    expect(everything(response)).not.toMatch(new RegExp(`secret|127\\.0\\.0\\.1|${proxy.port}`));
    if (path !== '/bare/busy') expect(response.headers['retry-after']).toMatch(/^[1-9]\d*$/);
  };
  await Promise.all(
    apps.flatMap((one) => ['/busy', '/limited', '/bare/busy'].map((path) => check(one, path))),
  );
  expect(logged(/secret-password/)).toEqual([]);
});

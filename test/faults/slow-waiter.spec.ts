import { LockService } from 'nestjs-locked';
import { startRedis, startRoute } from '../support/servers';
import { until } from '../support/wait';

it('a waiter whose every grant arrives too late to use does not keep the lock from others', async () => {
  const server = await startRedis();
  const route = await startRoute(server);
  const slow = new LockService({ ...route.lockOptions, ttl: 1000 });
  const other = new LockService({ ...server.lockOptions, ttl: 1000 });
  try {
    await Promise.all([slow.start(), other.start()]);
    // Over half a lease, and under a whole one.
    route.delay(550, 'replies');
    const outcome = slow.withLock('key', () => 'ran', { wait: Infinity }).catch((error) => error);
    await until(() => server.client.exists('lock:key'));

    expect(await other.withLock('key', () => 'ran', { wait: 10_000 })).toBe('ran');
    expect(await outcome).toMatchObject({ code: 'LOCK_UNAVAILABLE' });
  } finally {
    await Promise.all([slow.close(), other.close()]);
    await Promise.all([route.stop(), server.stop()]);
  }
});

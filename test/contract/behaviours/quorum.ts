import { FREE, until } from '../helpers';
import { onQuorum } from '../stores';

describe('a quorum', () => {
  onQuorum('permits, rate limits and run-once jobs are refused by name', async ({ a, key }) => {
    const work = jest.fn();
    await expect(a.withLock(key, work, { limit: 2 })).rejects.toThrow(/`limit`.*`quorum`/);
    await expect(a.tryAcquire(key, { limit: 2 })).rejects.toThrow(/`limit`.*`quorum`/);
    await expect(a.rateLimit(key, { limit: 1, per: '1s' })).rejects.toThrow(/`rateLimit`.*`quorum`/);
    await expect(a.runOnce(key, work, { per: '1s' })).rejects.toThrow(/`runOnce`.*`quorum`/);
    expect(work).not.toHaveBeenCalled();
    expect(await a.inspect(key)).toEqual(FREE);
  });

  onQuorum('a limit of 1 is an ordinary lock', async ({ a, b, key }) => {
    expect(await a.withLock(key, () => b.tryAcquire(key), { limit: 1 })).toBeNull();
  });

  onQuorum('inspect gives the time for which a majority holds the lock', async ({ a, b, key, topology }) => {
    const { servers } = topology;
    const name = `lock:${key}`;
    const lock = await a.acquire(key, { ttl: '1m', renew: false });
    const before = await Promise.all(servers.map(({ client }) => until(() => client.dumpBuffer(name))));
    // Each member in turn is put back to where it was before the extension.
    for (const [index, { client }] of servers.entries()) {
      await lock.extend('1h');
      await Promise.all(servers.map((each) => until(async () => (await each.client.pttl(name)) > 60_000)));
      await client.restore(name, 60_000, before[index], 'REPLACE');
      await until(
        async () => (await b.inspect(key)).holders[0].expiresIn > 60_000,
        'the extension to show',
        3000,
      );
    }
    // What only a minority knows of does not count.
    await servers[0].client.restore(name, 60_000, before[0], 'REPLACE');
    expect((await b.inspect(key)).holders[0].expiresIn).toBeLessThanOrEqual(60_000);
    await lock.release();
  });

  onQuorum('what is left on a minority is no lease to release or force', async ({ a, b, key, topology }) => {
    const name = `lock:${key}`;
    const clients = topology.servers.map(({ client }) => client);
    const { id } = await a.acquire(key, { ttl: '1m', renew: false });
    const leases = await Promise.all(clients.map((client) => until(() => client.dumpBuffer(name))));
    expect(await b.release(key, id)).toBe(true);
    for (const [index, client] of clients.entries()) {
      for (const end of [() => b.release(key, id), () => b.forceRelease(key)]) {
        // Also lets every member catch up.
        await b.inspect(key);
        await Promise.all(clients.map((each) => each.del(name)));
        await client.restore(name, 60_000, leases[index], 'REPLACE');
        expect(await end()).toBe(false);
      }
    }
  });
});

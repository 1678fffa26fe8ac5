import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { LockLostError, LockUnavailableError } from 'nestjs-locked';
import { failureOf, FREE, freed, gate, openedUp, until } from '../helpers';
import { onAll, onServers } from '../stores';
import { useEverything } from '../use-everything';

describe('shutdown, and what is left behind', () => {
  onAll('close refuses waiters and newcomers, and lets running work finish', async ({ b, key, instance }) => {
    const locks = await instance({ shutdownTimeout: '30s' });
    const entered = gate();
    const finish = gate<string>();
    const running = locks.withLock(key, () => (entered.open(), finish.opened));
    await entered.opened;
    const waiter = failureOf(locks.acquire(key));
    await locks.inspect(key);

    const closed = locks.close();
    const error = await waiter;
    expect(error).toBeInstanceOf(LockUnavailableError);
    expect(error).toMatchObject({ code: 'LOCK_UNAVAILABLE', key, retryAfter: expect.any(Number) });
    expect(error.getStatus()).toBe(503);
    finish.open('done');
    expect(await running).toBe('done');
    await closed;
    await freed(b, key);
    await expect(locks.tryAcquire(key)).rejects.toThrow(LockUnavailableError);
    expect(await b.inspect(key)).toEqual(FREE);
  });

  onAll(
    'work past shutdownTimeout is told, and its lease is left to run out',
    async ({ b, key, instance }) => {
      const locks = await instance({ shutdownTimeout: '20ms' });
      const lock = await locks.acquire(key);
      await locks.close();
      expect(lock.signal.reason).toBeInstanceOf(LockLostError);
      expect(await b.tryAcquire(key)).toBeNull();
    },
  );

  onServers('idle locks leave no keys', async ({ key, store, topology, instance }) => {
    const names = async () => {
      const all = await Promise.all(topology.servers.map(({ client }) => client.keys(`${key}*`)));
      // The index still names the fixed lease of an hour that was ended early.
      return all.flat().filter((name) => !/~locked:(record:|server:|seal:|index$)/.test(name));
    };
    const locks = await instance({ prefix: key });
    await locks.withLock('one', async () => expect(await names()).toContain(`${key}one`));
    await useEverything(locks, 'key', store === 'quorum');
    await until(async () => (await names()).length === 0, 'the keys to go', 6000);
  });

  it('idle locks leave no claims in the process', async () => {
    const { locks, table } = openedUp();
    await useEverything(locks, 'key', false);
    expect([table.waiters.size, table.holders.size, table.queues.size]).toEqual([0, 0, 0]);
  });

  onAll(
    'Node exits after close, and with the memory store even without it',
    async ({ key, store, topology }) => {
      const options = store === 'memory' ? null : topology.lockOptions;
      const args = [require.resolve('../use-and-exit.js'), key, JSON.stringify(options)];
      const { stdout } = await promisify(execFile)(process.execPath, args, { timeout: 50_000 });
      expect(stdout).toBe('done\n');
    },
  );
});

import { listed, sleep } from '../helpers';
import { onServers, type Stage } from '../stores';

/** Runs a command as another program would, on the Redis key of a lock: on its primary, or on each of a quorum. */
async function other({ store, topology, key }: Stage, command: string, ...args: unknown[]) {
  const name = `lock:${key}`;
  const primary = await (topology.currentPrimary?.() ?? topology.primaryOf?.(name) ?? topology);
  const servers = store === 'quorum' ? topology.servers : [primary];
  return Promise.all(servers.map(({ client }) => client.call(command, name, ...args)));
}

describe('other programs on the same key', () => {
  onServers('a plain SET NX lock keeps us out until it is deleted', async (stage) => {
    const { a, key } = stage;
    await other(stage, 'set', 'theirs', 'NX', 'PX', 60_000);
    expect(await a.tryAcquire(key)).toBeNull();
    const work = jest.fn();
    const waiter = a.withLock(key, work);
    await sleep(100);
    expect(work).not.toHaveBeenCalled();
    await other(stage, 'del');
    await waiter;
    expect(work).toHaveBeenCalledTimes(1);
  });

  onServers('our lock keeps a plain SET NX lock out', async (stage) => {
    const answers = await stage.a.withLock(stage.key, () =>
      other(stage, 'set', 'theirs', 'NX', 'PX', 60_000),
    );
    expect(answers.filter((answer) => answer === 'OK').length).toBeLessThan(answers.length / 2);
  });

  for (const [kind, write] of Object.entries({
    text: ['set', 'x'],
    hash: ['hset', 'x', 1],
    list: ['rpush', 'x'],
  })) {
    onServers(`unrelated data (a ${kind}) is never changed or listed`, async (stage) => {
      const { a, key } = stage;
      await other(stage, ...(write as [string]));
      const before = await other(stage, 'dump');
      expect(await a.tryAcquire(key, { wait: 20 })).toBeNull();
      expect([await a.forceRelease(key), await a.release(key, 'x')]).toEqual([false, false]);
      expect(await listed(a, key)).toEqual([]);
      expect(await other(stage, 'dump')).toEqual(before);
      expect(new Set(await other(stage, 'pttl'))).toEqual(new Set([-1]));
    });
  }
});

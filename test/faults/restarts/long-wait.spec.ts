import { openedUp } from '../../contract/helpers';
import { sleep } from '../harness';

// A quiet period lasts for the longest lease that instances have reported.
it('a long lease is reported when it begins, however long it was waited for', async () => {
  const { locks, table } = openedUp({ ttl: 1000 });
  try {
    const first = await locks.acquire('key');
    const waiting = locks.acquire('key', { ttl: 2000, renew: false, wait: Infinity });
    await sleep(2100);
    await first.release();
    await waiting;

    expect(table.longestLease()).toBe(2000);
  } finally {
    await locks.close();
  }
});

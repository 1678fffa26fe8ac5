import { FREE } from '../helpers';
import { onQuorum } from '../stores';

describe('what a quorum cannot promise', () => {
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
});

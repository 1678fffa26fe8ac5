import { LockLostError } from 'nestjs-locked';
import { expectGrowing, FREE, freed, gate, now, sleep, told, until } from '../../helpers';
import { logOf, onAll } from '../../stores';

describe('lead', () => {
  onAll('one leads at a time, and `stop` hands over when its work has ended', async ({ a, b, key }) => {
    const events = [];
    const tokens = [];
    const work = (name) => async (lock) => {
      events.push(`${name} starts`);
      tokens.push(lock.token);
      await told(lock);
      await sleep(20);
      events.push(`${name} ends`);
    };
    // A hand-over that waited for the lease would not happen in this test's time.
    const first = a.lead(key, work('a'), { ttl: '1h' });
    expect(first.isLeader).toBe(false);
    await until(() => first.isLeader);
    const second = b.lead(key, work('b'));
    await b.inspect(key);
    expect(second.isLeader).toBe(false);

    const stopped = first.stop();
    expect(first.isLeader).toBe(false);
    await stopped;
    await until(() => second.isLeader);
    await second.stop();
    expect(events).toEqual(['a starts', 'a ends', 'b starts', 'b ends']);
    expectGrowing(tokens);
    await freed(a, key);
  });

  onAll(
    "a term lasts after the work returns, and past the module's maxHold",
    async ({ b, key, instance }) => {
      const locks = await instance({ maxHold: 10 });
      const work = jest.fn();
      const leadership = locks.lead(key, work);
      await until(() => leadership.isLeader);
      await sleep(50);
      expect(await b.tryAcquire(key)).toBeNull();
      expect(leadership.isLeader).toBe(true);
      await leadership.stop();
      expect(work).toHaveBeenCalledTimes(1);
      expect(work.mock.calls[0][0].signal.reason).toBeInstanceOf(LockLostError);
    },
  );

  onAll('a candidate that stops never leads', async ({ a, b, key }) => {
    const held = await a.acquire(key);
    const work = jest.fn();
    const waiting = b.lead(key, work);
    await b.inspect(key);
    await Promise.all([waiting.stop(), waiting.stop(), b.lead(`${key}free`, work).stop()]);
    await held.release();
    await Promise.all([freed(a, key), freed(a, `${key}free`)]);
    expect(work).not.toHaveBeenCalled();
  });

  onAll('work may stop its own campaign', async ({ a, key }) => {
    const stopped = gate();
    const leadership = a.lead(key, () => leadership.stop().then(stopped.open));
    await stopped.opened;
    await leadership.stop();
    expect(await a.inspect(key)).toEqual(FREE);
  });

  onAll(
    'a leader that throws or is forced out campaigns again after a pause',
    async ({ b, key, instance }) => {
      const twoTerms = async (name, end) => {
        const terms = [];
        const leadership = locks.lead(name, (lock) => terms.push({ lock, start: now() }) === 1 && end(lock));
        await until(() => terms.length === 2);
        expect(terms.map(({ lock }) => lock.signal.aborted)).toEqual([true, false]);
        expect(terms[1].start - terms[0].start).toBeGreaterThanOrEqual(1000);
        await leadership.stop();
      };
      const locks = await instance();
      await Promise.all([
        twoTerms(`${key}throws`, () => Promise.reject(new Error('my mistake'))),
        twoTerms(`${key}forced`, (lock) => b.forceRelease(lock.key)),
      ]);
      expect(logOf(`${key}throws`)).toEqual([expect.stringContaining('my mistake')]);
    },
  );

  onAll('a clean shutdown hands over at once', async ({ b, key, instance }) => {
    const leaving = await instance({ shutdownTimeout: '30s' });
    const first = leaving.lead(key, told, { ttl: '1h' });
    await until(() => first.isLeader);
    const second = b.lead(key, told);
    await leaving.close();
    expect(first.isLeader).toBe(false);
    await until(() => second.isLeader);
    await second.stop();
  });

  onAll(
    'a leader that hangs at shutdown is told, and replaced when its lease ends',
    async ({ b, key, instance }) => {
      const dying = await instance();
      const entered = gate<AbortSignal>();
      const start = now();
      dying.lead(key, ({ signal }) => (entered.open(signal), gate().opened), { ttl: 500 });
      const signal = await entered.opened;
      const toldFirst = gate<boolean>();
      const next = b.lead(key, () => toldFirst.open(signal.aborted));
      await dying.close();
      expect(await toldFirst.opened).toBe(true);
      expect(now() - start).toBeGreaterThanOrEqual(499);
      await next.stop();
    },
  );
});

import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { FREE, listed, now, range, sleep, told, until } from '../../helpers';
import { onAllButQuorum } from '../../stores';

describe('rateLimit', () => {
  onAllButQuorum('counts down across instances, then says when to retry', async ({ a, b, key }) => {
    const rate = { limit: 3, per: '1h' };
    for (const [locks, remaining] of [
      [a, 2],
      [b, 1],
      [a, 0],
    ] as const) {
      expect(await locks.rateLimit(key, rate)).toEqual({
        allowed: true,
        remaining,
        retryAfter: 0,
        resetAfter: expect.closeTo(3_600_000, -5),
      });
    }
    const refused = await b.rateLimit(key, rate);
    expect(refused).toMatchObject({ allowed: false, remaining: 0 });
    expect(refused.retryAfter).toBeGreaterThan(3_500_000);
    expect(refused.retryAfter).toBeLessThanOrEqual(3_600_000);
  });

  onAllButQuorum('allows exactly the limit out of a burst', async ({ a, b, key }) => {
    const verdicts = await Promise.all(
      range(100).map((n) => (n % 2 ? a : b).rateLimit(key, { limit: 7, per: '1h' })),
    );
    const remaining = verdicts.filter(({ allowed }) => allowed).map((verdict) => verdict.remaining);
    expect(remaining.sort()).toEqual(range(7));
  });

  onAllButQuorum('keeps to the limit in every window, and refusals use up nothing', async ({ a, b, key }) => {
    const rate = { limit: 3, per: 150 };
    const allowed = [];
    // The first comes early, so that a window which restarts as a whole would let too many through.
    for (let call = 0; allowed.length < 8; call++) {
      const asked = now();
      if ((await (call % 2 ? a : b).rateLimit(key, rate)).allowed) allowed.push({ asked, answered: now() });
      await sleep(call === 0 ? 100 : 5);
    }
    for (const [index, { answered }] of allowed.slice(rate.limit).entries()) {
      expect(answered - allowed[index].asked).toBeGreaterThanOrEqual(rate.per);
    }
  });

  onAllButQuorum('a retry after `retryAfter` is allowed', async ({ a, key }) => {
    const rate = { limit: 1, per: 150 };
    let verdict;
    do verdict = await a.rateLimit(key, rate);
    while (verdict.allowed);
    for (const end = now() + verdict.retryAfter; now() < end;) await sleep(end - now());
    expect(await a.rateLimit(key, rate)).toMatchObject({ allowed: true });
  });

  onAllButQuorum('shares nothing with a lock, a job, another key or another window', async ({ a, key }) => {
    const rate = { limit: 1, per: '1h' };
    await a.withLock(key, async () => expect((await a.rateLimit(key, rate)).allowed).toBe(true));
    expect(await a.inspect(key)).toEqual(FREE);
    expect(await listed(a, key)).toEqual([]);
    expect((await a.runOnce(key, () => {}, { per: '1h' })).ran).toBe(true);
    expect((await a.rateLimit(`${key}other`, rate)).allowed).toBe(true);
    expect((await a.rateLimit(key, { limit: 1, per: '1d' })).allowed).toBe(true);
    expect((await a.rateLimit(key, rate)).allowed).toBe(false);
  });

  onAllButQuorum('a reset forgets the calls of that key and window alone', async ({ a, b, key }) => {
    const [hourly, daily] = ['1h', '1d'].map((per) => ({ limit: 30, per, cost: 30 }));
    for (const rate of [hourly, daily]) await a.rateLimit(key, rate);
    await b.resetRateLimit(key, { per: '60 minutes' });
    expect((await a.rateLimit(key, hourly)).allowed).toBe(true);
    expect((await a.rateLimit(key, daily)).allowed).toBe(false);
  });

  onAllButQuorum('publishes each refusal with its label', async ({ a, key }) => {
    const rate = { limit: 1, per: '1h', label: 'search' };
    const events = [];
    const listener = (event) => event.key === key && events.push(event);
    subscribe('nestjs-locked:limited', listener);
    try {
      for (const label of ['allowed', 'search', undefined]) await a.rateLimit(key, { ...rate, label });
    } finally {
      unsubscribe('nestjs-locked:limited', listener);
    }
    expect(events).toEqual(['search', 'rateLimit'].map((label) => ({ key, keys: [key], label })));
    await a.resetRateLimit(key, { per: '1h', label: 'unblock' });
    await expect(a.resetRateLimit(key, { per: '1h', label: '' })).rejects.toThrow('`label`');
  });

  onAllButQuorum('a cost of 0 on a spent limit says when there is room', async ({ a, key }) => {
    const look = () => a.rateLimit(key, { limit: 1, per: '1h', cost: 0 });
    expect(await look()).toMatchObject({ allowed: true, remaining: 1, retryAfter: 0 });
    await a.rateLimit(key, { limit: 1, per: '1h' });
    expect(await look()).toMatchObject({ remaining: 0, retryAfter: expect.closeTo(3_600_000, -5) });
  });

  onAllButQuorum('a limit of Infinity exempts a call, and one of 0 refuses it', async ({ a, key }) => {
    expect(await a.rateLimit(key, { limit: Infinity, per: '1h' })).toMatchObject({ allowed: true });
    expect(await a.rateLimit(key, { limit: 0, per: '1h' })).toMatchObject({ allowed: false });
    expect(await a.rateLimit(key, { limit: 1, per: '1h' })).toMatchObject({ allowed: true });
  });

  onAllButQuorum('a block outlasts the window, until a reset lifts it', async ({ a, b, key }) => {
    const rate = { limit: 1, per: 100, blockFor: '1h' };
    let verdict;
    do verdict = await a.rateLimit(key, rate);
    while (verdict.allowed);
    expect(verdict).toMatchObject({ remaining: 0, retryAfter: 3_600_000 });
    await until(async () => (await b.rateLimit(key, rate)).resetAfter === 0, 'the window to be empty');
    await sleep(rate.per);
    const later = await b.rateLimit(key, rate);
    expect(later.allowed).toBe(false);
    // Being refused does not prolong it.
    expect(later.retryAfter).toBeLessThan(3_600_000 - rate.per / 2);
    await b.resetRateLimit(key, rate);
    expect((await a.rateLimit(key, rate)).allowed).toBe(true);
  });

  onAllButQuorum('a changed limit counts the calls already made', async ({ a, key }) => {
    const call = (limit) => a.rateLimit(key, { limit, per: '1h' });
    await Promise.all(range(3).map(() => call(3)));
    expect(await call(2)).toMatchObject({ allowed: false, remaining: 0 });
    expect(await call(5)).toMatchObject({ allowed: true, remaining: 1 });
  });
});

describe('pace', () => {
  const limits = { requests: { limit: 3, per: '1h' }, tokens: { limit: 1000, per: '1h' } };

  onAllButQuorum('a call that one window refuses uses nothing of the others', async ({ a, b, key }) => {
    const call = (locks, tokens: number, wait: number | string = '30s') =>
      locks.pace(key, () => 'ran', { limits, cost: { tokens }, wait }).catch(({ code }) => code);
    expect(await call(a, 900)).toBe('ran');
    expect(await call(b, 200, 500)).toBe('LOCK_BUSY');
    expect([await call(b, 50), await call(a, 50), await call(a, 0, 500)]).toEqual([
      'ran',
      'ran',
      'LOCK_BUSY',
    ]);
  });

  onAllButQuorum('what a running call gives back lets the next one start', async ({ a, b, key }) => {
    const options = { limits, cost: { tokens: 900 } };
    await a.pace(
      key,
      async ({ settle }) => {
        const next = b.pace(key, () => {}, options);
        await until(async () => (await a.inspect(`pace-places:${key}`)).holders.length === 2);
        await settle({ tokens: 500 });
        await settle({ tokens: 100 });
        await next;
      },
      options,
    );
    const more = a.pace(key, () => {}, { limits, cost: { tokens: 1 }, wait: 500 });
    await expect(more).rejects.toMatchObject({ code: 'LOCK_BUSY', key });
  });

  onAllButQuorum('tells a call whose places are taken away', async ({ a, b, key }) => {
    const work = async (turn) => {
      await b.forceRelease(`pace-places:${key}`);
      await told(turn);
      return 'ran';
    };
    const call = a.pace(key, work, { concurrency: 4, weight: 3 });
    await expect(call).rejects.toMatchObject({ code: 'LOCK_LOST', key, result: 'ran' });
  });
});

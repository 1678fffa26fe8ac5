import { ask, Host, memoryStoreOn, type Rig, START, startRig } from './rig';
import assert from 'node:assert';
import fc from 'fast-check';
import { range } from '../../contract/helpers';
import { runs } from './runs';

let rig: Rig;
let time = START;
const MemoryStore = memoryStoreOn(() => time);

beforeAll(async () => void (rig = await startRig(['ann'])));
afterAll(() => rig.stop());

const PER = 1000;
const steps = fc.array(
  fc.record({
    pause: fc.constantFrom(1, 3, 10, 90, 400, PER - 1, PER),
    calls: fc.constantFrom(1, 1, 5, 60),
    cost: fc.constantFrom(1, 1, 2, 16, 16, 17, 300),
    resends: fc.nat(3),
    takesBack: fc.nat(3),
    keeps: fc.boolean(),
  }),
  { maxLength: 25, size: 'max' },
);

it(
  'no window ever exceeds its limit, with costs, resends and calls taken back, and no refusal lasts a hundredth of it too long',
  () =>
    fc.assert(
      fc.asyncProperty(fc.constantFrom(20, 300, 2500), steps, async (limit, steps) => {
        await rig.reset();
        const memory = new MemoryStore().connect(new Host('ann'));
        const stores = [rig.sessions[0], memory];
        let allowed: { at: number; request: any; kept?: boolean }[] = [];
        const usedWithin = (span: number, end = time) =>
          allowed.reduce((total, { at, request }) => total + (at > end - span ? request.cost : 0), 0);
        time = START;
        for (const [step, { pause, calls, cost: wanted, resends, takesBack, keeps }] of steps.entries()) {
          await rig.setClock((time += pause));
          const cost = Math.min(wanted, limit);
          // A resend follows its call closely, and may come after the call's window has ended.
          const last = allowed.at(-1);
          const resent = range(last && !last.kept && last.at + pause === time ? resends : 0).map(
            () => last.request,
          );
          const fresh = range(calls).map((call) => ({
            key: 'api',
            id: `${step}.${call}`,
            limit,
            per: PER,
            cost,
          }));
          const requests = [...resent, ...fresh];
          const send = (store) => Promise.all(requests.map((request) => ask(store, 'rate', request)));
          const [verdicts, expected] = await Promise.all(stores.map(send));
          assert.deepEqual(verdicts, expected, 'memory and Redis agree');

          for (const [index, request] of requests.entries()) {
            const { allowed: passed, retryAfter } = verdicts[index].value;
            const counted = allowed.some((each) => each.request === request && each.at > time - PER);
            if (counted) assert(passed, 'a resend gets the answer of its call');
            else if (passed) allowed.push({ at: time, request });
            else {
              const fits = (span: number, end: number) => usedWithin(span, end) + request.cost <= limit;
              assert(!fits(PER * 1.01, time + retryAfter - 1), 'the refusal is no longer than need be');
              assert(fits(PER, time + retryAfter), 'a retry at that time would fit');
            }
          }
          assert(usedWithin(PER) <= limit, 'the limit holds');

          // The oldest calls that are still open, since those have the most calls behind them.
          const open = allowed.filter(({ at, kept }) => !kept && at > time - PER);
          for (const call of open.splice(0, takesBack)) {
            allowed = allowed.filter((each) => each.request !== call.request);
            await Promise.all([...stores, ...stores].map((store) => ask(store, 'uncount', call.request)));
          }
          for (const call of keeps ? open.slice(2) : []) {
            call.kept = true;
            for (const store of stores) store.recipes.rates.fold(call.request);
          }
          await ask(rig.sessions[0], 'rate', { ...fresh[0], cost: 0 });
        }
      }),
      runs(40),
    ),
  60_000 * Number(process.env.PROPERTY_SCALE ?? 1),
);

const stacked = fc.array(
  fc.record({
    pause: fc.constantFrom(1, 10, 90, 400, PER),
    calls: fc.constantFrom(1, 3, 12),
    tokens: fc.constantFrom(1, 10, 40, 200),
    refunds: fc.array(fc.constantFrom(0, 0.1, 0.5), { maxLength: 3 }),
  }),
  { maxLength: 25, size: 'max' },
);

it(
  'stacked limits count all together or not at all, and with refunds no window exceeds its limit',
  () =>
    fc.assert(
      fc.asyncProperty(stacked, fc.boolean(), async (steps, reversed) => {
        await rig.reset();
        const stores = [rig.sessions[0], new MemoryStore().connect(new Host('ann'))];
        const allowed: { at: number; requests: any[]; settled?: boolean }[] = [];
        const used = ({ key, per }, stretch = 1) =>
          allowed
            .filter(({ at }) => at > time - per * stretch)
            .reduce((total, { requests }) => total + requests.find((each) => each.key === key).cost, 0);
        time = START;
        for (const [step, { pause, calls, tokens, refunds }] of steps.entries()) {
          await rig.setClock((time += pause));
          const windows = [
            { key: 'requests', limit: 8, per: PER, cost: 1 },
            { key: 'tokens', limit: 500, per: 2 * PER, cost: tokens },
          ];
          if (reversed) windows.reverse();
          const all = range(calls).map((call) => windows.map((each) => ({ ...each, id: `${step}.${call}` })));
          const send = (store) => Promise.all(all.flat().map((request) => ask(store, 'rate', request)));
          const [verdicts, expected] = await Promise.all(stores.map(send));
          assert.deepEqual(verdicts, expected, 'memory and Redis agree');
          for (const [call, requests] of all.entries()) {
            const passed = verdicts.slice(2 * call, 2 * call + 2).every(({ value }) => value.allowed);
            const fits = requests.every((each) => used(each, 1.01) + each.cost <= each.limit);
            assert(passed || !fits, "refused calls and refunded costs are in nobody's way");
            if (passed) allowed.push({ at: time, requests });
          }
          for (const window of windows) assert(used(window) <= window.limit, 'the limit holds');

          for (const share of refunds) {
            const call = allowed.findLast(({ at, settled }) => !settled && at > time - PER);
            if (!call) break;
            const request = call.requests.find(({ key }) => key === 'tokens');
            const cost = Math.floor(request.cost * share);
            // Redis gets it twice, as after a lost answer.
            await Promise.all(
              [stores[0], ...stores].map(({ recipes }) => recipes.rates.settle(request, cost)),
            );
            [request.cost, call.settled] = [cost, true];
          }
        }
      }),
      runs(40),
    ),
  60_000 * Number(process.env.PROPERTY_SCALE ?? 1),
);

it('20,000 calls on one key, in every part of its window, all count in under 256 KB', async () => {
  await rig.reset();
  const request = { key: 'api', limit: 1e6, per: 60_000 };
  let verdicts;
  for (const round of range(100)) {
    await rig.setClock(START + round * 600);
    const requests = range(200).map((call) => ({ ...request, id: `9f2c41d07be35a6c18.${round}.${call}` }));
    verdicts = await Promise.all(requests.map((each) => ask(rig.sessions[0], 'rate', each)));
    for (const each of requests) rig.sessions[0].recipes.rates.fold({ ...each, cost: 1 });
  }
  expect(verdicts.at(-1).value.remaining).toBe(980_000);
  expect(await rig.server.client.memory('USAGE', 'lock:~locked:rate:60000:api', 'SAMPLES', 0)).toBeLessThan(
    256 * 1024,
  );
});

describe('a window', () => {
  const name = 'lock:~locked:rate:1000:api';
  const request = (id: string, cost = 1) => ({ key: 'api', id, limit: 1000, per: PER, cost });
  const count = async (id: string, cost = 1) => (await ask(rig.sessions[0], 'rate', request(id, cost))).value;
  beforeEach(() => rig.reset());

  it('that is always in use drops the entries that have left it', async () => {
    for (const call of range(100)) {
      await rig.setClock(START + call * 500);
      await count(`call.${call}`);
    }
    expect(await rig.server.client.zcard(name)).toBe(2);
  });

  it('is swept once its last call has left, and no sooner', async () => {
    await count('large', 40);
    await rig.setClock(START + 900);
    await count('small');
    await rig.setClock(START + 1899);
    await rig.sweep();
    expect(await rig.names()).toEqual([name]);
    await rig.setClock(START + 1901);
    await rig.sweep();
    expect(await rig.names()).toEqual([]);
  });

  it.each([
    ['this build', () => count('later')],
    // It adds an entry, and leaves the ledger's score as it is.
    ['release 0.2.0', () => rig.server.client.zadd(name, (START + 500) * 1000, '9f2c41d07be35a6c18.1')],
  ])('counts nothing for a large call that has left, after a later call by %s', async (_, later) => {
    await count('large', 40);
    await rig.setClock(START + 500);
    await later();
    await rig.setClock(START + 1200);
    expect(await count('last')).toMatchObject({ remaining: 998, resetAfter: 300 });
  });

  it("still counts a call after Redis's clock has been set back", async () => {
    await rig.setClock(START + 500);
    await count('before');
    await rig.setClock(START);
    expect((await count('after')).remaining).toBe(998);
  });

  it('keeps its expiry when only its ledger is left', async () => {
    await count('first', 40);
    await rig.setClock(START + 5);
    await count('second', 40);
    await rig.server.client.zrem(name, 'first', ...range(15).map((unit) => `first+${unit + 2}`));
    await rig.server.client.expire(name, 3600);
    await ask(rig.sessions[0], 'uncount', request('second', 40));
    expect(await rig.server.client.zcard(name)).toBe(1);
    expect(await rig.server.client.ttl(name)).toBeGreaterThan(0);
  });

  it('counts a debt in the following window too, once, and is not swept before that has ended', async () => {
    const memory = new MemoryStore().connect(new Host('ann'));
    const stores = [rig.sessions[0], memory];
    const usedAt = async (at: number) => {
      await rig.setClock((time = START + at));
      await rig.sweep();
      return Promise.all(
        stores.map(async ({ recipes }) => (await recipes.rates.inspect('api', PER)).value.used),
      );
    };
    await usedAt(0);
    for (const store of stores) await ask(store, 'rate', request('low', 900));
    for (const { recipes } of [stores[0], ...stores]) await recipes.rates.settle(request('low', 900), 1300);
    expect([await usedAt(999), await usedAt(1000), await usedAt(1999), await usedAt(2001)]).toEqual(
      [1300, 300, 300, 0].map((used) => [used, used]),
    );
    expect(await rig.names()).toEqual([]);
  });

  it('gives a short `retryAfter` only while recent attempts are what is in the way', async () => {
    const stores = [rig.sessions[0], new MemoryStore().connect(new Host('ann'))];
    const attempt = (id: string, limit = 3) => ({
      cost: 1,
      key: 'login',
      id,
      limit,
      per: 60_000,
      attemptSpan: 10_000,
    });
    const retryAfter = async (at: number, request: object) => {
      await rig.setClock((time = START + at));
      const [redis, memory] = await Promise.all(stores.map((store) => ask(store, 'rate', request)));
      expect(memory).toEqual(redis);
      return redis.value.retryAfter;
    };
    for (const id of ['fails', 'errs', 'hangs']) await retryAfter(0, attempt(id));
    for (const { recipes } of stores) {
      await recipes.rates.fail({ ...attempt('fails'), blockFor: 1000 });
      await recipes.rates.settle(attempt('errs'), 1);
    }
    expect(await retryAfter(9000, attempt('early'))).toBe(1000);
    expect(await retryAfter(9000, attempt('stricter', 2))).toBe(51_000);
    expect(await retryAfter(11_000, attempt('late'))).toBe(49_000);
  });

  it('gives the exact verdict for the greatest limit and the longest `per`', async () => {
    const per = 10 * 365 * 86_400_000;
    expect((await ask(rig.sessions[0], 'rate', { ...request('first'), limit: 1e9, per })).value).toEqual({
      allowed: true,
      remaining: 1e9 - 1,
      retryAfter: 0,
      resetAfter: per,
    });
  });

  it('is not swept while it is blocked', async () => {
    await rig.sessions[0].recipes.rates.block('api', PER, 5000);
    await rig.setClock(START + 4999);
    await rig.sweep();
    expect(await count('early')).toMatchObject({ allowed: false, retryAfter: 1 });
    await rig.setClock(START + 5001);
    await rig.sweep();
    expect(await rig.names()).toEqual([]);
  });

  it('takes no count and no reset whose caller has gone', async () => {
    const { rates } = rig.sessions[0].recipes;
    const past = performance.now() - 1;
    await count('in time');
    await Promise.all([rates.reset('api', PER, past), rates.count(request('late', 5), past)]);
    expect((await count('look', 0)).remaining).toBe(999);
  });

  it('forgets on a reset what the same batch has counted', async () => {
    const reset = () => rig.sessions[0].recipes.rates.reset('api', PER, performance.now() + 60_000);
    const [, , after] = await Promise.all([count('before', 40), reset(), count('after')]);
    expect(after.remaining).toBe(999);
    expect((await count('look', 0)).remaining).toBe(999);
  });
});

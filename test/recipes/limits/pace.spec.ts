// Two instances on the memory store, under fake timers.
import { PassThrough } from 'node:stream';
import { Logger } from '@nestjs/common';
import { LockService, MemoryLockStore } from 'nestjs-locked';
import { defer, lastValueFrom, map, retry, timer } from 'rxjs';
import { failureOf, range } from '../../contract/helpers';
import { Provider } from './provider';

Logger.overrideLogger(false);

const MINUTE = 60_000;
let instances: LockService[];
let locks: LockService;
const sleep = (span: number) => new Promise((resolve) => setTimeout(resolve, span));
const pass = jest.advanceTimersByTimeAsync;
const started = (options, key = 'llm') => locks.pace(key, () => performance.now(), options);

const usedTokens = async () =>
  1e6 - (await locks.rateLimit('pace:llm:tokens', { limit: 1e6, per: '61s', cost: 0 })).remaining;

async function finish<T>(call: Promise<T>): Promise<T> {
  let done = false;
  const end = () => (done = true);
  call.then(end, end);
  while (!done) await pass(250);
  return call;
}

beforeEach(() => {
  jest.useFakeTimers({ doNotFake: ['nextTick'] });
  const store = new MemoryLockStore();
  instances = range(2).map(() => new LockService({ store, shutdownTimeout: '1m' }));
  [locks] = instances;
});
afterEach(() => void jest.useRealTimers());

it.each([
  ['requests', 300],
  ['tokens', 1000],
])(
  '500 calls get no 429, use over 90%% of the %s, and start in order',
  async (_, tokens) => {
    const provider = new Provider(MINUTE);
    const order = [];
    const call = (number: number) =>
      instances[number % 2].pace(
        'llm',
        async (turn) => {
          order.push(number);
          await sleep((number * 3) % 7);
          await provider.serve(number, tokens);
          await turn.settle({ tokens });
        },
        { ...provider.terms, cost: { tokens: 2 * tokens }, wait: '1h' },
      );
    await finish(Promise.all(range(500).map(call)));
    expect(provider.refused).toBe(0);
    expect(provider.share).toBeGreaterThan(0.9);
    expect(order).toEqual(range(500));
  },
  60_000,
);

it('estimates that are too low are paid back in the next window', async () => {
  const options = { limits: { tokens: { limit: 1000, per: '1m' } }, cost: { tokens: 100 }, wait: '1h' };
  const low = () =>
    locks.pace('llm', ({ settle }) => sleep(100).then(() => settle({ tokens: 150 })), options);
  await finish(Promise.all(range(10).map(low)));
  const times = await finish(Promise.all(range(15).map(() => started(options))));
  expect(times.map((time) => Math.floor(time / MINUTE))).toEqual([...Array(5).fill(1), ...Array(10).fill(2)]);
});

it('after a pause, no instance starts a call until it ends, whatever its limits', async () => {
  await instances[1].pace('llm', ({ pause }) => void pause('30s').then(() => pause('1s')), {
    concurrency: 1,
  });
  expect(await started({}, 'other')).toBe(0);
  expect(await finish(started({}))).toBe(30_000);
});

it('a caller that gives up uses nothing, and gets 409 after a minute', async () => {
  const options = { limits: { a: { limit: 3, per: '1h' }, b: { limit: 1, per: '1h' } }, concurrency: 2 };
  const cancel = new AbortController();
  await started(options);
  const calls = [{ signal: cancel.signal }, {}, {}].map((more) =>
    failureOf(started({ ...options, ...more })),
  );
  await pass(1000);
  cancel.abort('left');
  expect(await calls[0]).toBe('left');
  for (const error of await finish(Promise.all(calls.slice(1))))
    expect([error.code, error.key, error.getStatus()]).toEqual(['LOCK_BUSY', 'llm', 409]);
  expect(performance.now()).toBe(MINUTE);
  for (let call = 0; call < 2; call++) await started({ ...options, cost: { b: 0 }, weight: 2, wait: 0 });
});

it('jobs of weight 4 and 9 never exceed 16 places, and start in order', async () => {
  const seen = { inside: 0, most: 0, order: [] };
  const job = (number: number) => {
    const weight = number % 3 ? 4 : 9;
    const work = async () => {
      seen.order.push(number);
      seen.most = Math.max(seen.most, (seen.inside += weight));
      await sleep(10 + (number % 7));
      seen.inside -= weight;
    };
    return instances[number % 2].pace('gpu', work, { concurrency: 16, weight });
  };
  await finish(Promise.all(range(90).map(job)));
  expect(seen.most).toBeLessThanOrEqual(16);
  expect(seen.most).toBeGreaterThanOrEqual(13);
  expect(seen.order).toEqual(range(90));
});

describe('work that returns a stream keeps its places until the stream ends', () => {
  async function* words() {
    await sleep(5000);
    yield 'word';
  }
  const bytes = () => {
    const stream = new PassThrough();
    setTimeout(() => stream.end('word'), 5000);
    return stream;
  };
  const web = () => new ReadableStream({ start: (stream) => void setTimeout(() => stream.close(), 5000) });
  const iterate = async (stream) => {
    for await (const chunk of stream) expect(String(chunk)).toBe('word');
  };

  it.each<[string, () => unknown, (stream) => Promise<unknown>]>([
    ['an Observable', () => timer(5000), lastValueFrom],
    ['an async generator', words, iterate],
    ["a stream of Node's", bytes, iterate],
    ['a web stream', web, iterate],
  ])('%s', async (_, work, read) => {
    const reading = read(await locks.pace('llm', work, { concurrency: 1, ttl: 1000 }));
    expect(await finish(started({ concurrency: 1 }))).toBeGreaterThanOrEqual(5000);
    await reading;
  });

  it.each<[string, () => any]>([
    ["a stream of Node's", () => new PassThrough()],
    ['a web stream', () => new ReadableStream()],
  ])('but %s that nobody reads frees them after one `ttl`, and its signal fires', async (_, make) => {
    let signal: AbortSignal;
    const work = (turn) => {
      signal = turn.signal;
      return make();
    };
    await locks.pace('llm', work, { concurrency: 1 });
    expect(await finish(started({ concurrency: 1 }))).toBe(10_000);
    expect(signal.aborted).toBe(true);
  });

  it('and a stream that is piped to a slow client keeps them, until that client leaves', async () => {
    const client = new PassThrough();
    const stream = await locks.pace('llm', () => new PassThrough(), { concurrency: 1 });
    stream.pipe(client);
    stream.write(Buffer.alloc(1 << 20));
    setTimeout(() => client.destroy(), 25_000);
    expect(await finish(started({ concurrency: 1 }))).toBe(30_000);
  });

  it('and each retry of an Observable waits for a turn of its own', async () => {
    const tries = [];
    const failing = timer(0).pipe(
      map(() => {
        tries.push(Math.floor(performance.now() / MINUTE));
        throw new Error('429');
      }),
    );
    const stream = await locks.pace('llm', () => failing, {
      limits: { a: { limit: 1, per: '1m' } },
      wait: '1h',
    });
    await finish(failureOf(lastValueFrom(stream.pipe(retry(2)))));
    expect(tries).toEqual([0, 1, 2]);
  });
});

describe('a stream', () => {
  const options = { limits: { tokens: { limit: 1000, per: '1m' } }, cost: { tokens: 100 }, concurrency: 2 };

  it('that is a generator, and is first read late, counts once and has a live signal', async () => {
    const stream = await locks.pace(
      'llm',
      async function* (turn) {
        yield turn.signal.aborted;
        await turn.settle({ tokens: 10 });
      },
      options,
    );
    await pass(500);
    expect(await usedTokens()).toBe(0);
    for await (const aborted of stream) expect(aborted).toBe(false);
    expect(await usedTokens()).toBe(10);
  });

  it('that the work gave after it had awaited something stays counted, though nobody reads it', async () => {
    await locks.pace('llm', () => Promise.resolve((async function* () {})()), options);
    await pass(500);
    expect(await usedTokens()).toBe(100);
  });

  it('settles the turn of each retry', async () => {
    const work = ({ settle }) =>
      defer(() => settle({ tokens: 300 }).then(() => Promise.reject(new Error('429'))));
    const stream = await locks.pace('llm', work, options);
    await finish(failureOf(lastValueFrom(stream.pipe(retry(2)))));
    expect(await usedTokens()).toBe(900);
  });
});

it('a call from inside the work on its own places fails at once', async () => {
  const nested = (options) => locks.pace('llm', () => started(options), options);
  expect(await nested({})).toBe(0);
  expect((await finish(failureOf(nested({ concurrency: 1 })))).code).toBe('LOCK_DEADLOCK');
  expect(performance.now()).toBeLessThan(1000);
});

it('a cost may be a fraction as text, but a pause as text needs its unit', async () => {
  const options: any = { limits: { tokens: { limit: 1000, per: '1m' } }, cost: { tokens: '2.5' } };
  await expect(locks.pace('llm', ({ pause }) => pause(' 2 '), options)).rejects.toThrow(/`pause`.*'2s'/);
  expect(await usedTokens()).toBe(3);
});

it('a settlement of a limit that the call does not have says so', () =>
  expect(
    locks.pace('llm', ({ settle }) => settle({ token: 1 }), { limits: { tokens: { limit: 9, per: '1m' } } }),
  ).rejects.toThrow(/`settle`.*\(tokens\)/));

it('a call whose gate is released by force queues again', async () => {
  const options = { limits: { a: { limit: 1, per: '10s' } } };
  await started(options);
  const call = started(options);
  await pass(1000);
  expect(await locks.forceRelease('pace:llm')).toBe(true);
  expect(await finish(call)).toBeGreaterThan(10_000);
});

it('without `concurrency` there are no places to lose', async () => {
  const work = async ({ signal }) => {
    await locks.forceRelease('pace-places:llm');
    await sleep(1000);
    return signal.aborted;
  };
  expect(await finish(locks.pace('llm', work, {}))).toBe(false);
});

it('shutdown refuses a call that waits for a window', async () => {
  const options = { limits: { a: { limit: 1, per: '1h' } }, wait: Infinity };
  await started(options);
  const call = failureOf(started(options));
  await pass(1000);
  await finish(locks.close());
  expect((await call).code).toBe('LOCK_UNAVAILABLE');
  expect(performance.now()).toBeLessThan(5000);
});

it('`current` is still the lock around the call, and no transaction keeps the places', async () => {
  await locks.transaction(() =>
    locks.withLock('order', async (lock) => {
      const work = (turn) => expect([locks.current(), locks.currentTurn()]).toEqual([lock, turn]);
      await locks.pace('llm', work, { concurrency: 3, weight: 3 });
      expect(locks.currentTurn()).toBeUndefined();
      expect((await locks.inspect('pace-places:llm')).holders).toEqual([]);
    }),
  );
});

it.each([
  [undefined, /`options`/],
  [{ limit: 5, per: '1m' }, /unknown option `limit`/],
  [{ limits: { limit: 5, per: '1m' } }, /`limits` must be windows by name/],
  [{ limits: { a: { limit: 5 } } }, /`limits.a.per`/],
  [{ limits: { a: { limit: 5, per: '1m' } }, cost: { b: 1 } }, /`cost`.*\(a\)/],
  [{ limits: { a: { limit: 5, per: '1m' } }, cost: { a: 6 } }, /`cost.a`.*0 to 5/],
  [{ limits: { a: { limit: 5, per: '1m' } }, cost: 2 }, /`cost` must be an object/],
  [{ concurrency: 4, weight: 5 }, /`weight`.*1 to 4/],
  [{ weight: 2 }, /`weight`.*`concurrency`/],
  [{ limits: { a: null } }, /`limits` must be windows by name/],
  [{ concurrency: 0 }, /`concurrency`/],
])('refuses %j at once', (options, cause) => expect(started(options)).rejects.toThrow(cause));

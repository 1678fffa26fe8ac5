// Work may return something that has not begun yet, as HttpService and Prisma do.
import { Locked, LockService, RunOnce } from 'nestjs-locked';
import { defer, isObservable, lastValueFrom, Observable } from 'rxjs';
import {
  attempt,
  ENDLESS,
  EVERYWHERE,
  failureOf,
  gate,
  PATIENT,
  range,
  scenario,
} from '../support/deployment';
import { until, World } from '../support/deployment';

type Call = (locks: LockService, key: string, work: () => any) => unknown;

class Jobs {
  @Locked('{0}', { wait: PATIENT })
  declared(_key: string, work: () => any): Observable<unknown> {
    return work();
  }

  @Locked('{0}', { wait: PATIENT })
  inferred(_key: string, work: () => any) {
    return work();
  }

  @Locked('{0}', { wait: PATIENT })
  async promised(_key: string, work: () => any) {
    return work();
  }

  @RunOnce('{0}', { per: '1h' })
  once(_key: string, work: () => any) {
    return work();
  }
}

const withLock: Call = (locks, key, work) => locks.withLock(key, work, { wait: PATIENT });
const runOnce: Call = async (locks, key, work) =>
  ((await locks.runOnce(key, work, { per: '1h' })) as any).value;
const method =
  (name: keyof Jobs): Call =>
  (locks, key, work) =>
    locks.bind(new Jobs())[name](key, work);

const calls: Record<string, Call> = {
  withLock,
  'async work in withLock': (locks, key, work) => withLock(locks, key, async () => work()),
  'withLock on several keys': (locks, key, work) => locks.withLock([key, `${key}:other`], work),
  runOnce,
  'a @Locked method': method('inferred'),
  'an async @Locked method': method('promised'),
  'a @RunOnce method': method('once'),
};

const shapes = {
  'an Observable': (task: () => Promise<unknown>) => defer(task),
  'a lazy thenable': (task: () => Promise<unknown>) => ({
    then: (resolve, reject) => task().then(resolve, reject),
  }),
  'an async generator': async function* (task: () => Promise<unknown>) {
    yield 'first';
    yield await task();
  },
};

/** Reads a result to its end, as Nest does with a handler's, and gives the last value. */
async function consume(result: unknown) {
  const value: any = await result;
  if (isObservable(value)) return lastValueFrom(value);
  if (!value?.[Symbol.asyncIterator]) return value;
  let last: unknown;
  for await (last of value);
  return last;
}

const LOCKED = 'ran under its lock';

/** A task that asks Redis whether the lock of its call chain is held. */
const probe = (locks: LockService) =>
  jest.fn(async () => {
    const lock = locks.current();
    if (!lock) return 'ran outside the context of a lock';
    const { holders } = await locks.inspect(lock.key);
    const held = holders.some(({ id }) => id === lock.id) && locks.current() === lock;
    return held ? LOCKED : 'ran after its lock was released';
  });

const start = async (world: World) => world.service(await world.shared(), ENDLESS);

async function expectFree(locks: LockService, key: string) {
  for (const each of [key, `run-once:${key}`]) expect(await attempt(locks, each, { wait: 5000 })).toBe('ran');
}

const cases: [shape: string, name: string, Call][] = [
  ['an Observable', 'a @Locked method declared to return one', method('declared')],
  ['an async generator', 'withLock', withLock],
  ['an async generator', 'runOnce', runOnce],
];
for (const shape of ['an Observable', 'a lazy thenable']) {
  for (const [name, call] of Object.entries(calls)) cases.push([shape, name, call]);
}

for (const [shape, name, call] of cases) {
  scenario(`${shape} from ${name} runs once, under the lock, and frees it`, ['single'], async (world) => {
    const locks = await start(world);
    const task = probe(locks);

    expect(await consume(call(locks, world.key, () => shapes[shape](task)))).toBe(LOCKED);

    expect(task).toHaveBeenCalledTimes(1);
    await expectFree(locks, world.key);
  });

  scenario(`${shape} from ${name} passes on its error, and frees the lock`, ['single'], async (world) => {
    const locks = await start(world);
    const error = new Error('mine');
    const work = () => shapes[shape](() => Promise.reject(error));

    expect(await failureOf(consume(call(locks, world.key, work)))).toBe(error);

    await expectFree(locks, world.key);
  });
}

for (const shape of ['an Observable', 'a lazy thenable']) {
  scenario(`${shape} from a leader's work runs under the lock`, ['single'], async (world) => {
    const locks = await start(world);
    const task = probe(locks);

    locks.lead(world.key, () => shapes[shape](task));

    await until(() => task.mock.calls.length > 0, 'the work to begin', 5000);
    expect(await task.mock.results[0].value).toBe(LOCKED);
  });
}

for (const [shape, make] of Object.entries(shapes)) {
  scenario(`five calls whose work returns ${shape} take turns`, EVERYWHERE, async (world) => {
    const locks = await start(world);
    await world.granting(locks);
    const [entered, finish] = [gate(), gate()];
    let inside = 0;
    const task = async () => {
      const found = ++inside;
      entered.open();
      await finish.opened;
      await locks.inspect(world.key);
      inside--;
      return found;
    };

    const results = Promise.all(range(5).map(() => consume(withLock(locks, world.key, () => make(task)))));
    await entered.opened;
    const outsider = await attempt(locks, world.key, { wait: 300 });
    finish.open();

    expect(await results).toEqual([1, 1, 1, 1, 1]);
    expect(outsider).toBe('LOCK_BUSY');
  });
}

scenario('a loop that leaves an async generator early ends it under the lock', ['single'], async (world) => {
  const locks = await start(world);
  const cleanUp = probe(locks);
  async function* rows() {
    try {
      yield* [1, 2, 3];
    } finally {
      await cleanUp();
    }
  }

  for await (const row of await locks.withLock(world.key, rows)) if (row === 2) break;

  expect(await cleanUp.mock.results[0].value).toBe(LOCKED);
  await expectFree(locks, world.key);
});

for (const [name, call] of Object.entries({ withLock, runOnce })) {
  scenario(`${name} refuses a synchronous generator, and frees the lock`, ['single'], async (world) => {
    const locks = await start(world);
    const step = jest.fn();
    function* work() {
      yield step();
    }

    const error = await failureOf(consume(call(locks, world.key, work)));

    expect(error).toBeInstanceOf(TypeError);
    expect(error.message).toMatch(/generator/i);
    expect(step).not.toHaveBeenCalled();
    await expectFree(locks, world.key);
  });
}

import { setImmediate as tick } from 'node:timers/promises';
import { Locked, LockService } from 'nestjs-locked';
import { defer, lastValueFrom, Observable } from 'rxjs';
import {
  gate,
  hold,
  outcome,
  PATIENT,
  range,
  scenario,
  serve,
  sleep,
  TOPOLOGIES,
  World,
} from '../../support/deployment';

type Work = () => Promise<string>;
type Call = (locks: LockService, key: string, work: Work) => Promise<unknown>;

class Payments {
  @Locked('{0}')
  async pay(_key: string, work: Work) {
    return work();
  }

  @Locked('{0}')
  stream(_key: string, work: Work): Observable<string> {
    return defer(work);
  }
}

const calls: Record<string, Call> = {
  withLock: (locks, key, work) => locks.withLock(key, work),
  'withLock on several keys': (locks, key, work) => locks.withLock([key, `${key}:other`], work),
  async acquire(locks, key, work) {
    await using _lock = await locks.acquire(key);
    return await work();
  },
  'a @Locked method': (locks, key, work) => locks.bind(new Payments()).pay(key, work),
  'a @Locked Observable': (locks, key, work) => lastValueFrom(locks.bind(new Payments()).stream(key, work)),
};

/** Nest orders its hooks by module, so the pool is tried in each kind. */
const places: Record<string, (providers: any[]) => object> = {
  'the root module': (providers) => ({ providers }),
  'an imported module': (providers) => ({ imports: [{ module: class Database {}, providers }] }),
  'a global module': (providers) => ({ imports: [{ module: class Database {}, providers, global: true }] }),
};

/** An application whose pool closes in `onApplicationShutdown`, and notes how the calls stood then. */
async function withPool(world: World, place: string, shutdownTimeout: number) {
  const begun = gate();
  const outcomes: unknown[] = [];
  const seen = { started: 0, usedClosedPool: 0, endedBeforePool: 0 };
  let open = true;
  const pool = {
    onModuleDestroy: () => begun.open(),
    async onApplicationShutdown() {
      open = false;
      await tick();
      seen.endedBeforePool = outcomes.length;
    },
  };
  const entered = gate();
  const work = async () => {
    seen.started++;
    entered.open();
    await begun.opened;
    await sleep(100);
    if (!open) seen.usedClosedPool++;
    return 'done';
  };
  const lock = { wait: PATIENT, shutdownTimeout };
  const { locks, close } = await serve(world, {
    lock,
    ...places[place]([{ provide: 'pool', useValue: pool }]),
  });
  const send = (call: Call) => outcome(call(locks, world.key, work)).then((value) => outcomes.push(value));
  return { locks, close, send, seen, outcomes, entered: entered.opened };
}

async function expectQueueToEndFirst(world: World, call: Call, place: string) {
  const { locks, close, send, seen, outcomes, entered } = await withPool(world, place, PATIENT);
  const sent = range(3).map(() => send(call));
  await entered;
  await world.queued(locks, 2);

  await Promise.all([close(), ...sent]);

  expect(seen).toMatchObject({ usedClosedPool: 0, endedBeforePool: 3 });
  expect(outcomes.sort()).toEqual([
    ...Array(3 - seen.started).fill('LOCK_UNAVAILABLE'),
    ...Array(seen.started).fill('done'),
  ]);
}

for (const [name, call] of Object.entries(calls)) {
  scenario(
    `queued calls of ${name} finish, or never start, before a pool closes`,
    name === 'withLock' ? TOPOLOGIES : ['single'],
    (world) => expectQueueToEndFirst(world, call, 'the root module'),
  );

  scenario(
    `${name}, waiting for another instance, is refused before a pool closes`,
    ['single'],
    async (world) => {
      const { locks, close, send, seen, outcomes } = await withPool(world, 'the root module', 500);
      const holder = await hold(await world.service(await world.shared()), world.key);
      const sent = send(call);
      await world.queued(locks);

      await Promise.all([close(), sent]);

      expect(seen).toMatchObject({ started: 0, endedBeforePool: 1 });
      expect(outcomes).toEqual(['LOCK_UNAVAILABLE']);
      expect(await holder.finish()).toBe('done');
    },
  );
}

for (const place of ['an imported module', 'a global module']) {
  scenario(`queued calls finish, or never start, before a pool in ${place} closes`, ['single'], (world) =>
    expectQueueToEndFirst(world, calls.withLock, place),
  );
}

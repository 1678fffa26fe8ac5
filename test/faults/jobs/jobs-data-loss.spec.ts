// A turn stays spent when Redis forgets it, as long as some instance remembers.
import 'reflect-metadata';
import { Cron, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { Test } from '@nestjs/testing';
import { LockModule, LockService, RunOnce } from 'nestjs-locked';
import { KnownTurns } from '../../../libs/lock/src/stores/redis/recovery/known-turns';
import { failOver, lag, member, restart, withFailover, withoutFailover } from '../../recovery/losses';
import { toModuleOptions } from '../../support/servers';
import { now, scenario, until, World } from '../harness';

const daily = { per: '1d' };

/** An application whose yearly job ticks when it is told to. */
async function scheduler(world: World, topology, work: () => void) {
  class Jobs {
    @Cron('0 0 1 1 *', { name: 'report', disabled: true, waitForCompletion: true })
    @RunOnce(() => world.key)
    async report() {
      work();
    }
  }
  const { options, disconnect } = toModuleOptions(topology.lockOptions);
  const imports = [LockModule.forRoot({ ...options, ttl: '30s' }), ScheduleModule.forRoot()];
  const app = await Test.createTestingModule({ imports, providers: [Jobs] }).compile();
  app.useLogger(false);
  let closing: Promise<void>;
  const close = () => (closing ??= app.close().finally(disconnect));
  world.defer(close);
  await app.init();
  await world.granting(app.get(LockService));
  const job = app.get(SchedulerRegistry).getCronJob('report');
  return {
    close,
    locks: app.get(LockService),
    tick: () => ((job.lastExecution = new Date()), job.fireOnTick()),
  };
}

const jobsOf = (locks: LockService) => (locks as any).manager.recipes('runOnce').jobs;

/** Its next requests about jobs fail, as they do while a shard is not ready. */
function failFirstTries(locks: LockService) {
  const submit = jest.spyOn(jobsOf(locks), 'submit');
  for (let tries = 0; tries < 8; tries++) submit.mockResolvedValueOnce({ status: 'unavailable' });
}

const losses = [
  ['a flush', ['single'], (world: World, topology) => world.command(topology, 'FLUSHALL')],
  ['an empty restart', ['single', 'cluster'], restart],
  ['a failover', ['sentinel'], failOver],
] as const;

for (const [loss, kinds, lose] of losses) {
  scenario(`a late instance does not repeat a tick after ${loss}`, [...kinds], async (world) => {
    const topology = await (lose === failOver ? withFailover(world) : withoutFailover(world));
    const work = jest.fn();
    const [runner, late] = await Promise.all([1, 2].map(() => scheduler(world, topology, work)));
    if (lose === failOver) await lag(world, topology);
    await runner.tick();
    await lose(world, topology);
    await late.tick();
    expect(work).toHaveBeenCalledTimes(1);
  });
}

scenario(
  'an instance that only saw a turn puts it back when the runner has gone',
  ['single'],
  async (world) => {
    const server = await world.start();
    const work = jest.fn();
    const [runner, witness, late] = await Promise.all([1, 2, 3].map(() => scheduler(world, server, work)));
    await runner.tick();
    await witness.tick();
    await runner.close();
    await server.client.flushall();
    await late.tick();
    expect(work).toHaveBeenCalledTimes(1);
  },
);

scenario(
  'a look that is answered after the work began leaves the turn confirmed',
  ['single'],
  async (world) => {
    const server = await world.start();
    const jobs = jobsOf(await world.service(server, { ttl: '30s' }));
    const turn = { key: world.key, id: 'runner', per: 3_600_000, slack: 0, tick: 0, age: 0 };
    await jobs.turn(turn, true, now() + 5000);
    await Promise.all([jobs.turn(turn, false, now() + 5000), jobs.confirm(turn.key, turn.id)]);
    expect(jobs.known.get(turn.key)).toMatchObject({ id: 'runner', confirmed: true });
  },
);

scenario('a turn that was given back is not put back', ['single'], async (world) => {
  const server = await world.start();
  const [a, b] = await Promise.all([world.service(server), world.service(server)]);
  const jobs = jobsOf(a);
  const turn = { key: world.key, id: 'refused', per: 3_600_000, slack: 0, tick: 0, age: 0 };
  await jobs.turn(turn, true, now() + 5000);
  await jobs.giveBack(turn.key, turn.id);
  await server.restart();
  await world.granting(b);
  expect((await b.runOnce(world.key, () => {}, daily)).ran).toBe(true);
});

scenario(
  'nothing is granted until the turns are back, also when that takes several tries',
  ['single'],
  async (world) => {
    const server = await world.start();
    const work = jest.fn();
    const [runner, late] = await Promise.all([1, 2].map(() => scheduler(world, server, work)));
    await runner.tick();
    failFirstTries(runner.locks);
    await server.client.flushall();
    await late.tick();
    expect(work).toHaveBeenCalledTimes(1);
  },
);

scenario(
  'an instance that already has the lock takes no turn until the turns are back',
  ['single'],
  async (world) => {
    const server = await world.start();
    const work = jest.fn();
    const [runner, late] = await Promise.all([1, 2].map(() => scheduler(world, server, work)));
    const jobs = jobsOf(late.locks);
    const turn = jobs.turn.bind(jobs);
    let flushed = false;
    const asked = jest.spyOn(jobs, 'turn').mockImplementation(async (request, takes, expiresAt, ifHeld) => {
      // It asks only once it has the lock, as it does when it had to queue.
      if (ifHeld) return { status: 'unavailable' };
      // Its looks find the turn due, as they would have just before the other ran.
      if (!takes) return { status: 'ok', value: 'due' };
      if (!flushed) await server.client.flushall();
      flushed = true;
      return turn(request, takes, expiresAt);
    });
    await runner.tick();
    failFirstTries(runner.locks);
    await late.tick();
    expect([asked.mock.calls.some(([, takes]) => takes), work.mock.calls.length]).toEqual([true, 1]);
  },
);

it("an instance remembers a bounded number of turns, and others do not crowd out a scheduler's", () => {
  const known = new KnownTurns();
  const turn = (key: string, end = Infinity) => ({ key, id: key, mark: '', end, confirmed: true });
  known.add(turn('ended', 0), true);
  known.add(turn('report'), true);
  for (let user = 0; user < 10_050; user++) known.add(turn(`user:${user}`), false);
  expect(known.all(true).map(({ key }) => key)).toEqual(['report']);
  expect([known.all(false).length, known.get('user:49'), known.get('user:50').id]).toEqual([
    10_001,
    undefined,
    'user:50',
  ]);
});

scenario('a job with only `per` is reset by a flush, and not by a restart', ['single'], async (world) => {
  const server = await world.start();
  // The quiet period waits for an instance for as long as its leases last.
  const [a, b] = await Promise.all([1, 2].map(() => world.service(server, { ttl: '30s' })));
  const ran = async (locks: LockService) => (
    await world.granting(locks),
    (await locks.runOnce(world.key, () => {}, daily)).ran
  );
  expect(await ran(a)).toBe(true);
  await server.client.flushall();
  expect(await ran(a)).toBe(true);
  await server.restart();
  expect(await ran(b)).toBe(false);
});

scenario(
  'an instance that comes back late puts back its turns, but not over later ones',
  ['single'],
  async (world) => {
    const server = await world.start();
    const [{ locks: a, route }, b] = await Promise.all([member(world, server), world.service(server)]);
    const [again, once] = [`${world.key}:again`, `${world.key}:once`];
    const taker = (key: string) => server.client.hget(`lock:~locked:once:${key}`, 'id');
    for (const key of [again, once]) await a.runOnce(key, () => {}, daily);
    route.refuse();
    await server.restart();
    await world.granting(b);
    await b.runOnce(again, () => {}, daily);
    const later = await taker(again);

    route.heal();
    await until(() => taker(once), 'the turn to be put back');
    expect(await b.runOnce(once, () => {}, daily)).toEqual({ ran: false });
    expect(await taker(again)).toBe(later);
  },
);

scenario('a turn is put back on a Redis that is full', ['single'], async (world) => {
  const server = await world.start();
  const { locks, route } = await member(world, server);
  await locks.runOnce('report', () => {}, daily);
  const [turn] = await server.client.keys('*:once:*');
  route.refuse();
  await server.restart();
  await server.client.config('SET', 'maxmemory', 1);

  route.heal();

  await until(() => server.client.exists(turn), 'the turn to be put back');
  await server.client.config('SET', 'maxmemory', 0);
  await world.granting(locks);
  expect(await locks.runOnce('report', () => {}, daily)).toMatchObject({ ran: false });
});

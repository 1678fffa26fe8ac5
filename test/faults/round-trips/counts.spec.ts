// The table of round trips in docs/performance.md.
import { Controller, Param, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Idempotent, Locked, LockModule, LockService, RateLimited } from 'nestjs-locked';
import { isAvailable } from '../../support/servers/providers';
import { roundTripCounter } from '../../support/network/round-trips';
import { Kind, ownRoute, range, World } from '../../support/deployment';
import { toModuleOptions } from '../../support/servers';

const ONE_SERVER = {
  lock: 2,
  twoKeys: 2,
  twentyKeys: 2,
  firstRun: 3,
  replay: 1,
  idempotentAndLocked: 5,
  job: 4,
  jobThatIsNotDue: 1,
  threeRateLimits: 1,
};
/** The replica confirms the result, and only then is the lock released. */
const WITH_REPLICA = { ...ONE_SERVER, firstRun: 5, idempotentAndLocked: 7 };

const EXPECTED: Partial<Record<Kind, object>> = {
  single: ONE_SERVER,
  valkey: ONE_SERVER,
  replicated: WITH_REPLICA,
  sentinel: WITH_REPLICA,
  // A lock and the result or job that it guards may be on different shards. Each shard has a replica.
  cluster: { ...ONE_SERVER, firstRun: 6, idempotentAndLocked: 8, job: 6 },
  quorum: { lock: 2, twoKeys: 2, twentyKeys: 2 },
};

const MARK = 'counted';
const nothing = () => {};

@Controller()
class Shop {
  @Post('pay/:id')
  @Idempotent('pay:{param.id}', { shared: true })
  @Locked('wallet:{param.id}')
  async pay(@Param('id') id: string) {
    return { id };
  }

  @RateLimited('user:{0}', { limit: 100, per: '1s' })
  @RateLimited('team:{0}', { limit: 100, per: '1m' })
  @RateLimited('plan:{0}', { limit: 100, per: '1h' })
  async search(id: string) {
    return id;
  }
}

async function start(world: World) {
  const route = await ownRoute(world);
  const count = roundTripCounter(route, MARK);
  const { options, disconnect } = toModuleOptions(route.lockOptions);
  const controllers = world.kind === 'quorum' ? [] : [Shop];
  const root = { module: class App {}, imports: [LockModule.forRoot(options)], controllers };
  const app = await NestFactory.create(root, { logger: false, abortOnError: false });
  world.defer(() => app.close().finally(disconnect));
  await app.listen(0, '127.0.0.1');
  const [locks, url] = [app.get(LockService), await app.getUrl()];
  await world.granting(locks);

  const keys = (key: string, length: number) => range(length).map((index) => `${key}:${index}`);
  const calls: Record<keyof typeof ONE_SERVER, (key: string) => Promise<unknown>> = {
    lock: (key) => locks.withLock(key, nothing),
    twoKeys: (key) => locks.withLock(keys(key, 2), nothing),
    twentyKeys: (key) => locks.withLock(keys(key, 20), nothing),
    firstRun: (key) => locks.idempotent(key, () => 'paid'),
    replay: (key) => locks.idempotent(key, () => 'again'),
    idempotentAndLocked: async (key) =>
      expect(await (await fetch(`${url}/pay/${key}`, { method: 'POST' })).json()).toEqual({ id: key }),
    job: (key) => locks.runOnce(key, nothing, { per: '1d' }),
    jobThatIsNotDue: (key) => locks.runOnce(key, nothing, { per: '1d' }),
    threeRateLimits: (key) => app.get(Shop).search(key),
  };
  return { calls, count };
}

it.each((Object.keys(EXPECTED) as Kind[]).filter(isAvailable))(
  'each call waits for Redis as often as the manual says (%s)',
  async (kind) => {
    const world = new World(kind);
    try {
      const { calls, count } = await start(world);
      const names = Object.keys(EXPECTED[kind]);
      // Each shard loads the scripts, and opens its connection for WAIT.
      for (const round of range(kind === 'cluster' ? 20 : 1))
        for (const name of names) await calls[name](`warm-${round}`);

      // A job waits only briefly for one of its replies, so on a busy machine a single call can show a trip less.
      const most = {};
      for (const round of range(3)) {
        for (const name of names)
          most[name] = Math.max(most[name] ?? 0, await count(() => calls[name](`${MARK}-${round}`)));
      }
      expect(most).toEqual(EXPECTED[kind]);
    } finally {
      await world.end();
    }
  },
);

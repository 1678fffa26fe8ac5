import { outcome, scenario } from '../harness';

scenario('work whose own release finds the key deleted ends in a loss', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  const work = async (lock) => {
    await server.client.del(world.redisKey);
    return lock.release();
  };

  expect(await outcome(locks.withLock(world.key, work, { ttl: 60_000 }))).toBe('LOCK_LOST');
});

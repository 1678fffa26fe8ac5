// Release 0.1.0 cannot run beside the present build, but what it left in Redis must still open.
import { attempt, PATIENT, scenario } from '../faults/harness';
import { startInstance } from '../support/instance';
import { releasedBuild } from './release';

const build = releasedBuild('0.1.0');
const rate = { limit: 3, per: '1h' };

async function useAndClose({ load }, build, options, key, rate) {
  const locks = new (load(build).LockService)(options);
  await locks.start();
  const fixed = { renew: false, ttl: '1h' };
  const { id, token } = await locks.acquire(key, { ...fixed, wait: 40_000 });
  // Two holders on one key give its hash the long form.
  for (let count = 0; count < 2; count++) await locks.acquire(`${key}:pool`, { ...fixed, limit: 2 });
  await locks.runOnce(key, () => {}, { per: '1h' });
  for (let count = 0; count < 2; count++) await locks.rateLimit(key, rate);
  await locks.close();
  return { id, token };
}

scenario('the leases, turns and counts that release 0.1.0 stored still hold', ['single'], async (world) => {
  const { key } = world;
  const server = await world.start();
  const first = world.own(await startInstance());
  const { id, token } = await first.run(useAndClose, build, { ttl: 2000, ...server.lockOptions }, key, rate);

  const locks = await world.service(server);
  await world.granting(locks);

  expect((await locks.inspect(key)).holders).toMatchObject([{ id, token }]);
  expect(await attempt(locks, key)).toBe('LOCK_BUSY');
  expect((await locks.inspect(`${key}:pool`)).holders).toHaveLength(2);
  expect(await attempt(locks, `${key}:pool`, { limit: 2 })).toBe('LOCK_BUSY');
  expect(await locks.runOnce(key, () => {}, { per: '1h' })).toEqual({ ran: false });
  expect(await locks.rateLimit(key, rate)).toMatchObject({ allowed: true, remaining: 0 });
  expect(await locks.rateLimit(key, rate)).toMatchObject({ allowed: false });
  expect(await locks.release(key, id)).toBe(true);
  expect(await locks.withLock(key, (lock) => lock.token, { wait: PATIENT })).toBeGreaterThan(token);
});

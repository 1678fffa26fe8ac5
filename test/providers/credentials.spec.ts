// As with AWS IAM or Microsoft Entra: the password changes, and connections drop.
import { inspect } from 'node:util';
import { ALONE, attempt, follow, hold, scenario, until, World } from '../faults/harness';
import { TOPOLOGIES, withoutFailover } from '../recovery/losses';
import { host } from '../support/network/ports';

/** Servers that let nobody in without a password, and the options that reach them but have none for them. */
async function guarded(world: World) {
  const topology = await withoutFailover(world, { password: 'for-operators' });
  const { redis, quorum } = topology.lockOptions;
  const urls = topology.servers.map(({ port }) => `redis://${host}:${port}`);
  let lockOptions: object = quorum ? { quorum: urls } : { redis: urls[0] };
  if (redis?.cluster) lockOptions = { redis: { cluster: redis.cluster } };
  if (redis?.sentinels) lockOptions = { redis: { ...redis, password: undefined } };

  let generation = 0;
  const current = () => ({ username: 'app', password: `token-${generation}` });
  async function rotate() {
    generation++;
    const rules = ['on', 'resetpass', `>${current().password}`, '~*', '&*', '+@all'];
    await Promise.all(topology.servers.map(({ client }) => client.acl('SETUSER', 'app', ...rules)));
    await Promise.all(topology.servers.map(({ client }) => client.client('KILL', 'USER', 'app')));
  }
  await rotate();
  return { lockOptions, current, rotate };
}

scenario(
  'each new connection uses the password of the moment, and a holder keeps its lock',
  TOPOLOGIES,
  async (world) => {
    const servers = await guarded(world);
    const settings = { ttl: 10_000, credentials: async () => servers.current() };
    const [a, b] = await Promise.all([world.service(servers, settings), world.service(servers, settings)]);
    const holder = await hold(a, world.key);
    const next = follow(b, holder);

    for (let round = 0; round < 2; round++) {
      await servers.rotate();
      await Promise.all([world.granting(a), world.granting(b)]);
    }

    expect(await holder.finish()).toBe('done');
    expect(await next).toBe(ALONE);
  },
);

const outages = {
  throws: () => Promise.reject(new Error('The token service is down')),
  'never answers': () => new Promise(() => {}),
  'gives an old password': async () => ({ username: 'app', password: 'token-1' }),
};
for (const [fault, failing] of Object.entries(outages)) {
  scenario(
    `locking resumes after a while in which credentials ${fault}`,
    ['single', 'cluster'],
    async (world) => {
      const servers = await guarded(world);
      const working = async () => servers.current();
      const credentials = jest.fn<Promise<unknown>, []>(working);
      const locks = await world.service(servers, { credentials });

      credentials.mockClear().mockImplementation(failing);
      await servers.rotate();
      await until(() => credentials.mock.calls.length > 0, 'a new connection');
      expect(await attempt(locks, world.key)).toBe('LOCK_UNAVAILABLE');
      credentials.mockImplementation(working);

      await world.granting(locks);
    },
  );
}

scenario('wrong credentials fail start-up, and are not shown', TOPOLOGIES, async (world) => {
  const credentials = async () => ({ username: 'app', password: 'hunter2' });

  const error = await world.service(await guarded(world), { credentials }).catch((thrown) => thrown);

  expect(error.message).toMatch(/password/);
  expect(inspect(error, { depth: 9 })).not.toContain('hunter2');
});

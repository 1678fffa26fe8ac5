// Instances of release 0.1.0 are on no roster, so beside them a quiet period lasts as long as a lease.
import { Connection } from '../../libs/lock/src/stores/redis/connection';
import { LegacyWatch } from '../../libs/lock/src/stores/redis/legacy-watch';
import { hold, now, PATIENT, scenario, sleep, SLACK, timed, until, World } from '../faults/harness';
import { releasedBuild } from '../release/release';
import { startInstance } from '../support/instance';
import { startRoute } from '../support/servers';
import { restart, withoutFailover } from './losses';

// Not in a hook, which concurrent tests do not wait for.
const build = releasedBuild();
const ttl = 6000;

function open(context, build, lockOptions) {
  const { options } = context.load('./servers').toModuleOptions(lockOptions);
  context.locks = new (context.load(build).LockService)(options);
  return context.locks.start();
}

async function take({ locks, emit }, key, wait) {
  const { signal } = await locks.acquire(key, { wait });
  signal.addEventListener('abort', () => emit('told'));
}

async function mixedFleet(world: World) {
  const topology = await withoutFailover(world);
  const route: any = world.own(await startRoute(topology));
  const released = world.own(await startInstance());
  const [present] = await Promise.all([
    world.service(topology, { ttl }),
    released.run(open, build, { ttl, ...route.lockOptions }),
  ]);
  await released.run(take, world.key, PATIENT);
  // Time for each to greet the server after the other has.
  await sleep(2000 + SLACK);
  return { topology, route, released, present };
}

scenario('beside a released instance the pause is the full one', ['single', 'cluster'], async (world) => {
  const { topology, released, present } = await mixedFleet(world);

  const { ms } = await timed(() => restart(world, topology).then(() => world.granting(present)));

  expect(ms).toBeGreaterThanOrEqual(ttl);
  expect(released.events).toEqual([]);
  expect(await present.tryAcquire(world.key)).toBeNull();
});

for (const loss of ['restart', 'flush']) {
  scenario(`a released holder that is cut off during a ${loss} is told first`, ['single'], async (world) => {
    const { topology, route, released, present } = await mixedFleet(world);

    route.refuse();
    await (loss === 'flush' ? world.command(topology, 'FLUSHALL') : restart(world, topology));

    const enteredAt = await present.withLock(world.key, now, { wait: PATIENT });
    expect((await released.event('told')).at).toBeLessThan(enteredAt);
  });
}

scenario(
  'a released instance is waited for from its very first lock',
  ['single', 'cluster'],
  async (world) => {
    const topology = await withoutFailover(world);
    const route: any = world.own(await startRoute(topology));
    const released = world.own(await startInstance());
    await released.run((context, build) => void context.load(build), build);
    const present = await world.service(topology, { ttl });
    await world.granting(present);

    await released.run(open, build, { ttl, ...route.lockOptions });
    await released.run(take, world.key, 0);
    route.refuse();
    await restart(world, topology);

    const enteredAt = await present.withLock(world.key, now, { wait: PATIENT });
    expect((await released.event('told')).at).toBeLessThan(enteredAt);
  },
);

scenario('only the release is taken for the release', ['single'], async (world) => {
  const server = await world.start();
  const joined = jest.fn();
  const watch = new LegacyWatch('lock:~locked:server:', joined);
  const connection = new Connection(
    { port: server.port },
    {
      up: (client) => client.on('message', (channel, text) => watch.hear(channel, text)),
    },
  );
  world.own({ stop: () => connection.close() });
  await until(() => connection.client, 'a connection');
  await watch.start(connection);

  // Each of these writes the release's record.
  const present = await world.service(server, { ttl });
  await present.withLock(world.key, () => {}, { ttl: 2 * ttl, wait: PATIENT });
  await world.command(server, 'FLUSHALL');
  await world.granting(present);
  await connection.call('ping');
  expect(joined).not.toHaveBeenCalled();

  await world.own(await startInstance()).run(open, build, { ttl, ...server.lockOptions });
  await connection.call('ping');
  expect(joined).toHaveBeenCalled();
});

scenario(
  'a holder whose lock a released instance took after a flush does not succeed',
  ['single'],
  async (world) => {
    const { topology, released, present } = await mixedFleet(world);
    const key = `${world.key}:ours`;
    const holder = await hold(present, key);

    await world.command(topology, 'FLUSHALL');
    await released.run(({ locks }, key) => locks.withLock(key, () => {}, { wait: 20_000 }), key);

    expect(await holder.finish()).toBe('LOCK_LOST');
  },
);

// What an instance remembers of another may be out of date, if it was cut off some time before Redis lost its data.
import { ALONE, attempt, follow, hold, PATIENT, scenario, until, World } from '../../faults/harness';
import { startRoute } from '../../support/servers';
import { member, newsSpread, restart, withoutFailover } from '../losses';

/** Long enough that a short pause would end while the holder is still inside. */
const ttl = 7000;

/** A service that has only used a rate limit, and that the others have had time to hear of. */
async function idleMember(world: World, topology) {
  const route: any = world.own(await startRoute(topology));
  const locks = await world.service(route, { ttl });
  await until(() => locks.rateLimit(world.key, { limit: 5, per: '1m' }), 'a rate limit', PATIENT);
  await newsSpread();
  return { locks, route };
}

for (const snapshot of [false, true]) {
  scenario(
    `a holder is waited for although the survivor last knew it as idle (snapshot: ${snapshot})`,
    snapshot ? ['single'] : ['single', 'sentinel', 'cluster'],
    async (world) => {
      const topology = await withoutFailover(world);
      const survivor = await member(world, topology, { ttl });
      const idle = await idleMember(world, topology);
      if (snapshot) await world.command(topology, 'SAVE');
      survivor.route.refuse();
      const holder = await hold(idle.locks, world.key);

      idle.route.refuse();
      await restart(world, topology, { snapshot });
      survivor.route.heal();

      expect(await follow(survivor.locks, holder)).toBe(ALONE);
    },
  );
}

scenario('a holder is waited for although the survivor last knew it as unused', ['quorum'], async (world) => {
  const topology = await withoutFailover(world);
  const route: any = world.own(await startRoute(topology));
  const unused = await world.service(route, { ttl });
  const survivor = await member(world, topology, { ttl });
  survivor.route.refuse();
  const holder = await hold(unused, world.key);

  route.refuse();
  await restart(world, topology);
  survivor.route.heal();

  expect(await follow(survivor.locks, holder)).toBe(ALONE);
});

scenario(
  'a holder is waited for although the survivor last knew it as idle, two losses ago',
  ['single'],
  async (world) => {
    const server = await world.start();
    const [survivor, idle] = await Promise.all([idleMember(world, server), idleMember(world, server)]);
    survivor.route.refuse();
    await server.client.flushall();
    const holder = await hold(idle.locks, world.key);

    idle.route.refuse();
    await server.restart();
    survivor.route.heal();

    expect(await follow(survivor.locks, holder)).toBe(ALONE);
  },
);

scenario(
  'an idle instance gets its first lock with no wait while the others are in reach',
  ['single', 'sentinel', 'cluster'],
  async (world) => {
    const topology = await withoutFailover(world);
    await member(world, topology, { ttl });
    const idle = await idleMember(world, topology);

    expect(await attempt(idle.locks, world.key)).toBe('ran');
  },
);

scenario('an idle instance gets its first lock although another has died', ['single'], async (world) => {
  const server = await world.start();
  const [dead, idle] = await Promise.all([member(world, server, { ttl: 30_000 }), idleMember(world, server)]);

  dead.route.refuse();

  expect(await attempt(idle.locks, world.key, { wait: '5s' })).toBe('ran');
});

scenario(
  'a holder that the snapshot knows of is waited for, though the survivor last saw it dropped',
  ['single'],
  async (world) => {
    const server = await world.start();
    const survivor = await member(world, server, { ttl });
    const dropped = await member(world, server, { ttl });
    await server.client.save();
    const [record] = await server.client.keys('lock:~locked:record:*');
    const members = async () => (await server.client.hkeys(record)).filter((name) => name.startsWith('m:'));
    dropped.route.refuse();
    await until(async () => (await members()).length === 1, 'the silent instance to be dropped', 40_000);
    await newsSpread();
    survivor.route.refuse();
    dropped.route.heal();
    const holder = await hold(dropped.locks, world.key);

    dropped.route.refuse();
    await server.restart({ snapshot: true });
    survivor.route.heal();

    expect(await follow(survivor.locks, holder)).toBe(ALONE);
  },
);

// A first run waits for a replica that can answer, and keeps its lock until one has its result.
import { LockService } from 'nestjs-locked';
import { doctor } from '../../cli/doctor';
import { host } from '../../support/network/ports';
import { failOver, keptOut, member, newsSpread } from '../../recovery/losses';
import { outcome, PATIENT, scenario, until, World } from '../harness';

const CALM = { downAfter: 60_000, nodeTimeout: 60_000 };

/** Runs new work, and gives whether its lock is still held afterwards. */
async function keepsLock(world: World, locks: LockService): Promise<boolean> {
  await locks.idempotent(world.key, () => 'paid');
  return (await locks.inspect(`idempotent:${world.key}`)).holders.length > 0;
}

/** Makes the key's replica start again without its data, after `prepare` has been given it and its primary. */
async function resync(world: World, topology, prepare: (primary, replica) => Promise<unknown>) {
  const [primary] = await world.homes(topology);
  const [, port] = /port=(\d+)/.exec((await primary.info('replication')).slave0);
  const replica = topology.servers.find((server) => server.port === Number(port));
  // A Cluster names a replica only once it has heard that the replica has some data.
  await primary.client.set(`${world.key}:data`, '');
  for (const { client } of world.kind === 'cluster' ? topology.servers : []) {
    await until(async () => (await client.cluster('SLOTS')).flat(2).includes(replica.port), 'the news');
  }
  await prepare(primary, replica);
  await primary.client.call('DEBUG', 'CHANGE-REPL-ID');
  await primary.client.call('CLIENT', 'KILL', 'TYPE', 'replica');
  return { primary, replica };
}

const cutOffReplica = (world: World, topology) =>
  resync(world, topology, (_, { client }) =>
    client.config('SET', 'masteruser', 'nobody', 'masterauth', 'wrong'),
  );

const start = (world: World) => world.start({ ...CALM, config: { 'enable-debug-command': 'yes' } });

scenario('a replica in full sync is not waited for', ['replicated', 'sentinel', 'cluster'], async (world) => {
  const topology = await start(world);
  const { primary, replica } = await resync(world, topology, ({ client }) =>
    client.config('SET', 'repl-diskless-sync', 'yes', 'repl-diskless-sync-delay', 600),
  );
  await until(async () => (await primary.info()).slave0.includes('wait_bgsave'), 'the full sync');

  expect(await keepsLock(world, await world.service(topology))).toBe(false);
  expect((await doctor(topology)).troubles).toEqual([
    expect.stringMatching(`^warn replication .*${host}:${replica.port} is not replicating.*full sync`),
  ]);
});

scenario(
  'a replica that has stopped answering is not waited for, but the lock stays',
  ['replicated'],
  async (world) => {
    const { primary, replica } = await start(world);
    await primary.client.set('data', '');
    await primary.client.wait(1, 0);
    replica.pause();
    const lag = async () => Number(/lag=(\d+)/.exec((await primary.info()).slave0)[1]);
    await until(async () => (await lag()) > 10, 'the primary to show that', PATIENT);

    const locks = await world.service(primary);
    await world.granting(locks);
    // The wait for a replica opens a connection of its own.
    const connections = async () => (await primary.info('stats')).total_connections_received;
    const before = await connections();

    expect(await keepsLock(world, locks)).toBe(true);
    expect(await connections()).toBe(before);
    replica.resume();
    await until(
      async () => (await locks.inspect(`idempotent:${world.key}`)).holders.length === 0,
      'the release',
    );
  },
);

scenario(
  'a replica that is alive and not replicating is not waited for',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await start(world);
    const { replica } = await cutOffReplica(world, topology);

    expect(await keepsLock(world, await world.service(topology))).toBe(false);
    const name = world.kind === 'sentinel' ? `${host}:${replica.port}` : '';
    expect((await doctor(topology)).troubles).toEqual([
      expect.stringMatching(`^warn replication .*could be promoted is not replicating.*${name}`),
    ]);
  },
);

scenario(
  'once a replica has been cut off, a lock stays only where it may be on another shard than its result',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await start(world);
    const { locks } = await member(world, topology);
    const { primary } = await cutOffReplica(world, topology);
    const calls = async (command: string) =>
      Number(/calls=(\d+)/.exec((await primary.info('commandstats'))[`cmdstat_${command}`])?.[1] ?? 0);
    const heartbeats = await calls('hgetall');
    await until(async () => (await calls('hgetall')) > heartbeats + 1, 'the instance to see that');
    await world.granting(locks);

    expect(await keepsLock(world, locks)).toBe(world.kind === 'cluster');
  },
);

scenario(
  'work whose result the promoted replica never got does not run again',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await start(world);
    await cutOffReplica(world, topology);
    const { locks: a, route } = await member(world, topology, { ttl: '20s' });
    // On Cluster, some of these results are on that shard and have their locks on another.
    const keys = Array.from({ length: 40 }, (_, number) => `payment:${number}`);
    await Promise.all(keys.map((key) => a.idempotent(key, () => 'first')));
    const b = await world.service(topology);
    await newsSpread();

    // A is late, so the duplicates reach the new primary before the results do.
    route.refuse();
    route.cut();
    await failOver(world, topology);
    await keptOut(world, b);
    const duplicates = Promise.all(keys.map((key) => outcome(b.idempotent(key, () => 'second'))));
    await keptOut(world, b);
    route.heal();

    expect(new Set(await duplicates)).toEqual(new Set(['first']));
  },
);

scenario(
  'a first run waits out the quiet period of the shard that has its result',
  ['cluster'],
  async (world) => {
    const topology = await start(world);
    const [home] = await world.homes(topology);
    // The result goes on that shard and its lock on another, which goes on granting.
    const isSplit = async (key: string) =>
      (await topology.primaryOf(`lock:~locked:result:${key}`)) === home &&
      (await topology.primaryOf(`lock:idempotent:${key}`)) !== home;
    let key = 'payment';
    while (!(await isSplit(key))) key += '+';
    const { route } = await member(world, topology, { ttl: '12s' });
    const locks = await world.service(topology);
    await newsSpread();

    // The pause lasts for the absent instance's lease, which is longer than a default wait.
    route.refuse();
    route.cut();
    await failOver(world, topology);
    await keptOut(world, locks);

    expect(await locks.idempotent(key, () => 'ran', { wait: PATIENT })).toBe('ran');
  },
);

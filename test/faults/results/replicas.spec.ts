// A first run waits for a replica, and keeps its lock until one has its result. That must be one that can answer.
import { LockService } from 'nestjs-locked';
import { doctor } from '../../cli/doctor';
import { host } from '../../support/network/ports';
import { scenario, until, World } from '../harness';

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
  'a replica that is alive and not replicating is not waited for',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await start(world);
    await resync(world, topology, (_, { client }) =>
      client.config('SET', 'masteruser', 'nobody', 'masterauth', 'wrong'),
    );

    expect(await keepsLock(world, await world.service(topology))).toBe(false);
    expect((await doctor(topology)).troubles).toEqual([
      expect.stringMatching(/^warn replication .*could be promoted is not replicating/),
    ]);
  },
);

scenario(
  'a replica that was cut off just now is waited for, as it may be promoted',
  ['sentinel'],
  async (world) => {
    const topology = await start(world);
    const locks = await world.service(topology);
    await world.granting(locks);
    const { primary } = await resync(world, topology, (_, { client }) =>
      client.config('SET', 'masteruser', 'nobody', 'masterauth', 'wrong'),
    );
    const heartbeats = async () =>
      Number(/calls=(\d+)/.exec((await primary.info('commandstats')).cmdstat_hgetall)[1]);
    const before = await heartbeats();
    await until(async () => (await heartbeats()) > before + 1, 'the instance to see that');
    await world.granting(locks);

    expect(await keepsLock(world, locks)).toBe(true);
  },
);

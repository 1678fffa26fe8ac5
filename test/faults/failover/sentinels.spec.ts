// Sentinels as Kubernetes runs them: replaced by new ones at new addresses, and known by host name.
import { describe } from '../../../libs/lock/src/core/log';
import { doctor } from '../../cli/doctor';
import { host } from '../../support/network/ports';
import { follow, startRedis, startReplicated } from '../../support/servers';
import { attempt, hold, scenario, sleep, TTL, until, World } from '../harness';

const name = 'locks';
const listed = ({ client }, what: string): Promise<string[][]> => client.call('SENTINEL', what, name);
const field = (entry: string[], wanted: string) => entry[entry.indexOf(wanted) + 1];
const through = (sentinels) => ({
  sentinels,
  lockOptions: { redis: { name, sentinels: sentinels.map(({ port }) => ({ host, port })) } },
});

/** A quorum of 9 means that they never fail over by themselves, however busy the machine is. */
async function addSentinels(world: World, count: number, primary, address = host, config = {}) {
  const watching = {
    ...config,
    'sentinel monitor': `${name} ${address} ${primary.port} 9`,
    'sentinel down-after-milliseconds': `${name} 3000`,
  };
  const start = async () => world.own(await startRedis({ sentinel: true, config: watching }));
  return Promise.all(Array.from({ length: count }, start));
}

/** Three Sentinels that still list `gone` others and a replica, all of which have been replaced. */
async function afterReplacements(world: World, gone: number) {
  const { primary, replica } = world.own(await startReplicated());
  await follow(world.own(await startRedis()), primary);
  const all = await addSentinels(world, 3 + gone, primary);
  const [live, old] = [all.slice(0, 3), all.slice(3)];
  const eachLists = (wanted: (entry: string[]) => boolean, count: number) =>
    until(async () => {
      const lists = live.map(async (each) => [
        ...(await listed(each, 'SENTINELS')),
        ...(await listed(each, 'REPLICAS')),
      ]);
      return (await Promise.all(lists)).every((entries) => entries.filter(wanted).length === count);
    }, `${count} entries`);
  await eachLists(() => true, 2 + gone + 2);
  await Promise.all([...old, replica].map((each) => each.kill()));
  await eachLists((entry) => field(entry, 'flags').includes('s_down'), gone + 1);
  return { live, old, replica };
}

scenario(
  'locks work while the Sentinels that have gone could elect nobody, and doctor warns',
  ['sentinel'],
  async (world) => {
    const { live, old, replica } = await afterReplacements(world, 3);

    expect(await attempt(await world.service(through(live)), world.key, { wait: '10s' })).toBe('ran');
    const { fit, troubles } = await doctor(through(live));
    expect([fit, troubles]).toEqual([
      true,
      [expect.stringMatching(/^warn replication .*SENTINEL RESET locks/)],
    ]);
    for (const { port } of [...old, replica]) expect(troubles[0]).toContain(`${host}:${port}`);
  },
);

scenario('where they could, the error names SENTINEL RESET, which mends it', ['sentinel'], async (world) => {
  const { live } = await afterReplacements(world, 4);
  const locks = await world.service(through(live));

  const error = await locks.withLock(world.key, () => 'ran', { wait: 0 }).catch((error) => error);
  expect([error.code, describe(error)]).toEqual([
    'LOCK_UNAVAILABLE',
    expect.stringContaining('SENTINEL RESET locks'),
  ]);
  const { fit, text } = await doctor(through(live));
  expect([fit, text]).toEqual([false, expect.stringContaining('SENTINEL RESET')]);
  expect(text).not.toContain('Check the address');

  for (const { client } of live) await client.call('SENTINEL', 'RESET', name);
  expect(await attempt(locks, world.key, { wait: '20s' })).toBe('ran');
});

scenario(
  'locks go on without Sentinels that knew the replica by its host name',
  ['sentinel'],
  async (world) => {
    const { primary, replica } = world.own(await startReplicated());
    // As after a failover: the Sentinels keep the name under which they knew the former primary.
    const sentinels = await addSentinels(world, 3, primary, 'localhost', {
      'sentinel resolve-hostnames': 'yes',
      'sentinel announce-hostnames': 'yes',
      'sentinel known-replica': `${name} localhost ${replica.port}`,
    });
    for (const sentinel of sentinels) {
      await until(async () => (await listed(sentinel, 'SENTINELS')).length === 2, 'the other Sentinels');
      expect((await listed(sentinel, 'REPLICAS')).map((entry) => field(entry, 'ip'))).toContain('localhost');
    }
    const locks = await world.service(through(sentinels));
    expect((await doctor(through(sentinels))).troubles).toEqual([]);
    const holder = await hold(locks, world.key, { ttl: 2 * TTL });

    await Promise.all(sentinels.map((sentinel) => sentinel.kill()));
    // For longer than their last word is good for, and than the lease.
    await sleep(3 * TTL);

    expect([await attempt(locks, `${world.key}:other`), await holder.finish()]).toEqual(['ran', 'done']);
  },
);

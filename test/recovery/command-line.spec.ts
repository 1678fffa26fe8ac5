import { hold, scenario, sleep, until, World } from '../faults/harness';
import { startRoute } from '../support/servers';
import { serveTls } from '../support/servers/tls';
import { addressOf, commandLine } from './command-line';
import { FIRST_CONTACT, TOPOLOGIES, withoutFailover } from './losses';

const keyCounts = (servers) => Promise.all(servers.map(({ client }) => client.dbsize()));

const writes = async (world: World, topology) =>
  Promise.all(
    (await world.homes(topology)).map(async (home) => (await home.info()).rdb_changes_since_last_save),
  );

scenario('the command line writes nothing to a new Redis', TOPOLOGIES, async (world) => {
  const topology = await withoutFailover(world);

  const { code, out } = await commandLine('show', world.key, ...addressOf(topology));

  expect([code, out]).toEqual([0, expect.stringContaining('is free')]);
  expect(await keyCounts(topology.servers)).toEqual(topology.servers.map(() => 0));
});

scenario('the command line does not end a quiet period that is overdue', ['single'], async (world) => {
  const server = await world.start();
  const route: any = world.own(await startRoute(server));
  world.service(route).catch(() => {});
  await until(() => server.client.dbsize(), 'an instance to begin the quiet period');
  route.refuse();
  await sleep(FIRST_CONTACT);
  const before = await writes(world, server);

  const runs = await Promise.all(
    [['ls'], ['show', world.key], ['release', world.key]].map((args) =>
      commandLine(...args, ...addressOf(server)),
    ),
  );

  expect(runs.slice(0, 2)).toMatchObject([{ code: 0 }, { code: 0 }]);
  expect(await writes(world, server)).toEqual(before);

  // It tries the lock script on a spare key, so it writes, but not to the record.
  const record = () => server.client.hgetall('lock:~locked:record:{lock:~locked:server:0}');
  const quiet = await record();
  expect(await commandLine('doctor', ...addressOf(server))).toMatchObject({ code: 0 });
  expect([quiet.quiet, await record()]).toEqual(['1', quiet]);
});

scenario(
  'the command line trusts the certificate that --ca names, and no other',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { url, ca } = world.own(await serveTls(server));
    const holder = await hold(await world.service(server, { ttl: '1m' }), world.key);

    const [trusting, wary, mistyped] = await Promise.all(
      [['--ca', ca], [], ['--ca', `${ca}.missing`]].map((option) =>
        commandLine('ls', '--url', url, ...option),
      ),
    );

    expect(trusting).toMatchObject({ code: 0, out: expect.stringContaining(holder.lock.id) });
    expect(wary).toMatchObject({ code: 1, err: expect.stringMatching(/certificate/) });
    expect(mistyped).toMatchObject({ code: 1, err: expect.stringContaining(`${ca}.missing`) });
  },
);

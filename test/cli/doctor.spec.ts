import { hostname } from 'node:os';
import { hold, scenario, until } from '../faults/harness';
import { TOPOLOGIES, withoutFailover } from '../recovery/losses';
import { host } from '../support/network/ports';
import { startProxy } from '../support/network/proxy';
import { addressOf, commandLine } from '../recovery/command-line';
import { at, doctor, starts } from './doctor';

const NAMES = {
  single: /one server/,
  sentinel: /Sentinels name.*1 replica/,
  cluster: /Cluster of 3 shards/,
  quorum: /quorum of 3/,
};

scenario(
  'doctor finds a good Redis fit, leaves no key, and says who is connected',
  TOPOLOGIES,
  async (world) => {
    const topology = await withoutFailover(world);

    const empty = await doctor(topology);
    expect(empty).toMatchObject({ fit: true, troubles: [], text: expect.stringMatching(NAMES[world.kind]) });
    expect(empty.text).toMatch(
      /^ok version \w+ \d.*\nok topology .*\nok eviction .*\nok permissions .*\nok wake-ups .*\nok failover .*replication id\nok instances none/,
    );
    for (const { client } of topology.servers) expect(await client.dbsize()).toBe(0);

    const holder = await hold(await world.service(topology, { ttl: '1m' }), world.key);
    const { code, out } = await commandLine('doctor', ...addressOf(topology));
    expect([code, out]).toEqual([0, expect.stringMatching(/\nThis Redis is fit for locks\.\n$/)]);
    expect(out).toContain(`1 connected: ${hostname()}:${process.pid}`);
    expect(await holder.finish()).toBe('done');
  },
);

scenario('doctor names the one shard that evicts, with the fix', ['cluster'], async (world) => {
  const cluster = await withoutFailover(world);
  const { client, port } = cluster.servers[1];
  await client.config('SET', 'maxmemory', '100mb', 'maxmemory-policy', 'allkeys-lru');

  const fault = new RegExp(`^fail eviction ${host}:${port}: allkeys-lru.*noeviction`);
  expect(await doctor(cluster)).toMatchObject({ fit: false, troubles: [expect.stringMatching(fault)] });
  expect(await doctor(cluster, '--allow-eviction')).toMatchObject({
    fit: true,
    troubles: [expect.stringMatching(/^warn/)],
  });
  expect(await starts(world, cluster)).toBe(false);
});

scenario('doctor fails for just those users with whom start-up fails', ['single'], async (world) => {
  const server = await world.start();
  const users: [rules: string, fit: boolean, trouble: RegExp][] = [
    ['-eval', false, /^fail permissions .*ACL rules/],
    ['-evalsha', false, /^fail permissions/],
    ['-hgetall', false, /^fail permissions/],
    ['-info -script', false, /^fail permissions/],
    ['resetkeys ~other:*', false, /^fail permissions .*~lock:\*/],
    ['resetpass >other', false, /^fail connection .*password/],
    ['-info', true, /^warn permissions .*INFO/m],
    ['-scan', true, /^warn permissions .*SCAN/],
    ['resetchannels', true, /^warn wake-ups SUBSCRIBE/],
    ['-publish', true, /^warn wake-ups .*PUBLISH/],
  ];
  for (const [index, [rules, fit, trouble]] of users.entries()) {
    await server.client.acl('SETUSER', `user${index}`, ...`on >secret ~* &* +@all ${rules}`.split(' '));
    const user = at(`redis://user${index}:secret@${host}:${server.port}`);
    const found = await doctor(user, '--allow-eviction');
    expect([rules, found.fit, await starts(world, user)]).toEqual([rules, fit, fit]);
    expect(found.troubles.filter((line) => !line.startsWith('warn eviction')).join('\n')).toMatch(trouble);
    expect(found.text).not.toContain('secret');
  }
});

scenario(
  'doctor asks for `evictionPolicy` where the server does not tell its own',
  ['single'],
  async (world) => {
    const server = await world.start({ config: { user: 'default on nopass ~* &* +@all -info' } });

    expect((await doctor(server)).text).toMatch(/^fail eviction .*`evictionPolicy`.*will not start/m);
    expect((await doctor(server, '--allow-eviction')).text).not.toContain('evictionPolicy');
    expect(await doctor(server, '--eviction-policy', ' Volatile-LRU')).toMatchObject({ fit: true });
    expect((await doctor(server, '--eviction-policy', 'allkeys-lru')).text).toMatch(
      /^fail eviction .*may evict/m,
    );
    await expect(world.service(server)).rejects.toThrow('evictionPolicy');
  },
);

scenario('doctor notices wake-ups that vanish on the way', ['single'], async (world) => {
  const proxy = world.own(await startProxy(await world.start()));
  proxy.drop('replies', '$7\r\nmessage\r\n');

  expect(await doctor(at(proxy.url))).toMatchObject({
    fit: true,
    troubles: [expect.stringMatching(/^warn wake-ups .*did not arrive/)],
  });
});

scenario('doctor fails for a replica', ['replicated'], async (world) => {
  const { replica } = await world.start();

  expect((await doctor(replica)).troubles).toEqual([
    expect.stringMatching(/^fail topology .*replica.*primary/),
  ]);
});

scenario('doctor fails for a name that the Sentinels do not know', ['sentinel'], async (world) => {
  const { troubles } = await doctor(await withoutFailover(world), '--sentinel', 'mistyped');

  expect(troubles).toEqual([expect.stringMatching(/^fail connection .*mistyped/)]);
});

scenario(
  'doctor lets a quorum lack a minority, but no more, and no server twice',
  ['quorum'],
  async (world) => {
    const [first, second, away] = (await withoutFailover(world)).servers;
    await away.kill();
    const of = (...servers) => doctor({ lockOptions: { quorum: servers.map(({ url }) => url) } });

    const found = await Promise.all([
      of(first, second, away),
      of(first, away, away),
      of(first, second, first),
    ]);

    expect(found).toMatchObject([
      { fit: true, troubles: [expect.stringMatching(`^warn connection ${host}:${away.port}`)] },
      { fit: false, troubles: [expect.stringMatching(/^fail connection/)] },
      { fit: false, troubles: [expect.stringMatching(/^fail topology .*twice/)] },
    ]);
  },
);

scenario('doctor says whom a quiet period waits for, and does not end it', ['single'], async (world) => {
  const server = await world.start();
  const { a, routeA } = await world.pair(server, { ttl: '30s' });
  await hold(a, world.key);
  const record = () => server.client.hgetall('lock:~locked:record:{lock:~locked:server:0}');
  const member = `${hostname()}:${process.pid}`;
  routeA.refuse();
  await server.client.save();
  await server.restart({ snapshot: true });
  await until(async () => (await record()).quiet === '1', 'the quiet period');

  const { fit, troubles } = await doctor(server);

  expect([fit, troubles]).toEqual([
    true,
    [expect.stringMatching(`^warn instances .*quiet period waits for.* ${member}`)],
  ]);
  expect((await record()).quiet).toBe('1');
});

// A forgotten result that a loss of data brings back must not displace the run that followed it.
import {
  expectShortPause,
  keptOut,
  member,
  newsSpread,
  restart,
  withoutFailover,
} from '../../recovery/losses';
import { host } from '../../support/network/ports';
import { startProxy } from '../../support/network/proxy';
import { synced } from '../../support/servers';
import { outcome, PATIENT, scenario, until, World } from '../harness';

const patient = { wait: PATIENT };

/** Work that gives 'second' once `finish` is called. */
function pausedWork() {
  let begin!: () => void;
  let finish!: () => void;
  const begun = new Promise<void>((resolve) => (begin = resolve));
  const finished = new Promise<void>((resolve) => (finish = resolve));
  return { begun, finish, work: () => (begin(), finished.then(() => 'second')) };
}

scenario('a save that waited for Redis replaces a forgotten result', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server, { ttl: '20s' });
  await world.granting(locks);
  await locks.idempotent('pay', () => 'first');
  await server.client.save();
  await locks.forgetResult('pay');
  const { begun, finish, work } = pausedWork();
  const second = locks.idempotent('pay', work);
  await begun;

  const restarted = server.restart({ snapshot: true });
  await new Promise((resolve) => server.client.once('close', resolve));
  finish();
  await restarted;

  const answer = await second;
  await world.granting(locks);
  expect([answer, await locks.idempotent('pay', () => 'third', patient)]).toEqual(['second', 'second']);
});

scenario(
  'a runner that is still saving does not bring a forgotten result back',
  ['replicated'],
  async (world) => {
    const { primary, replica } = await world.start();
    const [address, link] = [world.own(await startProxy(primary)), world.own(await startProxy(primary))];
    await replica.client.replicaof(host, link.port);
    await until(() => link.accepted > 0, 'the replica to use its new link');
    const start = () => world.service({ lockOptions: { redis: address.url } });
    const [a, b] = await Promise.all([start(), start()]);
    await Promise.all([world.granting(a), world.granting(b)]);
    await synced(replica, primary);
    await newsSpread();
    // The replica gets neither the result nor its trace, so the runner saves it again and again.
    link.blackhole();
    await a.idempotent('pay', () => 'first');
    expect(await b.forgetResult('pay')).toBe(true);
    await a.inspect('pay');

    await primary.kill();
    await replica.client.replicaof('NO', 'ONE');
    address.target = replica.port;

    const locks = await world.service(replica);
    expect(await locks.idempotent('pay', () => 'second', patient)).toBe('second');
  },
);

scenario('a snapshot does not bring back the first of two forgotten runs', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  await world.granting(locks);
  await locks.idempotent('prices', () => 'first');
  await server.client.save();
  await locks.forgetResult('prices');
  await locks.idempotent('prices', () => 'second');
  await locks.forgetResult('prices');

  await server.restart({ snapshot: true });

  expect(await locks.idempotent('prices', () => 'third', patient)).toBe('third');
});

scenario(
  'an instance that never heard of a forget does not replay that result',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { locks, route } = await member(world, server, { ttl: '20s' });
    await locks.idempotent('pay', () => 'first');
    await server.client.save();
    await locks.forgetResult('pay');
    const newcomer = await world.service(server);
    await newsSpread();
    route.refuse();
    await server.restart({ snapshot: true });
    await keptOut(world, newcomer);

    const answer = newcomer.idempotent('pay', () => 'second', patient);
    await newcomer.inspect('pay');
    route.heal();

    expect(await answer).toBe('second');
  },
);

scenario('the quiet period lasts until a slow link has carried every erasure', ['single'], async (world) => {
  const server = await world.start();
  const link = world.own(await startProxy(server));
  const locks = await world.service({ lockOptions: { redis: link.url } }, { ttl: '20s' });
  await world.granting(locks);
  const keys = Array.from({ length: 1500 }, (_, number) => `${number}:`.padEnd(900, 'x'));
  await Promise.all(keys.map((key) => locks.idempotent(key, () => 'first')));
  await server.client.save();
  for await (const result of locks.listResults()) await locks.forgetResult(result);
  const newcomer = await world.service(server);
  await newsSpread();
  link.limit(2_500_000);

  await server.restart({ snapshot: true });

  const answers = await Promise.all(keys.map((key) => newcomer.idempotent(key, () => 'second', patient)));
  expect(new Set(answers)).toEqual(new Set(['second']));
});

scenario(
  'a long quiet period ends no patient replay, and leaves nothing half forgotten',
  ['single'],
  async (world) => {
    const server = await world.start();
    const [{ route }, locks] = await Promise.all([
      member(world, server, { ttl: '30s' }),
      world.service(server),
    ]);
    await locks.idempotent('pay', () => 'first');
    await newsSpread();
    await server.client.save();
    route.refuse();
    await server.restart({ snapshot: true });
    await keptOut(world, locks);

    const replay = outcome(locks.idempotent('pay', () => 'second', patient));
    // Together they outlast the default `wait`.
    for (let tries = 0; tries < 2; tries++)
      expect(await outcome(locks.forgetResult('pay'))).toBe('LOCK_UNAVAILABLE');
    route.heal();

    expect(await replay).toBe('first');
  },
);

scenario(
  'an instance that misses the quiet period does not replay what it forgot',
  ['single'],
  async (world) => {
    const server = await world.start();
    const { locks, route } = await member(world, server);
    await locks.idempotent('pay', () => 'first');
    await server.client.save();
    await locks.forgetResult('pay');
    route.refuse();
    await server.restart({ snapshot: true });
    await world.granting(await world.service(server));

    route.heal();

    expect(await locks.idempotent('pay', () => 'second', patient)).toBe('second');
  },
);

scenario('a flush does not make an instance lose track of what was forgotten', ['single'], async (world) => {
  const server = await world.start();
  const { locks } = await member(world, server);
  await locks.idempotent('pay', () => 'first');
  await server.client.save();
  await locks.forgetResult('pay');
  // Unlike FLUSHALL, it leaves the snapshot alone.
  await server.client.flushdb();
  await world.granting(locks);

  await server.restart({ snapshot: true });

  expect(await locks.idempotent('pay', () => 'second', patient)).toBe('second');
});

scenario('a forget that waited for Redis erases the latest run', ['replicated'], async (world) => {
  const { primary } = await world.start();
  const { a, b, routeA, routeB } = await world.pair(primary, { ttl: '20s' });
  await newsSpread();
  await a.idempotent('pay', () => 'first');
  await primary.client.save();
  await a.forgetResult('pay');
  await b.idempotent('pay', () => 'second');
  for (const route of [routeA, routeB]) route.refuse();
  await primary.restart({ snapshot: true });

  const forgotten = a.forgetResult('pay');
  // B comes late, with the second result.
  routeA.heal();
  await keptOut(world, a);
  routeB.heal();

  expect(await forgotten).toBe(true);
  expect(await a.idempotent('pay', () => 'third', patient)).toBe('third');
});

async function withoutChannels(world: World) {
  const { primary } = await world.start({ config: { user: 'app on >secret ~* resetchannels +@all' } });
  const redis = `redis://app:secret@127.0.0.1:${primary.port}`;
  const start = () => world.service({ lockOptions: { redis } }, { ttl: '20s' });
  const [a, b, operator] = await Promise.all([start(), start(), start()]);
  await Promise.all([world.granting(a), world.granting(b)]);
  await newsSpread();
  return { primary, a, b, operator };
}

scenario(
  'without channels, a forgotten result does not beat a run under way',
  ['replicated'],
  async (world) => {
    const { primary, a, b, operator } = await withoutChannels(world);
    await a.idempotent('pay', () => 'first');
    await operator.forgetResult('pay');
    await operator.close();
    const { begun, finish, work } = pausedWork();
    const second = b.idempotent('pay', work);
    await begun;

    await primary.restart();
    await newsSpread();
    await Promise.all([world.granting(a), world.granting(b)]);
    finish();

    expect(await second).toBe('second');
  },
);

scenario('without channels, a result that was forgotten twice stays gone', ['replicated'], async (world) => {
  const { primary, a, b, operator } = await withoutChannels(world);
  await a.idempotent('pay', () => 'first');
  await operator.forgetResult('pay');
  await b.idempotent('pay', () => 'second');
  await operator.forgetResult('pay');
  await operator.close();
  await primary.client.save();

  await primary.restart({ snapshot: true });
  await newsSpread();
  await Promise.all([world.granting(a), world.granting(b)]);

  expect(await a.idempotent('pay', () => 'new', patient)).toBe('new');
});

scenario("erasures for a shard that is away do not lengthen another's pause", ['cluster'], async (world) => {
  const cluster = await withoutFailover(world);
  const { locks, route } = await member(world, cluster, { ttl: '20s' });
  for (let number = 0; number < 20; number++) {
    await locks.idempotent(`pay:${number}`, () => 'first');
    await locks.forgetResult(`pay:${number}`);
  }
  const [home] = await world.homes(cluster);
  route.to(cluster.servers.find((each) => each !== home)).refuse();

  await restart(world, cluster);

  await expectShortPause(() => locks.withLock(world.key, () => {}, patient));
});

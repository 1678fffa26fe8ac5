import { follow as replicate, startRoute, synced } from '../../support/servers';
import { holdThroughLoss } from '../data-loss';
import { ALONE, attempt, follow, hold, PATIENT, scenario, SLACK, sleep, TTL, until } from '../harness';

/** Stops replication from `primary`, while Sentinels and other nodes still reach it. */
function starveReplica(primary) {
  primary.peerProxy.tap(({ direction, data }) => direction === 'replies' && data.includes('lock:'));
}

scenario(
  'a holder outlasts the promotion by hand of a replica that never saw it',
  ['replicated'],
  async (world) => {
    const group = await world.start({ partitionable: true });
    // The one address that applications know, as a managed Redis gives it.
    const address: any = world.own(await startRoute(group.primary));
    const [endpoint] = address.proxies;
    const behindEndpoint = { servers: [endpoint], primary: group.primary, lockOptions: address.lockOptions };

    const ending = await holdThroughLoss(world, behindEndpoint, {
      prepare: async () => {
        await synced(group.replica, group.primary);
        group.primary.peerProxy.blackhole();
      },
      lose: async () => {
        await group.primary.kill();
        await group.replica.client.replicaof('NO', 'ONE');
        expect(await group.replica.client.exists(world.redisKey)).toBe(0);
        endpoint.target = group.replica.port;
      },
    });
    expect(ending).toBe('done');
  },
);

scenario('a holder outlasts a failover to a replica that never saw it', ['sentinel'], async (world) => {
  const group = await world.start({ partitionable: true });
  const [old] = await world.homes(group);
  const ending = await holdThroughLoss(world, group, {
    ttl: 10_000,
    prepare: async () => starveReplica(old),
    lose: async () => {
      const promoted = await group.failover();
      await old.kill();
      expect(await promoted.client.exists(world.redisKey)).toBe(0);
    },
  });
  expect(ending).toBe('done');
});

scenario('a holder outlasts a failover to a replica that never saw it', ['cluster'], async (world) => {
  const cluster = await world.start({ partitionable: true });
  const [old] = await world.homes(cluster);
  const replica = await cluster.replicaOf(old);
  const ending = await holdThroughLoss(world, cluster, {
    ttl: 10_000,
    prepare: async () => old.peerProxy.blackhole(),
    lose: async () => {
      await old.kill();
      await replica.client.cluster('FAILOVER', 'TAKEOVER');
      await cluster.settled();
      expect(await replica.client.exists(world.redisKey)).toBe(0);
    },
  });
  expect(ending).toBe('done');
});

for (const when of ['before', 'after']) {
  scenario(
    `a holder that entered ${when} its primary was cut off is told before the next enters`,
    ['sentinel', 'cluster'],
    async (world) => {
      const topology = await world.start({ partitionable: true });
      const { a, b, routeA, routeB } = await world.pair(topology);
      const [old] = await world.homes(topology);
      let holder = when === 'before' && (await hold(a, world.key));

      // A and the old primary are on one side of the partition, everything else on the other.
      topology.isolate(old);
      for (const proxy of routeA.proxies) if (proxy !== routeA.to(old)) proxy.blackhole();
      routeB.to(old).refuse();
      holder ||= await hold(a, world.key);

      expect(await follow(b, holder)).toBe(ALONE);
      expect(await world.homes(topology)).not.toContain(old);
      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );
}

scenario(
  'an instance on a deposed primary finds its way to the new one',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await world.start({ partitionable: true });
    const { a } = await world.pair(topology);
    const [old] = await world.homes(topology);

    topology.isolate(old);
    await until(async () => (await world.homes(topology))[0] !== old, 'a failover');

    // For a moment it may still believe the old primary, which the new one's quiet period allows for.
    const heldOnNewPrimary = () => a.withLock(world.key, () => world.stored(topology), { wait: PATIENT });
    await until(heldOnNewPrimary, 'a lock on the new primary', 15_000);
  },
);

scenario('a holder outlasts the demotion and return of its primary', ['replicated'], async (world) => {
  const group = await world.start();
  const { primary, replica } = group;
  const { run_id: runId } = await primary.info();

  const ending = await holdThroughLoss(world, group, {
    prepare: async () => {
      await synced(replica, primary);
      await replica.client.replicaof('NO', 'ONE');
    },
    lose: async () => {
      await replicate(primary, replica);
      expect(await primary.client.exists(world.redisKey)).toBe(0);
      await primary.client.replicaof('NO', 'ONE');
    },
  });

  expect(ending).toBe('done');
  expect((await primary.info()).run_id).toBe(runId);
});

scenario('a claim in flight through a demotion and return is not granted', ['replicated'], async (world) => {
  const group = await world.start({ config: { 'repl-diskless-sync': 'no' } });
  const { primary, replica } = group;
  const { a, b, routeB } = await world.pair(group);
  await replica.client.replicaof('NO', 'ONE');
  const holder = await hold(a, world.key, { ttl: 6000 });
  const inFlight = routeB.when('requests', world.key, (link) => link.hold('requests'));
  const next = follow(b, holder);
  await inFlight;

  await primary.client.replicaof(replica.host, replica.port);
  await until(async () => !(await world.stored(group)));
  await primary.client.replicaof('NO', 'ONE');
  routeB.heal();

  await world.granting(b);
  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
});

scenario('a holder that renews on through a sudden takeover is told in time', ['cluster'], async (world) => {
  const cluster = await world.start({ partitionable: true, nodeTimeout: 60_000 });
  const { a, b, routeA } = await world.pair(cluster);
  const [old] = await world.homes(cluster);
  const replica = await cluster.replicaOf(old);
  cluster.isolate(old);
  const holder = await hold(a, world.key);
  const next = follow(b, holder);

  for (const proxy of routeA.proxies) if (proxy !== routeA.to(old)) proxy.blackhole();
  await replica.client.cluster('FAILOVER', 'TAKEOVER');
  void until(() => holder.lock.extend().catch(() => true));

  expect(await next).toBe(ALONE);
  expect(await holder.finish()).toBe('LOCK_LOST');
});

scenario(
  'a frozen primary that wakes after its failover grants nothing',
  ['sentinel', 'cluster'],
  async (world) => {
    const topology = await world.start({ partitionable: true });
    const { a, b, routeA } = await world.pair(topology);
    const [old] = await world.homes(topology);

    old.pause();
    topology.isolate(old);
    for (const proxy of routeA.proxies) if (proxy !== routeA.to(old)) proxy.blackhole();
    const holder = await hold(b, world.key);
    old.resume();

    expect(await follow(a, holder, { wait: 2000 })).toBe('LOCK_UNAVAILABLE');
    expect(await holder.finish()).toBe('done');
  },
);

scenario('the first replica to attach causes no pause', ['replicated'], async (world) => {
  const { primary } = await world.start({ replicas: 0 });
  const { primary: late } = await world.start({ replicas: 0 });
  const { a, b } = await world.pair(primary);
  const holder = await hold(a, world.key);

  await replicate(late, primary);

  for (let round = 0; round < 10; round++) {
    expect(await attempt(b, 'other')).toBe('ran');
    await sleep(TTL / 10);
  }
  expect(await holder.finish()).toBe('done');
});

/** Holders keep their locks and new claims are granted, all through two leases and the time to notice. */
async function expectNoDisturbance(world, topology, fault) {
  const { a, b } = await world.pair(topology);
  const holder = await hold(a, world.key);
  const next = follow(b, holder);

  await fault();

  for (let waited = 0; waited < 2 * TTL + SLACK; waited += 250) {
    expect(await attempt(b, `${world.key}:free`)).toBe('ran');
    await sleep(250);
  }
  expect(await holder.finish()).toBe('done');
  expect(await next).toBe(ALONE);
}

for (const [state, fault] of [
  ['dead', 'kill'],
  ['silent', 'pause'],
]) {
  scenario(`a ${state} replica disturbs nobody`, ['replicated', 'sentinel', 'cluster'], async (world) => {
    const topology = await world.start();
    const [home] = await world.homes(topology);
    const replica = (await topology.replicaOf?.(home)) ?? topology.servers.find((each) => each !== home);
    await expectNoDisturbance(world, topology, () => replica[fault]());
  });

  scenario(`${state} Sentinels disturb nobody while the replica lives`, ['sentinel'], async (world) => {
    const group = await world.start();
    await expectNoDisturbance(world, group, () => Promise.all(group.sentinels.map((each) => each[fault]())));
  });
}

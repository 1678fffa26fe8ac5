import { follow as replicate, startReplicated } from '../../support/servers';
import { ALONE, follow, hold, scenario } from '../harness';

for (const known of ['silent', 'detached'])
  scenario(
    `a replica that the Sentinels never named cannot vouch for a deposed primary whose own is ${known}`,
    ['sentinel'],
    async (world) => {
      const group = await world.start({ partitionable: true });
      const { a, b, routeA, routeB } = await world.pair(group);
      const [old] = await world.homes(group);
      const holder = await hold(a, world.key);

      // A, the old primary and its new replica end up on one side of the partition.
      for (const proxy of routeA.proxies) if (proxy !== routeA.to(old)) proxy.blackhole();
      const { primary: added }: any = world.own(
        await startReplicated({ replicas: 0, partitionable: true } as any),
      );
      added.peerProxy.blackhole();
      await replicate(added, { client: old.client, info: () => old.info(), peerPort: old.port });
      group.isolate(old);
      if (known === 'detached') {
        const list = await old.client.client('LIST', 'TYPE', 'replica');
        const ids = [...list.matchAll(/^id=(\d+)/gm)].map(([, id]) => Number(id)).sort((x, y) => x - y);
        for (const id of ids.slice(0, -1)) await old.client.client('KILL', 'ID', id);
      }
      routeB.to(old).refuse();

      expect(await follow(b, holder)).toBe(ALONE);
      expect(await holder.finish()).toBe('LOCK_LOST');
    },
  );

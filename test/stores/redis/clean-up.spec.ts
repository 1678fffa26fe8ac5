import { attempt, range, scenario, until } from '../../support/deployment';
import { startProxy } from '../../support/network/proxy';

const INDEX = 'lock:~locked:index';
const BACKLOG = 8000;

scenario(
  'a call waits behind one step of clean-up, however much there is to do',
  ['single'],
  async (world) => {
    const server = await world.start({ config: { 'maxmemory-policy': 'volatile-lru' } });
    const proxy = world.own(await startProxy(server));
    const locks = await world.service({ lockOptions: { redis: proxy.url } });
    await world.granting(locks);
    // While the index is of the wrong type, the names that belong in it pile up in the instance.
    await server.client.set(INDEX, '');
    for (const round of range(BACKLOG / 500)) {
      await Promise.all(
        range(500).map((user) => locks.rateLimit(`${round}:${user}`, { limit: 1, per: '1h' })),
      );
    }

    let [sent, call]: [string, Promise<unknown>?] = [''];
    await proxy.when('requests', 'rate:3600000:0:0\r\n', () => {
      proxy.tap(({ direction, data }) => void (direction === 'requests' && (sent += data)));
      call = attempt(locks, world.key);
    });

    expect(await call).toBe('ran');
    expect(sent.slice(0, sent.indexOf(world.key)).split('rate:3600000').length).toBeLessThan(600);
    await server.client.del(INDEX);
    await until(async () => (await server.client.zcard(INDEX)) >= BACKLOG, 'every name to be indexed');
  },
);

// Results that travel in pieces, in a rolling deploy.
import { start } from '../../release/builds';
import { startProxy } from '../../support/network/proxy';
import { scenario, until } from '../harness';

function pay({ locks }, key: string, letter: string, wait = 30_000) {
  const summary = (value: string) => `${value.length} × ${[...new Set(value)]}`;
  return locks.idempotent(key, () => letter.repeat(900_000), { wait }).then(summary, (error) => error.code);
}

scenario(
  'the last release replays a result that was saved in pieces, and never half of one',
  ['single'],
  async (world) => {
    const server = await world.start();
    const proxy = world.own(await startProxy(server));
    const [present, released] = await Promise.all([
      start(world, 'present', { lockOptions: { redis: proxy.url } }),
      start(world, 'released', server),
    ]);
    expect(await released.run(pay, 'old', 'a')).toBe('900000 × a');
    expect(await present.run(pay, 'old', 'b')).toBe('900000 × a');

    proxy.limit(20e6);
    const first = present.run(pay, 'new', 'a');
    await until(() => server.client.exists('lock:~locked:result:new'), 'the first piece');
    proxy.refuse();
    expect(await released.run(pay, 'new', 'b', 0)).toBe('LOCK_BUSY');
    proxy.heal();

    expect([await first, await released.run(pay, 'new', 'b')]).toEqual(['900000 × a', '900000 × a']);
  },
);

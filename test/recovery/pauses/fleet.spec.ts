// The work that Redis does for each instance does not grow with the number of instances.
import { scenario, World } from '../../faults/harness';
import { newsSpread, withoutFailover } from '../losses';

const SIZE = 20;

async function startFleet(world: World) {
  const server = await withoutFailover(world);
  const fleet = await Promise.all(Array.from({ length: SIZE }, () => world.service(server)));
  await Promise.all(fleet.map((locks) => world.granting(locks)));
  await newsSpread();
  return { server, fleet };
}

async function calls(server, command: string) {
  const stats = await server.info('commandstats');
  return Number(/calls=(\d+)/.exec(stats[`cmdstat_${command}`] ?? '')?.[1] ?? 0);
}

scenario('a join and a leave do not make the others read the roster', ['single'], async (world) => {
  const { server } = await startFleet(world);
  const before = await calls(server, 'hgetall');

  await (await world.service(server)).close();
  await (await world.service(server)).start();
  await newsSpread();

  expect((await calls(server, 'hgetall')) - before).toBeLessThan(SIZE / 2);
});

scenario('after a loss of data, the same memory of the roster is merged once', ['single'], async (world) => {
  const { server, fleet } = await startFleet(world);
  await server.client.config('RESETSTAT');

  await server.client.flushall();
  await Promise.all(fleet.map((locks) => world.granting(locks)));

  // Each script makes an HDEL and reads at most three fields, and merging a memory reads one for each member.
  const heartbeats = await calls(server, 'hdel');
  expect((await calls(server, 'hget')) - 3 * heartbeats).toBeLessThan(3 * SIZE);
});

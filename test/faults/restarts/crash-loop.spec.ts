import { ALONE, follow, hold, scenario, until } from '../harness';

scenario('a long lease is still waited for after a second empty restart', ['single'], async (world) => {
  const server = await world.start();
  const { a, b, routeA, routeB } = await world.pair(server);
  const heard = routeB.when('replies', 'longest\r\n$4\r\n8000');
  const holder = await hold(a, world.key, { ttl: 8000 });
  await heard;

  routeA.refuse();
  await server.restart();
  await until(() => b.inspect(world.key));
  await server.restart();

  expect(await follow(b, holder)).toBe(ALONE);
  expect(await holder.finish()).toBe('LOCK_LOST');
});

// A call for several keys asks for them together, and must still take its place in the queue like any other.
import { range } from '../../support/deployment';
import { attempt, behindProxy, hold, PATIENT, scenario, sleep, until, World } from '../harness';

const keysOf = ({ key }: World) => [`${key}:1`, `${key}:2`];
const patiently = { wait: PATIENT };

scenario('a later call does not pass a call for several keys', ['single'], async (world) => {
  const { a, b } = await behindProxy(world);
  const [first, second] = keysOf(world);
  const holder = await hold(b, first);
  const order = [];
  const calls = [
    a.withLock([first, second], () => order.push('earlier'), patiently),
    a.withLock(first, () => order.push('later'), patiently),
  ];
  await until(async () => (await b.inspect(first)).waiting === 2, 'both to queue');

  expect(await attempt(b, second, patiently)).toBe('ran');
  await holder.finish();
  await Promise.all(calls);
  expect(order).toEqual(['earlier', 'later']);
});

scenario('calls for several keys keep their order through a quiet period', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  await world.granting(locks);
  await server.restart();
  const [order, calls] = [[], []];
  for (const number of range(10)) {
    calls.push(locks.withLock(keysOf(world), () => order.push(number), patiently));
    // Out of step with the interval at which a claim is repeated.
    await sleep(37);
  }

  await Promise.all(calls);
  expect(order).toEqual(range(10));
});

scenario('a call holds no later key while its first is out of reach', ['cluster'], async (world) => {
  const cluster = await world.start({ replicas: 0, nodeTimeout: 60_000 });
  const locks = await world.service(cluster);
  const [first, home] = [`a${world.key}`, await cluster.primaryOf(world.redisKey)];
  let second = 'b';
  while ((await cluster.primaryOf(`lock:${second}`)) === home) second += 'b';
  await locks.withLock([first, second], () => {}, patiently);
  await home.kill();

  const call = attempt(locks, [first, second], patiently);
  expect(await attempt(locks, second, { wait: '5s' })).toBe('ran');
  await locks.close();
  await call;
});

scenario('a call holds no later key while its transaction waits for the first', ['single'], async (world) => {
  const { a, b } = await behindProxy(world);
  const [first, second] = keysOf(world);
  const holder = await hold(b, first);
  const both = a.transaction(() =>
    Promise.all([a.withLock(first, () => {}, patiently), a.withLock([first, second], () => {}, patiently)]),
  );
  await until(async () => (await b.inspect(first)).waiting === 1, 'the transaction to queue');

  expect(await attempt(b, second)).toBe('ran');
  await holder.finish();
  await both;
});

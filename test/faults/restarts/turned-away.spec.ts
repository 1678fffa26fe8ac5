import { PATIENT, scenario } from '../harness';

scenario('claims keep their order when Redis turns several batches away', ['single'], async (world) => {
  const server = await world.start();
  const locks = await world.service(server);
  await world.granting(locks);
  const numbers = [...Array(200).keys()];
  const order = [];

  await server.client.script('FLUSH');
  await Promise.all(numbers.map((n) => locks.withLock(world.key, () => order.push(n), { wait: PATIENT })));

  expect(order).toEqual(numbers);
});

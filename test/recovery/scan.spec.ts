import { Connection } from '../../libs/lock/src/stores/redis/connection/connection';
import { LeftoverScan } from '../../libs/lock/src/stores/redis/cleanup/leftover-scan';
import { Names } from '../../libs/lock/src/stores/redis/names';
import { scenario, until } from '../faults/harness';

scenario('the scan for leftovers passes over the keys that stay', ['single'], async (world) => {
  const server = await world.start();
  const connection = new Connection({ port: server.port }, { up() {} });
  world.own({ stop: () => connection.close() });
  const names = new Names('lock:');
  const staying = [...Object.values(names.records(names.leaseRecord(0))), names.seal(7), names.index()];
  const leftovers = [names.lock('order'), names.once('job'), names.rate('api', 1000), names.result('pay')];
  for (const name of [...staying, ...leftovers]) await server.client.set(name, 'anything');
  await until(() => connection.client, 'a connection');

  const found: string[] = [];
  await new LeftoverScan({ names, sweepLater: (name) => found.push(name) } as any, connection).takeTurn('0');

  expect(found.sort()).toEqual(leftovers.sort());
});

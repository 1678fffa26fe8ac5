import { DEFAULTS, hold, scenario, until } from '../../support/deployment';

scenario('a stall at maxclients does not cost a working connection', ['single', 'valkey'], async (world) => {
  const { client, host, port } = await world.start();
  // As in ioredis 5.6 and earlier, which send nothing on connecting, and so leave Redis's refusal to our first command.
  const redis = { host, port, disableClientInfo: true };
  const locks = await world.service({ lockOptions: { redis } }, DEFAULTS);
  const holder = await hold(locks, world.key);
  const ids = async () => (await client.client('LIST')).match(/^id=\d+/gm);
  const before = await ids();
  await client.config('SET', 'maxclients', before.length);

  await client.client('PAUSE', 1500, 'WRITE');
  await holder.lock.extend();

  await until(
    async () => !(await client.info('stats')).includes('rejected_connections:0'),
    'a second connection',
  );
  expect(await ids()).toEqual(before);
  expect(await holder.finish()).toBe('done');
});

// Only a claim that has ended may be dropped as an orphan.
import { renameSync } from 'node:fs';
import { join } from 'node:path';
import { newsSpread, restart, withoutFailover } from '../../recovery/losses';
import { attempt, hold, Kind, PATIENT, scenario, until, World } from '../harness';

const KINDS: Kind[] = ['single', 'cluster'];

async function restartWithData(world: World, topology) {
  await world.command(topology, 'SAVE');
  await restart(world, topology, { snapshot: true });
}

scenario('work that spans a restart and outlasts its shutdown keeps others out', KINDS, async (world) => {
  const topology = await withoutFailover(world);
  const { a, b } = await world.pair(topology, { ttl: '30s' });
  const holder = await hold(a, world.key);
  await restartWithData(world, topology);
  await world.granting(a);
  await holder.lock.extend();

  await a.close();
  await newsSpread();

  expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
});

scenario('work that spans a restart and passes maxHold keeps its lease', ['single'], async (world) => {
  const server = await withoutFailover(world);
  const { a, b } = await world.pair(server, { ttl: '4s' });
  // By then the restart lies more than two leases back.
  const holder = await hold(a, world.key, { maxHold: '11s' });
  await restartWithData(world, server);
  await until(() => !holder.inside(), 'maxHold to pass', 20_000);
  expect(holder.lock.signal.reason.cause.message).toContain('maxHold');

  expect(await attempt(b, world.key, { wait: 1000 })).toBe('LOCK_BUSY');
});

scenario(
  'work that began after a restart and outlasts its shutdown keeps others out',
  KINDS,
  async (world) => {
    const topology = await withoutFailover(world);
    const { a, b } = await world.pair(topology, { ttl: '30s' });
    await restartWithData(world, topology);
    await hold(a, world.key);

    await a.close();
    await newsSpread();

    expect(await attempt(b, world.key)).toBe('LOCK_BUSY');
  },
);

scenario(
  'a holder that was taken to have left keeps its lock and turn once back',
  ['single'],
  async (world) => {
    const server = await withoutFailover(world);
    const { a, b, routeA } = await world.pair(server, { ttl: '10m' });
    const holder = await hold(a, world.key);
    await b.close();
    await server.client.save();
    const [snapshot, backup] = ['dump.rdb', 'backup.rdb'].map((name) => join(server.dir, name));
    renameSync(snapshot, backup);

    // Redis starts without its data and is then restored. A misses both, so the newcomer never hears of it.
    routeA.refuse();
    await server.restart();
    const newcomer = await world.service(server);
    await world.granting(newcomer);
    renameSync(backup, snapshot);
    await server.restart({ snapshot: true });
    await world.granting(newcomer);
    routeA.heal();
    await world.granting(a);
    await newsSpread();

    expect(await attempt(newcomer, world.key)).toBe('LOCK_BUSY');
    const order: string[] = [];
    const first = a.withLock(world.key, () => order.push('A'), { wait: PATIENT });
    await world.queued(newcomer);
    const second = newcomer.withLock(world.key, () => order.push('newcomer'), { wait: PATIENT });
    await world.queued(newcomer, 2);
    expect(await holder.finish()).toBe('done');
    await Promise.all([first, second]);
    expect(order).toEqual(['A', 'newcomer']);
  },
);

scenario('an extended lease that a snapshot brings back blocks no key', ['single'], async (world) => {
  const server = await withoutFailover(world);
  const { a, b } = await world.pair(server);
  const [alone, contended] = [await hold(a, world.key), await hold(a, `${world.key}:contended`)];
  await attempt(b, contended.lock.key);
  for (const { lock } of [alone, contended]) await lock.extend('1h');
  await server.client.save();
  await Promise.all([alone.finish(), contended.finish()]);
  await a.close();
  await newsSpread();

  await server.restart({ snapshot: true });
  await world.granting(b);

  expect([await attempt(b, world.key), await attempt(b, contended.lock.key)]).toEqual(['ran', 'ran']);
});

scenario('a hundred short-lived instances do not hide an orphan', ['single'], async (world) => {
  const server = await withoutFailover(world);
  const { a, b } = await world.pair(server, { ttl: '10m' });
  const holder = await hold(a, world.key);
  await server.client.save();
  await holder.finish();
  await server.restart({ snapshot: true });
  await world.granting(a);
  await a.close();

  for (let count = 0; count < 100; count++) await (await world.service(server)).close();
  await newsSpread();

  expect(await attempt(b, world.key)).toBe('ran');
});

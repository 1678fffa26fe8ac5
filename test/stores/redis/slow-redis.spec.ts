import { DEFAULTS, hold, outcome, scenario, sleep, TOPOLOGIES, World } from '../../support/deployment';

/** Another client keeps the servers of the test's key busy with 2 s commands, for longer than the default lease. */
async function slowDown(world: World, topology) {
  const homes = await world.homes(topology);
  for (let round = 0; round < 6; round++) {
    await Promise.all(homes.map(({ client }) => client.call('DEBUG', 'SLEEP', 2)));
  }
}

scenario(
  'holders keep their locks, and default waits succeed, while Redis runs 2 s commands back to back',
  [...TOPOLOGIES, 'valkey', 'replicated'],
  async (world) => {
    const config = { 'enable-debug-command': 'yes' };
    const topology = await world.start({ config, downAfter: 60_000, nodeTimeout: 60_000 });
    const [a, b] = await Promise.all([world.service(topology, DEFAULTS), world.service(topology, DEFAULTS)]);
    await b.withLock(`${world.key}:first`, () => {}, { wait: '30s' });
    const holder = await hold(a, world.key);

    const slow = slowDown(world, topology);
    const calls = [];
    // Calls arrive at every phase of a command.
    for (let call = 0; call < 12; call++) {
      await sleep(700);
      const key = `${world.key}:${call}`;
      const acquired = () => b.acquire(key).then((lock) => lock.release().then(() => 'ran'));
      calls.push(outcome(call % 2 ? b.withLock(key, () => 'ran') : acquired()));
    }
    await slow;

    expect({ holder: await holder.finish(), calls: await Promise.all(calls) }).toEqual({
      holder: 'done',
      calls: calls.map(() => 'ran'),
    });
  },
);

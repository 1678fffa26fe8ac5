import { DEFAULTS, now, PATIENT, scenario, TOPOLOGIES } from '../support/deployment';

/** Computes for longer than the default lease, in pieces of 2 s with one turn of the event loop after each. */
function compute({ locks, load, emit }, key, pause) {
  const { block } = load('./process-tools');
  const work = async () => {
    emit('entered');
    const timers = load('node:timers/promises');
    for (let piece = 0; piece < 8; piece++) {
      // Node 20 at times runs the next timer within the same turn, and a process that reads no socket is a frozen one.
      const turn = timers.setImmediate();
      if (pause === 'setTimeout') await timers.setTimeout();
      await turn;
      block(2000);
    }
    emit('ended');
    return 'done';
  };
  return locks
    .withLock(key, work, { wait: 40_000 })
    .catch((error) => `${error.code}: ${error.cause?.message}`);
}

for (const pause of ['setImmediate', 'setTimeout']) {
  scenario(
    `work that computes in 2 s pieces, with ${pause} between them, keeps its lock`,
    [...TOPOLOGIES, 'replicated'],
    async (world) => {
      const topology = await world.shared();
      const [a, b] = await Promise.all([
        world.instance(topology, DEFAULTS),
        world.service(topology, DEFAULTS),
      ]);

      const ending = a.run(compute, world.key, pause);
      await a.event('entered');
      const enteredAt = await b.withLock(world.key, now, { wait: PATIENT });

      expect(await ending).toBe('done');
      expect(enteredAt).toBeGreaterThan((await a.event('ended')).at);
    },
  );
}

// Runs one load. A load has `entries` (contenders, sizes or events), a `worker` to start `processes` times
// for each, a `round` that measures one entry once, and the `columns` of its table. It may name `totals`, the
// columns that are summed over the rounds, and give `ratios`. One with no peers has `alone`, which labels its entries.
// One that is `cold` gets new processes for each round.
import { callAll, startWorker } from './child.mjs';
import { EARLIER, OURS } from './contenders.mjs';
import { profiled } from './profile.mjs';

/** Gives each entry's rounds, with the settings that they were measured under. */
export async function measure(load, entries, redis, flags) {
  const rounds = flags.rounds ?? load.rounds;
  // Some loads run for a count, not for a time.
  const seconds = load.seconds && (flags.seconds ?? load.seconds);
  const teams = entries.map((entry) => ({ entry, workers: [], rounds: [] }));
  const play = ({ entry, workers }, settings) => load.round({ entry, workers, redis, ...settings });
  const stop = ({ workers }) => Promise.all(workers.map((worker) => worker.stop()));

  async function start(team) {
    await stop(team);
    const [name, env] = team.entry === EARLIER ? [OURS, { BENCH_BUILD: flags.earlierBuild }] : [team.entry];
    team.workers = Array.from({ length: load.processes ?? 1 }, () => startWorker(load.worker, env));
    await callAll(team.workers, 'open', { name, address: redis.address, load: load.name });
  }

  try {
    if (!load.cold) await Promise.all(teams.map(start));
    // With the delay, a warm-up would have too few calls for Node to compile anything.
    await redis.delayed?.(false);
    for (const team of load.cold ? [] : teams)
      await play(team, { seconds: Math.min(load.warmUp, 3 * (flags.seconds ?? Infinity)), warming: true });
    await redis.delayed?.(true);

    // The order turns with each round, so that nobody is always first or last.
    for (let round = 0; round < rounds; round++) {
      const first = round % teams.length;
      for (const team of [...teams.slice(first), ...teams.slice(0, first)]) {
        if (load.cold) await start(team);
        team.rounds.push(await play(team, { seconds }));
      }
    }

    // Rounds of its own, since the profiler slows what it watches.
    const ours = load.alone ? teams.at(-1) : teams.find(({ entry }) => entry === OURS);
    if (flags.profile && ours) {
      await profiled(ours.workers[0], load.name, async () => {
        const end = performance.now() + 3000;
        while (performance.now() < end) await play(ours, { seconds });
      });
    }
  } finally {
    await Promise.all(teams.map(stop));
  }
  return Object.fromEntries(
    teams.map((team) => [
      team.entry,
      { seconds, ping: redis.ping, pingP99: redis.pingP99, rounds: team.rounds },
    ]),
  );
}

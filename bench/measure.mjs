// Runs one load. A load has `entries` (contenders, sizes or events), a `worker` to start `processes` times
// for each, a `round` that measures one entry once, and the `columns` of its table. It may name `totals`, the
// columns that are summed over the rounds, and give `ratios`. One with no peers has `alone`, which labels its entries.
// One that is `cold` gets new processes for each round. `sets` and `pairs` replace SETS and PAIRS, and 0 pairs leave
// an earlier build out.
import { callAll, startWorker } from './child.mjs';
import { EARLIER, OURS } from './contenders.mjs';
import { profiled } from './profile.mjs';

/**
 * Two builds differ by less than a shared host's speed does from one second to the next. So they are also run in pairs
 * of short rounds, the one straight after the other. Each set of pairs has new processes, because V8 now and then decides
 * to put a call's short-lived objects in its old generation, and that process stays much slower for good.
 */
const [SETS, PAIRS, PAIR_SECONDS] = [3, 7, 0.2];

/** Gives each entry's rounds, with the settings that they were measured under. */
export async function measure(load, entries, redis, flags) {
  const rounds = flags.rounds ?? load.rounds;
  // Some loads run for a count, not for a time.
  const seconds = load.seconds && (flags.seconds ?? load.seconds);
  const teams = entries.map((entry) => ({ entry, workers: [] }));
  const play = ({ entry, workers }, settings) => load.round({ entry, workers, redis, ...settings });
  const stop = ({ workers }) => Promise.all(workers.map((worker) => worker.stop()));

  async function start(team) {
    await stop(team);
    const [name, env] = team.entry === EARLIER ? [OURS, { BENCH_BUILD: flags.earlierBuild }] : [team.entry];
    team.workers = Array.from({ length: load.processes ?? 1 }, () => startWorker(load.worker, env));
    await callAll(team.workers, 'open', { name, address: redis.address, load: load.name });
  }

  /** Gives each round as a list of the players' results. The order turns, so that nobody is always first or last. */
  async function takeTurns(players, count, seconds, warming = false) {
    const results = Array.from({ length: count }, () => []);
    for (const [number, round] of results.entries()) {
      for (const turn of players.keys()) {
        const index = (number + turn) % players.length;
        if (load.cold) await start(players[index]);
        round[index] = await play(players[index], { seconds, warming });
      }
    }
    return results;
  }

  async function startWarm(players) {
    if (load.cold) return;
    await Promise.all(players.map(start));
    // With the delay, a warm-up would have too few calls for Node to compile anything.
    await redis.delayed?.(false);
    // In turns of a second, so that no contender is idle for the whole of another's warm-up, and then starts colder.
    const turns = Math.ceil(Math.min(load.warmUp, 3 * (flags.seconds ?? Infinity)));
    // A growth load has no time for this, and warms up in one call.
    await takeTurns(players, Math.max(turns, 1), 1, true);
    await redis.delayed?.(true);
  }

  async function compare(builds) {
    const pairs = [];
    for (let set = 0; set < (load.sets ?? SETS); set++) {
      if (set > 0) await startWarm(builds);
      pairs.push(...(await takeTurns(builds, load.pairs ?? PAIRS, PAIR_SECONDS)));
    }
    return pairs;
  }

  try {
    await startWarm(teams);
    const results = await takeTurns(teams, rounds, seconds);
    for (const [index, team] of teams.entries()) team.rounds = results.map((round) => round[index]);

    const ours = load.alone ? teams.at(-1) : teams.find(({ entry }) => entry === OURS);
    const earlier = teams.find(({ entry }) => entry === EARLIER);
    if (ours && earlier) earlier.pairs = await compare([ours, earlier]);

    // Rounds of its own, since the profiler slows what it watches.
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
      { seconds, ping: redis.ping, pingP99: redis.pingP99, rounds: team.rounds, pairs: team.pairs },
    ]),
  );
}

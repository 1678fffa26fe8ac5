// Runs workers against real servers under a seeded schedule of faults, and checks the history that they record.
import { fork } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { fail, prepare, root } from './setup.mjs';

const TOPOLOGIES = ['single', 'haproxy', 'cluster', 'sentinel', 'quorum', 'proxy'];
/** More runs than this starve each other on two cores, which the checker would blame on the lock. */
const AT_ONCE = 3;
const SHORT = '140s';
const USAGE = `Usage: npm run chaos -- [options]

  --topology NAME  ${TOPOLOGIES.join(', ')} or all (the default), ${AT_ONCE} at a time
  --duration TIME  how long new faults are started, such as 90s or 10m (2m)
  --seed N         a whole number, which fixes the faults and their order (random)
  --lock plain     a plain SET NX lock in place of the library, which is expected to fail
  --short          for CI: every topology for ${SHORT}, and the plain lock, which must be caught`;

function readFlags() {
  const text = { type: 'string' };
  const flag = { type: 'boolean' };
  try {
    const options = { topology: text, duration: text, seed: text, lock: text, short: flag, help: flag };
    return parseArgs({ options }).values;
  } catch (error) {
    return fail(`${error.message}\n\n${USAGE}`);
  }
}

function oneOf(name, text, choices) {
  const choice = text.trim().toLowerCase();
  if (!choices.includes(choice)) fail(`--${name} takes ${choices.join(', ')}, not ${JSON.stringify(text)}.`);
  return choice;
}

function readSeed(text = String(randomInt(1e9))) {
  if (!/^\s*\d{1,15}\s*$/.test(text)) fail(`--seed takes a whole number, not ${JSON.stringify(text)}.`);
  return Number(text);
}

async function readDuration(text) {
  const { default: ms } = await import('ms');
  const duration = /\d\s*[a-z]/i.test(text) && ms(text.trim());
  // The history is kept in memory.
  if (duration > 0 && duration <= ms('3h')) return duration;
  return fail(
    `--duration takes up to 3 hours with its unit, such as 90s or 10m, not ${JSON.stringify(text)}.`,
  );
}

/** Prints the run's report when it ends, and gives `{ passed, caught, grants }`. */
function perform(settings) {
  const child = fork(join(root, 'test/chaos/main.js'), [JSON.stringify(settings)]);
  let result = { lines: [`${settings.topology}: the run ended without a report`] };
  child.on('message', (message) => (result = message));
  return new Promise((resolve) => {
    child.on('close', () => {
      console.log(`\n${result.lines.join('\n')}`);
      resolve(result);
    });
  });
}

const flags = readFlags();
if (flags.help) {
  console.log(USAGE);
  process.exit(0);
}
const topology = oneOf('topology', flags.topology ?? 'all', [...TOPOLOGIES, 'all']);
const lock = oneOf('lock', flags.lock ?? 'library', ['library', 'plain']);
const seed = readSeed(flags.seed);
if (flags.short && lock === 'plain') fail('--short runs the plain lock by itself. Leave out --lock.');
await prepare();
const time = flags.duration ?? (flags.short ? SHORT : '2m');
const duration = await readDuration(time);

const topologies = topology === 'all' ? TOPOLOGIES : [topology];
const runs = topologies.map((name) => ({ topology: name, lock, seed, duration }));
console.log(`Chaos on ${topologies.join(', ')} for ${time.trim()}, with seed ${seed}`);
const control = flags.short && perform({ ...runs[0], lock: 'plain', duration: Math.min(duration, 30_000) });
const results = [];
for (let next = 0; next < runs.length; next += AT_ONCE)
  results.push(...(await Promise.all(runs.slice(next, next + AT_ONCE).map(perform))));

const problems = runs
  .filter((_, index) => !results[index].passed)
  .map((run) => {
    const again = `--topology ${run.topology} --seed ${seed} --duration ${duration / 1000}s`;
    return `Failed: npm run chaos -- ${again}${lock === 'plain' ? ' --lock plain' : ''}`;
  });
if (control && !(await control).caught)
  problems.push(`Failed: the plain lock was not caught, with seed ${seed}`);
const success = `No violations${control ? ', and the plain lock was caught with two holders' : ''}.`;
const grants = results.reduce((sum, result) => sum + (result.grants ?? 0), 0);
console.log(`\n${grants.toLocaleString('en-US')} grants in all.\n${problems.join('\n') || success}`);
process.exitCode = problems.length > 0 ? 1 : 0;

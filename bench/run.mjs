// `npm run bench`. Tables go to standard output, and progress to standard error.
import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { fail, prepare } from '../scripts/setup.mjs';
import { drawChart } from './report/chart.mjs';
import { EARLIER } from './contenders.mjs';
import { buildRevision } from './earlier.mjs';
import { growthLoads } from './loads/growth.mjs';
import { loads as peerLoads } from './loads/loads.mjs';
import { describeMachine } from './report/machine.mjs';
import { measure } from './measure.mjs';
import { fillPage } from './report/page.mjs';
import { instances, pauses, restarts } from './loads/recovery.mjs';
import { conclusion, section } from './report/report.mjs';
import { readAll, readResults, resultsOfEachNode, saveResults } from './report/results.mjs';

const loads = [...peerLoads, pauses, ...growthLoads, instances, restarts];
const contenders = [...new Set(peerLoads.flatMap((load) => load.entries))];

const usage = `Usage: npm run bench -- [options]

  --only <load>,...        these loads; "growth" stands for the last ${loads.filter(({ growth }) => growth).length}
  --contenders <name>,...  ${contenders.join(', ')}
  --against <revision>     also run that git revision of this library, in turns with the others
  --rounds <n>             rounds for each contender (default: each load's own)
  --seconds <s>            length of a round (default: each load's own)
  --profile                also take a CPU profile of our side, and print its top functions
  --report                 measure nothing: print the stored results
  --publish                also write the stored results into docs/performance.md, and draw those of the
                           Node that is running in docs/performance.svg

Results are merged into .cache/bench/results.json, apart for each major version of Node.

${loads.map(({ name, title }) => `  ${name.padEnd(26)} ${title}`).join('\n')}`;

function readFlags() {
  const [text, flag] = [{ type: 'string' }, { type: 'boolean' }];
  const { values } = parseArgs({
    options: {
      only: text,
      contenders: text,
      against: text,
      rounds: text,
      seconds: text,
      profile: flag,
      report: flag,
      publish: flag,
      help: flag,
    },
  });
  const list = (option, known) => {
    const names =
      values[option]
        ?.toLowerCase()
        .split(/[\s,]+/)
        .filter(Boolean) ?? known;
    const unknown = names.length ? names.find((name) => !known.includes(name)) : '';
    if (unknown !== undefined) throw new Error(`--${option} does not know ${JSON.stringify(unknown)}.`);
    return names;
  };
  const number = (option, valid, kind) => {
    if (values[option] === undefined) return undefined;
    const value = Number(values[option]);
    if (!valid(value) || value <= 0) throw new Error(`--${option} takes a ${kind} above 0.`);
    return value;
  };
  return {
    ...values,
    only: list('only', [...loads.map(({ name }) => name), 'growth']),
    contenders: list('contenders', contenders),
    rounds: number('rounds', Number.isInteger, 'whole number'),
    seconds: number('seconds', Number.isFinite, 'number'),
  };
}

function installPeers() {
  const cwd = new URL('.', import.meta.url);
  const packagesIn = (file) => JSON.parse(readFileSync(new URL(file, cwd), 'utf8')).packages;
  const record = 'node_modules/.package-lock.json';
  const installed = existsSync(new URL(record, cwd)) ? packagesIn(record) : {};
  const wanted = Object.entries(packagesIn('package-lock.json'));
  if (wanted.some(([path]) => /node_modules\/(ioredis$|rxjs$|@nestjs\/)/.test(path))) {
    fail('bench/package-lock.json brings its own Nest, RxJS or ioredis. All contenders must share one copy.');
  }
  if (wanted.every(([path, { version }]) => path === '' || installed[path]?.version === version)) return;
  console.error('Installing the peers...');
  const command = 'npm ci --ignore-scripts --no-audit --no-fund --loglevel=error';
  if (spawnSync(command, { cwd, stdio: ['ignore', 2, 2], shell: true }).status !== 0)
    fail('`npm ci` failed.');
}

async function runLoads(chosen, flags) {
  await prepare();
  installPeers();
  const earlierBuild = flags.against && buildRevision(flags.against);
  // It needs ioredis, which a fresh clone has only now.
  const { startTopology } = await import('./topologies.mjs');
  const date = new Date().toISOString();
  const measured = [];

  for (const load of chosen) {
    const entries = load.entries.filter((entry) => flags.contenders.includes(load.alone ? 'ours' : entry));
    if (entries.length === 0) continue;
    if (earlierBuild && !load.alone && load.pairs !== 0) entries.push(EARLIER);
    console.error(`[${Math.round(process.uptime())} s] ${load.name}`);
    const redis = await startTopology(load.topology);
    try {
      saveResults(load, await measure(load, entries, redis, { ...flags, earlierBuild }), {
        date,
        ...describeMachine(redis.version),
      });
      console.log(section(load, readResults()));
      measured.push(load);
    } catch (error) {
      console.error(`${load.name} failed: ${error.message}`);
      process.exitCode = 1;
    } finally {
      await redis.stop();
    }
  }
  console.error(`[${Math.round(process.uptime())} s] done`);
  return measured;
}

function printStored(chosen) {
  const sets = resultsOfEachNode();
  for (const load of chosen)
    for (const results of sets) if (results[load.name]) console.log(section(load, results));
  return chosen.filter(({ name }) => sets.some((results) => results[name]));
}

let flags;
try {
  flags = readFlags();
} catch (error) {
  fail(`${error.message}\n\n${usage}`);
}

if (flags.help) {
  console.log(usage);
} else {
  const chosen = loads.filter(
    ({ name, growth }) => flags.only.includes(name) || (growth && flags.only.includes('growth')),
  );
  const shown = flags.report ? printStored(chosen) : await runLoads(chosen, flags);
  if (shown.length === 0) fail('There are no results for these loads and contenders.');
  console.log(conclusion(shown, flags.report ? resultsOfEachNode() : [readResults()]));
  if (flags.publish) {
    fillPage(readAll());
    drawChart(loads, readResults());
  }
}

// Has Spin explore the models of recovery: whole, and then with each guard and assumption taken out.
import { spawnSync } from 'node:child_process';
import { cpSync, mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { fail, root } from './setup.mjs';

const USAGE = `Usage: npm run model -- [options]

  --trace NAME  print a shortest counterexample without this guard, assumption or rule
  --only MODEL  only the checks of one file in model, such as address
  --faults N    only explore the whole of recovery.pml, with N faults in place of 2`;

const holds = (model, flags = {}) => ({ model, ...flags });
const breaks = (model, names, flags = {}) =>
  names.split(/\s+/).map((without) => ({ model, without, broken: 'oneHolder', ...flags }));

const CHECKS = [
  holds('recovery'),
  ...breaks(
    'recovery',
    `checkRecord checkProcess announce stillMember lateToPrune publishJoins mergeReply awaitRecord
     awaitMemory keepAwaited discard putBack revoke quietFloor drain wholeRoster unbroken sameProcess
     awaitAbsent awaitLonger doubt cap`,
  ),
  ...breaks('recovery', 'putBackFirst', { broken: 'keepsLock' }),
  ...breaks('recovery', 'earlyEnd timeLimit', { broken: 'resumes' }),
  ...breaks('recovery', 'noFreeze noDeletion steadyClock noStranger leaseIsKnown'),

  holds('outdated'),
  ...breaks('outdated', 'idleExpires awaitReaders countUnseen dropIsNoLeave'),

  holds('failover'),
  ...breaks('failover', 'belief overlap overlapAgain holdRenewals neverGoBack proveJoin noStranger'),
  // The holder is on the new primary's roster here, which shows that no roster helps.
  ...breaks('failover', 'promptNews noHandPromotion', { variant: 'split' }),

  holds('slots'),
  ...breaks(
    'slots',
    `holdRequests freshHeartbeat sourceOpen quietOnGain askQuiet askBelieved compareDigest
     keepDigest everyLease noAbandonedMove`,
  ),

  holds('address', { variant: 'proxy' }),
  ...breaks(
    'address',
    'redial countLag suspectOnArrival rememberReplica proxyOverlap oneTarget promptMove knownReplica',
    { variant: 'proxy' },
  ),
  holds('address', { variant: 'backAndForth' }),
  ...breaks('address', 'neverReturn cutConnections firstBackKnows', { variant: 'backAndForth' }),

  holds('deletion'),
  ...breaks('deletion', 'noPutBack noExcuse noSecondTry answeredOrWarned', { broken: 'toldOfOverlap' }),
];

const folder = mkdtempSync(join(tmpdir(), 'nestjs-locked-model-'));
process.on('exit', () => rmSync(folder, { recursive: true, force: true }));
cpSync(join(root, 'model'), folder, { recursive: true });

function run(program, args) {
  const { error, status, stdout, stderr } = spawnSync(program, args, { cwd: folder, encoding: 'utf8' });
  if (error?.code === 'ENOENT')
    fail(`The model needs ${program}. On Debian: apt-get install spin gcc libc6-dev`);
  if (status !== 0) fail(`${program} ${args.join(' ')} failed.\n${error?.message ?? stdout + stderr}`);
  return stdout;
}

function definitions({ without, variant, faults }) {
  return Object.entries({ WITHOUT: without, WITH: variant, FAULTS: faults })
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `-D${name}=${value}`);
}

function explore(check, { shortest = false } = {}) {
  run('spin', [...definitions(check), '-a', `${check.model}.pml`]);
  // Only the whole of a large model runs for long enough to repay the optimiser.
  const optimise = ['recovery', 'slots'].includes(check.model) && !check.broken ? '-O2' : '-O0';
  const search = shortest ? ['-DBFS'] : [];
  run('gcc', [optimise, ...search, '-w', '-DSAFETY', '-DNOREDUCE', '-DMEMLIM=3800', '-o', 'pan', 'pan.c']);
  const report = run('./pan', ['-n', check.faults > 2 ? '-w25' : '-w22']);
  return {
    report,
    broken: /assertion violated (\w+)/.exec(report)?.[1],
    states: Number(/(\S+) states, stored/.exec(report)?.[1]),
    // Spin also reports no errors when it has run out of depth or memory.
    complete:
      /Full statespace search/.test(report) &&
      /errors: 0/.test(report) &&
      !/not completed|too small|out of memory|MEMLIM/i.test(report),
  };
}

function trace(check) {
  const lines = run('spin', [...definitions(check), '-t', '-T', '-B', `${check.model}.pml`]).split('\n');
  const steps = lines.filter((line) => line.trim() && !line.startsWith('spin:'));
  return steps.map((step) => `  ${step}`).join('\n');
}

function title({ model, without, variant }) {
  return [model, without && `without ${without}`, variant && `with ${variant}`].filter(Boolean).join(' ');
}

function passes(check, options) {
  const { report, broken, states, complete } = explore(check, options);
  const passed = check.broken ? broken === check.broken : complete;
  const outcome = complete
    ? `holds in all ${states.toLocaleString('en')} states`
    : 'was not explored to the end';
  console.log(`${passed ? 'ok    ' : 'FAILED'} ${title(check)}: ${broken ? `breaks ${broken}` : outcome}`);
  if (broken && (!passed || options?.shortest)) console.log(trace(check));
  else if (!passed && !complete) console.log(report);
  return passed;
}

/** A rule that a model declares and no check names would pass for proven. */
function uncheckedRules(model) {
  const [, declared] = /mtype:rule = {([^}]*)}/.exec(readFileSync(join(folder, `${model}.pml`), 'utf8'));
  const named = CHECKS.filter((check) => check.model === model).flatMap((check) => [
    check.without,
    check.variant,
  ]);
  return declared.match(/\w+/g).filter((rule) => rule !== 'none' && !named.includes(rule));
}

function readFlags() {
  try {
    const text = { type: 'string' };
    const options = { trace: text, only: text, faults: text, help: { type: 'boolean' } };
    return parseArgs({ options }).values;
  } catch (error) {
    return fail(`${error.message}\n\n${USAGE}`);
  }
}

function chooseChecks({ trace: name, only, faults }) {
  if (faults !== undefined) {
    if (!/^\d$/.test(faults)) fail(`--faults takes one digit, not ${JSON.stringify(faults)}.`);
    if (name !== undefined) fail('Give --trace or --faults, not both.');
    return [holds('recovery', { faults: Number(faults) })];
  }
  if (only !== undefined) {
    const checks = CHECKS.filter(
      ({ model }) =>
        model ===
        only
          .trim()
          .toLowerCase()
          .replace(/\.pml$/, ''),
    );
    if (name !== undefined) fail('Give --trace or --only, not both.');
    return checks.length > 0 ? checks : fail(`There is no model called ${JSON.stringify(only)}.`);
  }
  if (name === undefined) return CHECKS;
  const checks = CHECKS.filter((check) => check.broken && check.without === name);
  if (checks.length === 0)
    fail(`docs/maintainers/model.md lists no guard or assumption called ${JSON.stringify(name)}.`);
  return checks;
}

const flags = readFlags();
if (flags.help) {
  console.log(USAGE);
  process.exit(0);
}
const unchecked = [...new Set(CHECKS.map(({ model }) => model))].flatMap(uncheckedRules);
if (unchecked.length > 0) fail(`No check in scripts/model.mjs covers ${unchecked.join(', ')}.`);

const checks = chooseChecks(flags);
const failed = checks.filter((check) => !passes(check, { shortest: flags.trace !== undefined }));
console.log(`\n${checks.length - failed.length} of ${checks.length} checks came out as expected.`);
process.exitCode = failed.length > 0 ? 1 : 0;

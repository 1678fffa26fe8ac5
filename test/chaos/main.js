// One run in a process of its own, so that runs side by side do not delay each other's proxies.
const fs = require('node:fs');
const path = require('node:path');
const { check } = require('./checks/checker');
const { EXCLUSION } = require('./checks/exclusion');
const { report } = require('./report');
const { Run } = require('./run');
const { sleep } = require('../support/wait');

/** Start-up, the last round and shutdown come on top of `duration`. */
const OVERRUN = 150_000;
const LINES_AT_ONCE = 10_000;

/** A line of `[list, entry]` for each entry, since a long history does not fit in one string. */
function save(file, lists) {
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, '');
  for (const [name, entries] of Object.entries(lists)) {
    for (let from = 0; from < entries.length; from += LINES_AT_ONCE) {
      const part = entries.slice(from, from + LINES_AT_ONCE);
      fs.appendFileSync(file, part.map((entry) => `${JSON.stringify([name, entry])}\n`).join(''));
    }
  }
}

async function main(settings) {
  const { topology, lock, seed, duration } = settings;
  const run = new Run(settings);
  const overdue = sleep(duration + OVERRUN).then(() =>
    Promise.reject(new Error('The run did not end in time')),
  );
  const breakdown = await Promise.race([run.perform(), overdue]).catch((error) => error);

  // A run that broke down can leave work whose end was never reported.
  const history = { ...run.history, holds: run.history.holds.filter(({ left }) => left !== undefined) };
  const verdict = check(history, { tokens: lock !== 'plain' });
  const lines = report(settings, history, verdict);
  if (breakdown) lines.push(`  ! the run broke down in round ${history.rounds.length}: ${breakdown.stack}`);

  const passed = !breakdown && verdict.violations.length === 0;
  const caught = !breakdown && verdict.violations.some(({ invariant }) => invariant === EXCLUSION.mutex);
  const file = path.join(__dirname, '../../.cache/chaos', `${topology}-${lock}-${seed}.jsonl`);
  save(file, { settings: [settings], violations: verdict.violations, ...history });
  lines.push(`  history in ${path.relative(process.cwd(), file)}`);
  return { lines, passed, caught, grants: history.holds.length };
}

// The servers and workers end with this process.
process.on('disconnect', () => process.exit());
void main(JSON.parse(process.argv[2])).then((result) => process.send(result, () => process.disconnect()));

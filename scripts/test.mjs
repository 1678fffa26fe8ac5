// `npm test [-- jest arguments]`. With `--suite NAME` first, it runs the folder `test/NAME` instead.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { findRedisVersion, installHint, VERSIONS } from './lib/server-binaries.mjs';
import { buildDemo, fail, prepare, root, runNode } from './setup.mjs';

const jestArgs = process.argv.slice(2);
const suite = jestArgs[0] === '--suite' ? jestArgs.splice(0, 2)[1] : undefined;
process.env.TEST_SUITE = suite ?? '';

function leaveOut(server, hint) {
  if (process.env.CI === 'true') fail(`CI must run the ${server} tests too. ${hint}`);
  console.log(`${server} was not found, so its tests are left out. ${hint}`);
}

/** A suite that needs other settings has a configuration of its own. */
function selection() {
  const config = `test/${suite}/jest.config.js`;
  return suite && existsSync(join(root, config)) ? [`--config=${config}`] : [];
}

await prepare();
if (!suite || suite === 'package') buildDemo();
if (!process.env.VALKEY_SERVER) leaveOut('Valkey', installHint('valkey'));

if (suite === 'providers') {
  for (const wanted of VERSIONS) {
    const program = findRedisVersion(wanted);
    if (program) process.env[wanted.variable] = program;
    else leaveOut(`Redis ${wanted.version}`, `Set ${wanted.variable} to the program's path.`);
  }
}

process.exitCode = runNode('node_modules/jest/bin/jest.js', ...jestArgs, ...selection());

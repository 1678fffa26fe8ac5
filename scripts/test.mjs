// `npm test [-- jest arguments]`. With --package it runs the slower tests of the packed library instead.
import { installHint } from './lib/server-binaries.mjs';
import { buildDemo, fail, prepare, runNode } from './setup.mjs';

const args = process.argv.slice(2);
const packaged = args.includes('--package');

await prepare();
buildDemo();

if (!packaged && !process.env.VALKEY_SERVER) {
  if (process.env.CI === 'true') fail(`CI must run the Valkey tests too. ${installHint('valkey')}`);
  console.log(`Valkey was not found, so its tests are left out. ${installHint('valkey')}`);
}

const config = packaged ? 'test/package/jest.config.js' : 'jest.config.js';
const jestArgs = args.filter((arg) => arg !== '--package');
process.exitCode = runNode('node_modules/jest/bin/jest.js', '--config', config, ...jestArgs);
